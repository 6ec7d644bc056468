"""Runs a module on StableHLO's reference interpreter, which is slow but follows the specification."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from fxhlo.backends.protocol import Loaded, NumpyBackend, require_static
from fxhlo.transforms import editing, expansions, modules, quantized_types
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error, UnsupportedError
from fxhlo_maps.hlo import Value
from fxhlo_maps.hlo.builder import emit

# Any other op makes it end the whole process.
_OPS = editing.op_names("""abs add and atan2 bitcast_convert broadcast_in_dim case cbrt ceil clamp compare complex
    composite concatenate constant convert convolution cosine count_leading_zeros divide dot_general
    dynamic_broadcast_in_dim dynamic_gather dynamic_iota dynamic_pad dynamic_reshape dynamic_slice dynamic_update_slice
    exponential exponential_minus_one floor gather get_dimension_size get_tuple_element if imag iota is_finite log
    log_plus_one logistic map maximum minimum multiply negate not optimization_barrier or pad popcnt power real reduce
    reduce_precision reduce_window remainder reshape reverse round_nearest_afz round_nearest_even rsqrt scatter select
    select_and_scatter shift_left shift_right_arithmetic shift_right_logical sign sine slice sort sqrt subtract tan tanh
    transpose tuple uniform_dequantize uniform_quantize while xor""")
_WIDEST = {
    dtype: torch.complex128 if dtype.is_complex else torch.float64
    for dtype in hlo.DTYPES
    if dtype.is_floating_point or dtype.is_complex
}


class Interpreter(NumpyBackend):
    def prepare(self, module: Any) -> None:
        require_static(module, "StableHLO's interpreter takes")
        quantized_types.make_arithmetic(module)
        editing.rewrite_in_turn(module, _STEPS)
        if lacking := sorted(modules.op_counts(module).keys() - _OPS):
            raise UnsupportedError(f"StableHLO's interpreter cannot run {', '.join(lacking)}")

    def load(self, module: Any) -> Loaded:
        results = editing.result_dtypes(module)
        with module.context, ir.Location.unknown():
            _return_plain_types(modules.main_of(module), results)
        return functools.partial(_run, modules.to_bytes(module), results)


def _run(source: bytes, results: Sequence[torch.dtype], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    copy = modules.parse(source)  # arguments and results are attributes, which a context never frees
    with copy.context, ir.Location.unknown():
        try:
            parts = map(np.array, stablehlo.eval_module(copy, list(map(_attribute, map(np.asarray, arrays)))))
        except ValueError as error:
            raise Error(f"StableHLO's interpreter cannot run the module: {error}") from error
    return [
        np.stack([next(parts), next(parts)], -1).view(hlo.numpy_dtype(dtype))[..., 0]
        if dtype.is_complex
        else next(parts).view(hlo.numpy_dtype(dtype))
        for dtype in results
    ]


def _attribute(array: np.ndarray) -> Any:
    kind = ir.RankedTensorType.get(array.shape, mlir.dtype_to_ir_type(array.dtype))
    return ir.DenseElementsAttr.get(np.ravel(array).view(np.uint8), type=kind)


def _scatter_into_copy(scatter: Any, *operands: Value) -> list[Value]:
    count = len(scatter.results)
    return editing.copy_of(scatter, [*(emit("reshape", [x], x.type) for x in operands[:count]), *operands[count:]])


def _wide_sum(operation: Any, *operands: Value) -> list[Value] | None:
    return editing.computed_in(_WIDEST, operation, *operands) if editing.folds_by(operation, "add") else None


def _nonzero_divisor(division: Any, x: Value, y: Value) -> list[Value] | None:
    return editing.copy_of(division, [x, hlo.select(y == 0, 1, y)]) if hlo.is_integer(y.dtype) else None


_STEPS: list[tuple[str, editing.Rewrite]] = [
    # It lacks the first two, and aborts on a batch of triangular systems.
    ("cholesky", expansions.cholesky),
    ("fft", expansions.fft),
    ("triangular_solve", expansions.triangular_solve),
    # It aborts on a product with no terms.
    ("dot_general convolution", expansions.empty_product),
    # It adds terms one by one in the operands' type, so a sum of bfloat16 stalls, and a long one of float32 drifts.
    ("dot_general convolution", functools.partial(editing.computed_in, _WIDEST)),
    ("reduce reduce_window", _wide_sum),
    # It writes into the operand, which other ops may still read.
    ("scatter", _scatter_into_copy),
    # It ends the process on an integer division by zero, even one of constants, which `safe_division` leaves.
    ("divide remainder", _nonzero_divisor),
]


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
    modules.retype(main)
