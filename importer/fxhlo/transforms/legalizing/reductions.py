"""The ops that have a body, as that body on whole slices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxhlo.transforms import editing, geometry
from fxhlo.transforms.legalizing.table import NUMBER, rewrite
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

Combine = Callable[[list[Value], list[Value]], list[Value]]
_FEW = 4


def _body(operation: Any) -> Combine:
    return lambda a, b: editing.lifted(operation.regions[0], *a, *b)


def _sliced(values: Sequence[Value], axis: int, start: int, length: int, step: int = 1) -> list[Value]:
    return [hlo.slice_axis(x, axis, start, length, step) for x in values]


def _values_and_starts(operands: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    return [*operands[: len(operands) // 2]], [*operands[len(operands) // 2 :]]


def halved(values: list[Value], axis: int, combine: Combine) -> list[Value]:
    """Combines neighbours, in order, until the axis has one element."""
    while (length := values[0].shape[axis]) > 1:
        pairs = combine(*(_sliced(values, axis, first, length // 2, 2) for first in (0, 1)))
        values = [hlo.concatenate(parts, axis) for parts in zip(pairs, _sliced(values, axis, length - 1, length % 2))]
    return values


def mirrored(operation: Any, x: Value, start: Value) -> Value | None:
    """The least element as the opposite of the greatest. Compilers know a body of one op better than any other."""
    if x.dtype not in NUMBER:
        return None
    opposite = hlo.negate if x.dtype.is_floating_point else hlo.bitwise_not
    axes = [*operation.attributes["dimensions"]]
    return opposite(hlo.reduce([opposite(x)], [opposite(start)], axes, lambda a, b: [hlo.maximum(*a, *b)])[0])


@rewrite("reduce", NUMBER)
def sum_by_product(operation: Any, x: Value, *others: Value) -> Value | None:
    if not editing.folds_by(operation, "add") or 0 in x.shape:
        return None
    axes, wide = [*operation.attributes["dimensions"]], hlo.widen(x)
    ones = hlo.full([x.shape[axis] for axis in axes], 1, wide.dtype)
    return hlo.dot_general(wide, ones, (axes, range(len(axes)))).to(x.dtype) + others[0]


@rewrite("reduce", hlo.DTYPES)
def reduce(operation: Any, *operands: Value) -> list[Value]:
    (values, starts), shape = _values_and_starts(operands), operation.results[0].type.shape
    if 0 in values[0].shape:
        return [hlo.broadcast_to(start, shape) for start in starts]
    for axis in operation.attributes["dimensions"]:
        values = halved(values, axis, _body(operation))
    return _body(operation)(starts, [hlo.reshape(x, shape) for x in values])


@rewrite("reduce_window", hlo.DTYPES)
def reduce_window(operation: Any, *operands: Value) -> list[Value]:
    """One axis at a time."""
    (values, starts), combine = _values_and_starts(operands), _body(operation)
    for axis, (count, *window) in enumerate(zip(operation.results[0].type.shape, *geometry.windows(operation))):
        length, stride, gap, spread, low, high = window
        values = [hlo.pad_axis(x, start, axis, low, high, spread - 1) for x, start in zip(values, starts)]
        # While a window is long, every element takes in its neighbour, which halves it.
        odd: list[list[Value]] = []
        while length > _FEW:
            odd = [_sliced(values, axis, (length - 1) * gap, count, stride)] * (length % 2) + odd
            pairs = (_sliced(values, axis, first, values[0].shape[axis] - gap) for first in (0, gap))
            values, length, gap = combine(*pairs), length // 2, 2 * gap
        taps = [_sliced(values, axis, tap * gap, count, stride) for tap in range(length)]
        values = functools.reduce(combine, taps + odd)
    return combine(starts, values)


def _sort(index: torch.dtype, operation: Any, *operands: Value) -> list[Value]:
    """A bitonic network, on rows that are padded to a power of two. Ties go by position."""
    axis = operation.attributes["dimension"].value
    moved = [hlo.move_axis(x, axis, -1) for x in operands]
    rows, length = math.prod(moved[0].shape[:-1]), moved[0].shape[-1]
    levels = (length - 1).bit_length()
    values = [hlo.pad_axis(hlo.reshape(x, [rows, length]), 0, 1, 0, 2**levels - length) for x in moved]
    values.append(hlo.iota(values[0].shape, 1, index))

    def is_less(a: list[Value], b: list[Value]) -> Value:
        return editing.lifted(operation.regions[0], *(x for pair in zip(a[:-1], b[:-1]) for x in pair))[0]

    for level in range(levels):
        for step in reversed(range(level + 1)):
            blocks, distance = 2 ** (levels - step - 1), 2**step
            values = [hlo.reshape(x, [rows, blocks, 2 * distance]) for x in values]
            a, b = (_sliced(values, 2, first, distance) for first in (0, distance))
            swaps = (b[-1] < length) & ((a[-1] >= length) | is_less(b, a) | ~is_less(a, b) & (b[-1] < a[-1]))
            if level < levels - 1:  # every other run descends
                parity = hlo.iota([2 ** (levels - level - 2), 2, 2 ** (level - step)], 1, index)
                swaps = swaps != hlo.reshape(parity == 1, [blocks, 1])
            values = [hlo.concatenate([hlo.select(swaps, y, x), hlo.select(swaps, x, y)], 2) for x, y in zip(a, b)]
    values = _sliced([hlo.reshape(x, [rows, 2**levels]) for x in values[:-1]], 1, 0, length)
    return [hlo.move_axis(hlo.reshape(x, moved[0].shape), -1, axis) for x in values]


for _index in (torch.int32, torch.int64):
    rewrite("sort", hlo.DTYPES)(functools.partial(_sort, _index))
