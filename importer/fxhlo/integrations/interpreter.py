"""Runs a module on StableHLO's reference interpreter, which is slow but follows the specification."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from fxhlo import modules
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error

# These can make it end the whole process.
_LACKS = {f"stablehlo.{name}" for name in ("cholesky", "custom_call", "fft")}


def load(module: Any, results: Sequence[torch.dtype]) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """The module is changed, so it must be the caller's own copy."""
    if lacking := sorted(_LACKS & modules.op_counts(module).keys()):
        raise Error(f"StableHLO's interpreter cannot run {', '.join(lacking)}")
    main = modules.main_of(module)
    with module.context, ir.Location.unknown():
        _return_plain_types(main, results)
    kinds = [argument.type for argument in main.regions[0].blocks[0].arguments]

    def call(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with module.context, ir.Location.unknown():
            pairs = zip(arrays, kinds, strict=True)
            given = [ir.DenseElementsAttr.get(np.ravel(array).view(np.uint8), type=kind) for array, kind in pairs]
            try:
                parts = map(np.array, stablehlo.eval_module(module, given))
            except ValueError as error:
                raise Error(f"StableHLO's interpreter cannot run the module: {error}") from error
        return [
            np.stack([next(parts), next(parts)], -1).view(hlo.numpy_dtype(dtype))[..., 0]
            if dtype.is_complex
            else next(parts).view(hlo.numpy_dtype(dtype))
            for dtype in results
        ]

    return call


def _return_plain_types(main: Any, dtypes: Sequence[torch.dtype]) -> None:
    """Python can read neither complex nor bfloat16 results, so they come as two parts, and as bits."""
    *_, end = main.regions[0].blocks[0].operations
    plain = []
    with ir.InsertionPoint(end):
        for value, dtype in zip(end.operands, dtypes):
            if dtype.is_complex:
                plain += [stablehlo.real(value), stablehlo.imag(value)]
            elif hlo.widened(dtype) != dtype:
                bits = ir.RankedTensorType.get(value.type.shape, ir.IntegerType.get_unsigned(8 * dtype.itemsize))
                plain.append(stablehlo.bitcast_convert(bits, value))
            else:
                plain.append(value)
        ir.Operation.create("func.return", operands=plain)
    end.erase()
    if "res_attrs" in main.attributes:
        del main.attributes["res_attrs"]
    inputs = main.attributes["function_type"].value.inputs
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, [value.type for value in plain]))
