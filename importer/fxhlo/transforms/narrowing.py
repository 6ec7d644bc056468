"""For hardware without 64-bit types: rewrites a finished module to 32 bits, and converts tensors on their way in."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jax.extend.mlir import ir
from jax.interpreters import mlir

from fxhlo.lowering import Lowered, diagnostics
from fxhlo.signature import Slot
from fxhlo.transforms import overflow
from fxhlo.transforms.modules import operations_in, retype
from fxhlo_maps import hlo
from fxhlo_maps.errors import InputError, UnsupportedError
from fxhlo_maps.hlo import TensorType
from fxhlo_maps.hlo.builder import run_passes
from fxhlo_maps.hlo.dtypes import NARROWER

# What these give depends on the width of their operands, and not only on their values.
_COUNTS_BITS = {"stablehlo.bitcast_convert", "stablehlo.count_leading_zeros", "stablehlo.popcnt"}


def narrowed(lowered: Lowered, is_checked: bool) -> Lowered:
    if is_checked:
        overflow.mark_checks(lowered.template)
    _narrow_module(lowered.template)
    signature, wide = lowered.signature.narrowed(), lowered.weights.tensors
    narrow = {slot.name: fitted(slot, wide[slot.name], UnsupportedError) for slot in signature.stored}
    return replace(lowered, signature=signature, weights=lowered.weights.updated(narrow))


def fitted(slot: Slot, tensor: torch.Tensor, error: type[Exception] = InputError) -> torch.Tensor:
    """The tensor in the dtype that `@main` takes it in."""
    if slot.narrowed_from is None or tensor.dtype == slot.dtype:
        return tensor
    narrow = tensor.to(slot.dtype)
    if not tensor.is_meta and (problem := _misfit(tensor, narrow)):
        raise error(f"{slot.name}: {problem}")
    return narrow


def _misfit(wide: torch.Tensor, narrow: torch.Tensor, may_vanish: bool = True) -> str | None:
    """A float may lose digits, but it may not overflow."""
    lost = narrow.to(wide.dtype) != wide if hlo.is_integer(wide.dtype) else narrow.isinf() & ~wide.isinf()
    if not may_vanish:
        lost |= (narrow == 0) & (wide != 0)
    if not lost.any():
        return None
    first = hlo.to_numpy(wide)[hlo.to_numpy(lost)][0]
    return f"{first} does not fit {hlo.dtype_name(narrow.dtype)}, and the target has no 64-bit types"


def _narrow_module(module: Any) -> None:
    with module.context, ir.Location.unknown():
        elements = {_element(wide): _element(narrow) for wide, narrow in NARROWER.items()}

        def is_wide(value: Any) -> bool:
            return value.type.element_type in elements

        operations = operations_in(module.operation)
        for operation in operations:
            if operation.name in _COUNTS_BITS and any(map(is_wide, [*operation.operands, *operation.results])):
                raise _refusal(operation, f"{operation.name} needs all 64 bits, and the target has no 64-bit types")
        for operation in operations:
            blocks = [block for region in operation.regions for block in region.blocks]
            for value in filter(is_wide, [*operation.results, *(each for block in blocks for each in block.arguments)]):
                value.set_type(ir.RankedTensorType.get(value.type.shape, elements[value.type.element_type]))
                if operation.name == "stablehlo.constant":
                    _narrow_constant(operation)
        for operation in operations:
            if operation.name == "stablehlo.convert" and operation.result.type == operation.operands[0].type:
                operation.result.replace_all_uses_with(operation.operands[0])
        for function in module.body.operations:
            retype(function)
        run_passes(module, "trivial-dce")


def _element(dtype: torch.dtype) -> Any:
    return ir.Type.parse(TensorType((), dtype).mlir()).element_type


def _narrow_constant(constant: Any) -> None:
    array = np.array(ir.DenseElementsAttr(constant.attributes["value"]))
    wide = hlo.from_numpy(array.view(array.dtype.str))  # torch knows only one of NumPy's two names for uint64
    narrow = wide.to(NARROWER[wide.dtype])
    # A factor or an epsilon that vanishes changes the mathematics, unlike the tail of a table.
    if problem := _misfit(wide, narrow, may_vanish=wide.numel() > 1):
        raise _refusal(constant, f"the constant {problem}")
    constant.attributes["value"] = mlir.ir_attribute(hlo.to_numpy(narrow))


def _refusal(operation: Any, problem: str) -> UnsupportedError:
    return UnsupportedError(problem + diagnostics.source_of(operation.location))
