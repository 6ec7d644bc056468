"""Control flow. Each body arrives as a function from values to a list of values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import number_type
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Operand, TensorType, Value
from fxhlo_maps.registry import rule
from fxhlo_maps.schemas import higher_order

Body = Callable[..., list[Any]]


def _carried(operand: Operand) -> Value:
    """A Python number crosses a region's edge as a 0-d tensor."""
    if isinstance(operand, Value):
        return operand
    return hlo.as_value(operand, {bool: torch.bool, int: torch.int64, float: torch.float64}[number_type(operand)])


def _truth(operand: Operand) -> Value:
    return hlo.reshape(hlo.as_value(operand, torch.bool), [])


@rule(higher_order("cond"))
def cond(predicate: Operand, then: Body, otherwise: Body, operands: Sequence[Any], *, out: list[Any]) -> list[Any]:
    if isinstance(predicate, bool):
        return (then if predicate else otherwise)(*operands)
    types = [kind if isinstance(kind, TensorType) else hlo.SIZE_TYPE for kind in out if kind is not None]
    if not all(hlo.is_defined(size) for kind in types for size in kind.shape):
        raise UnsupportedError("the branches give results of different shapes")

    def branch(body: Body) -> Body:
        return lambda: [_carried(result) for result in body(*operands) if result is not None]

    results = iter(hlo.cond(_truth(predicate), branch(then), branch(otherwise), types))
    return [None if kind is None else next(results) for kind in out]


@rule(higher_order("while_loop"))
def while_loop(more: Body, step: Body, start: Sequence[Operand], extra: Sequence[Any]) -> list[Value]:
    return hlo.counted_loop(
        lambda _, *carried: _truth(*more(*carried, *extra)),
        lambda _, *carried: list(map(_carried, step(*carried, *extra))),
        list(map(_carried, start)),
    )


@rule(higher_order("scan"))
def scan(
    step: Body, start: Sequence[Value], xs: Sequence[Value], extra: Sequence[Any], *, out: list[Any]
) -> list[Value | None]:
    def advance(index: Value, *state: Value) -> list[Value]:
        carried, stacks = state[: len(start)], state[len(start) :]
        results = step(*carried, *(hlo.select_index(x, 0, index) for x in xs), *extra)
        rows = [hlo.unsqueeze(row, 0) for row in results[len(start) :] if row is not None]
        return [*results[: len(start)], *(hlo.update_slice(stack, row, 0, index) for stack, row in zip(stacks, rows))]

    stacks = [hlo.full(kind.shape, 0, kind.dtype) for kind in out[len(start) :] if kind is not None]
    results = iter(hlo.for_loop(xs[0].shape[0], advance, [*start, *stacks]))
    return [None if kind is None else next(results) for kind in out]


@rule(higher_order("map_impl"))
def map_rows(function: Body, xs: Sequence[Value], extra: Sequence[Any], *, out: list[Any]) -> list[Value | None]:
    return scan(function, [], xs, extra, out=out)


@rule(higher_order("associative_scan"))
def associative_scan(combine: Body, xs: Sequence[Value], extra: Sequence[Any]) -> list[Value]:
    """In order, a row at a time, because the body was traced for single rows."""

    def advance(index: Value, *totals: Value) -> list[Value]:
        rows = [hlo.select_index(total, 0, position) for position in (index, index + 1) for total in totals]
        joined = combine(*rows, *extra)
        return [hlo.update_slice(total, hlo.unsqueeze(row, 0), 0, index + 1) for total, row in zip(totals, joined)]

    return hlo.for_loop(hlo.sizes.maximum(xs[0].shape[0] - 1, 0), advance, xs)
