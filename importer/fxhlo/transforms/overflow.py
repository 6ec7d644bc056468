"""Checks that 64-bit arithmetic still fits once it is done in 32 bits. The checks themselves need no more than 32."""

import functools
from typing import Any

import torch

from fxhlo.lowering import diagnostics
from fxhlo.transforms import editing
from fxhlo.transforms.editing import copy_of, value
from fxhlo.transforms.modules import operations_in
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.hlo.checks import mark_check

_GROWING = editing.op_names("add subtract multiply negate abs power dot_general convolution")
_FOLDING = editing.op_names("reduce reduce_window scatter")
_FLOATS = editing.op_names("exponential exponential_minus_one divide")
_INTEGERS = dict.fromkeys((torch.int64, torch.uint64), torch.float32)


def mark_checks(module: Any) -> None:
    with editing.editing(module) as builder:
        found = [(each, test) for each in operations_in(builder.main) if (test := _test_for(each))]
        for operation, test in found:
            op, place = operation.name.removeprefix("stablehlo."), diagnostics.source_of(operation.location)
            with editing.after(operation):
                holds = functools.partial(test, operation, value(operation.result), *map(value, operation.operands))
                mark_check(holds, f"the result of {op} does not fit 32 bits, and the target has no 64-bit types{place}")


def _test_for(operation: Any) -> Any:
    if len(operation.results) != 1 or not editing.is_outside_reductions(operation):
        return None
    name, dtype = operation.name, editing.dtype_of(operation.result)
    grows = name in _GROWING or (name in _FOLDING and _folds_by_arithmetic(operation))
    if dtype in _INTEGERS and editing.depends_on_data(operation.result):
        if name == "stablehlo.convert" and dtype.is_signed and editing.dtype_of(operation.operands[0]) == torch.uint32:
            return _cast_fits
        return _shift_fits if name == "stablehlo.shift_left" else _integers_fit if grows else None
    # Inside one op's lowering, an infinity may be meant, or may be left unused.
    is_float = dtype in (torch.float64, torch.complex128) and (grows or name in _FLOATS)
    return _floats_fit if is_float and _leaves_its_node(operation) else None


def _folds_by_arithmetic(operation: Any) -> bool:
    return operation.regions[0].blocks[0].operations[0].name in _GROWING


def _leaves_its_node(operation: Any) -> bool:
    return any(use.owner.location != operation.location for use in operation.result.uses)


def _integers_fit(operation: Any, result: Value, *operands: Value) -> Value:
    """A result that has wrapped around is off by 2**32 or more, which even float32 shows."""
    is_index = operation.name == "stablehlo.scatter"
    floats = [x if is_index and position == 1 else x.to(torch.float32) for position, x in enumerate(operands)]
    (estimate,) = copy_of(operation, floats, _INTEGERS)
    return abs(estimate - result.to(torch.float32)) < 2.0**31


def _cast_fits(operation: Any, result: Value, x: Value) -> Value:
    return x < 2**31


def _shift_fits(operation: Any, result: Value, x: Value, by: Value) -> Value:
    return hlo.shift_right(result, by) == x


def _floats_fit(operation: Any, result: Value, *operands: Value) -> Value:
    """An infinity is excused by one among the operands, and by a division by zero."""
    floats = [x for x in operands if x.dtype.is_floating_point or x.dtype.is_complex]
    excuses = [~hlo.is_finite(x) for x in floats]
    excuses += [operands[operation.name == "stablehlo.divide"] == 0] * operation.name.endswith(("divide", "power"))
    if operation.name in _FOLDING or operation.name.endswith(("dot_general", "convolution")):
        excuses = [hlo.reduce_any(each, range(each.rank)) for each in excuses]
    return functools.reduce(hlo.bitwise_or, excuses, ~(abs(result) == torch.inf))
