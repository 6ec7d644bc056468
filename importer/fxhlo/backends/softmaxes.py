"""Knows the maximum that a softmax subtracts. If that passes over a NaN, the total still spreads it along the row."""

from collections.abc import Iterator
from typing import Any

from fxhlo.transforms import editing
from fxhlo.transforms.editing import made_by

_SPREADING = ("reshape", "broadcast_in_dim", "convert")


def is_only_a_shift(peak: Any) -> bool:
    """Whether all that follows from this reduction is divided by the total, or less its logarithm."""
    shifts = [*_readers(peak.result)]
    if len(shifts) == 2 and {*map(_name, shifts)} == {"compare", "select"}:  # attention takes 0 for minus infinity
        test, choice = sorted(shifts, key=_name)
        shifts = [*_readers(choice.result)] if [*_readers(test.result)] == [choice] else []
    if len(shifts) != 1 or _name(shifts[0]) != "subtract" or shifts[0].operands[0] != peak.operands[0]:
        return False
    powers, others = _parted(shifts[0].result, "exponential")
    totals, weighted = _parted(powers[0].result, "reduce") if len(powers) == 1 else ([], [])
    if len(totals) != 1 or totals[0].attributes["dimensions"] != peak.attributes["dimensions"]:
        return False
    ends = [end for op in weighted for end in (_readers(op.result) if _name(op) == "dot_general" else [op])]
    return (
        editing.folds_by(totals[0], "add")
        and all(_name(op) == "divide" and _is_total(op.operands[1], totals[0]) for op in ends)
        and all(_name(op) == "subtract" and _is_logarithm(op.operands[1], totals[0]) for op in others)
    )


def _name(op: Any) -> str:
    return op.name.removeprefix("stablehlo.")


def _readers(handle: Any) -> Iterator[Any]:
    for user in (use.owner.operation for use in handle.uses):
        yield from _readers(user.result) if _name(user) in _SPREADING else [user]


def _parted(handle: Any, name: str) -> tuple[list[Any], list[Any]]:
    readers = [*_readers(handle)]
    return [op for op in readers if _name(op) == name], [op for op in readers if _name(op) != name]


def _unspread(handle: Any) -> Any:
    while source := made_by(handle, *_SPREADING):
        handle = source.operands[0]
    return handle


def _is_total(handle: Any, total: Any) -> bool:
    choice = made_by(handle := _unspread(handle), "select")  # attention takes 1 for 0, and NaN is not 0
    test = choice and made_by(choice.operands[0], "compare")
    is_guarded = (
        test and "EQ" in str(test.attributes["comparison_direction"]) and test.operands[0] == choice.operands[2]
    )
    return _unspread(choice.operands[2] if is_guarded else handle) == total.result


def _is_logarithm(handle: Any, total: Any) -> bool:
    return bool(source := made_by(_unspread(handle), "log")) and _is_total(source.operands[0], total)
