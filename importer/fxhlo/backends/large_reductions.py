"""Keeps the meaning of what XLA's CPU back end hands to YNNPACK: a large reduction, and the arithmetic around it.

There a maximum or a minimum passes over NaN, and a cast to bfloat16 and back is dropped.
"""

import functools
import math
from typing import Any

import torch

from fxhlo.backends import softmaxes
from fxhlo.backends.repeated_axes import computed
from fxhlo.transforms import editing
from fxhlo.transforms.editing import op_names, producer
from fxhlo.transforms.elementwise import ELEMENTWISE
from fxhlo.transforms.modules import operations_in
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

_FEWEST_ELEMENTS = 2**10  # XLA hands over those of 4,096 or more
_REDUCTIONS, _EXTREMES = op_names("reduce reduce_window"), op_names("maximum minimum clamp")
_FUSED = (ELEMENTWISE | op_names("reshape transpose broadcast_in_dim slice pad")) - op_names("select compare")


def keep_exact(module: Any) -> None:
    operations = operations_in(module.operation)
    fused = _fused_with([*filter(_is_large_reduction, operations)])
    with editing.editing(module):
        for op in [*filter(fused.__contains__, operations)]:  # an op's hash changes with its operands
            if op.name == "stablehlo.convert" and _widens_a_rounded_value(op):
                with editing.before(op):
                    op.operands[0] = computed(editing.value(op.operands[0])).handle
            elif op.name in _EXTREMES and editing.dtype_of(op.result).is_floating_point:
                editing.wrap(op, functools.partial(_with_nan_of, [*op.operands]))
            elif op.name in _REDUCTIONS and (editing.folds_by(op, "maximum") or editing.folds_by(op, "minimum")):
                _keep_nan_in_fold(op)


def _is_large_reduction(op: Any) -> bool:
    if op.name not in _REDUCTIONS or len(op.results) != 1 or not editing.dtype_of(op.result).is_floating_point:
        return False
    return not op.operands[0].type.has_static_shape or math.prod(op.operands[0].type.shape) >= _FEWEST_ELEMENTS


def _fused_with(reductions: list[Any]) -> set[Any]:
    """These, and each op that a fusion could reach from one, through its operands or its readers."""
    found, pending = set(reductions), reductions
    while pending:
        op = pending.pop()
        for other in (*map(producer, op.operands), *(use.owner.operation for use in op.result.uses)):
            if other is not None and other.name in _FUSED and other not in found:
                found.add(other)
                pending.append(other)
    return found


def _widens_a_rounded_value(cast: Any) -> bool:
    source = producer(cast.operands[0])
    return editing.dtype_of(cast.operands[0]) == torch.bfloat16 and source is not None and source.name in _FUSED


def _with_nan_of(operands: list[Any], result: Value) -> Value:
    for operand in operands:
        if (known := editing.constant_values(operand)) is None or (known != known).any():
            result = hlo.select(hlo.is_nan(editing.value(operand)), math.nan, result)
    return result


def _keep_nan_in_fold(op: Any) -> None:
    if op.name == "stablehlo.reduce_window":  # YNNPACK leaves one with another body to XLA
        editing.wrap(op.regions[0].blocks[0].operations[0].operation, computed)
        return

    if softmaxes.is_only_a_shift(op):
        return

    def with_nan(result: Value) -> Value:
        """A sum of magnitudes is NaN only if one of them is, and is quicker than XLA's own maximum."""
        total = hlo.reduce_sum(abs(editing.value(op.operands[0])), [*op.attributes["dimensions"]])
        return hlo.select(hlo.is_nan(total), math.nan, result)

    editing.wrap(op, with_nan)
