"""Reading at positions that tensors give."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.hlo import Shape, Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.control.domains import check_unless_empty

aten = torch.ops.aten


def checked(index: Value, size: Size, counts: Sequence[Size | Value] = ()) -> Value:
    """`counts` is for the ops that read no index if they have no element to move."""

    def inside() -> Value:
        return (index.to(hlo.INDEX) >= 0) & (index.to(hlo.INDEX) < size)

    check_unless_empty(inside, f"an index is out of range for an axis of size {size}", counts)
    return index


def from_end(index: Value, size: Size) -> Value:
    """For the ops that count negative indices from the end."""
    index = index.to(hlo.INDEX)
    return hlo.select(index < 0, index + size, index)


def wrapped(index: Value, size: Size, counts: Sequence[Size | Value] = ()) -> Value:
    return checked(from_end(index, size), size, counts)


def at_least_vector(x: Value) -> Value:
    return x if x.rank else hlo.reshape(x, [1])


def counted(count: Value, traced: Size | None = None) -> Size:
    """A size that comes from data. It needs no measuring if torch has `traced` it as a size that is known already."""
    if traced is None or not hlo.is_defined(traced):
        return hlo.measured_size(count)
    hlo.check(lambda: count == traced, f"the data must give the size {traced}")
    return traced


def count_true(mask: Value) -> Value:
    return hlo.reduce_sum(mask.to(torch.bool).to(hlo.INDEX), range(mask.rank))


def true_before(mask: Value) -> Value:
    """For each element of a mask, the number of true ones before it in row-major order."""
    ones = hlo.flatten(mask).to(hlo.INDEX)
    return hlo.reshape(hlo.cumulative_sum(ones, 0) - ones, mask.shape)


def true_positions(mask: Value, length: Size) -> Value:
    """The flat positions of the first `length` true elements, followed by zeros if there are fewer."""
    mask = hlo.flatten(mask).to(torch.bool)
    slots = hlo.select(mask, hlo.minimum(true_before(mask), length), length)  # the last slot takes all the rest
    positions = hlo.scatter(hlo.full([length + 1], 0, hlo.INDEX), [slots], [0], hlo.arange(mask.numel))
    return hlo.slice_axis(positions, 0, 0, length)


def unravel(flat: Value, shape: Shape) -> list[Value]:
    """The coordinates of flat positions."""
    coordinates = []
    for size in reversed(shape[1:]):
        divisor = sizes.maximum(size, 1)
        coordinates.append(hlo.remainder(flat, divisor))
        flat = flat / divisor
    return [flat, *reversed(coordinates)] if shape else []


def is_mask(index: Value) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def by_axis(x: Value, indices: list[Value | None]) -> tuple[dict[int, Value], list[int], int]:
    """The indices by the first axis that each covers, all the axes covered, and the place of the indices' own axes.

    That is where the covered axes were if those are adjacent, and else first.
    """
    axes: list[int] = []
    given, axis = {}, 0
    for index in indices:
        end = axis + (index.rank if index is not None and is_mask(index) else 1)
        if index is not None:
            given[axis] = hlo.with_shape(index, x.shape[axis:end]).to(torch.bool) if is_mask(index) else index
            axes += range(axis, end)
        axis = end
    return given, axes, axes[0] if axes and axes[-1] - axes[0] == len(axes) - 1 else 0


def repeating_last(x: Value, axis: int, count: Size | Value, length: Size) -> Value:
    """`length` elements along an axis: the first `count`, then the last of those over and over."""
    return hlo.take(x, hlo.maximum(hlo.minimum(hlo.arange(length), count - 1), 0), axis)


def broadcast_count(counts: list[Value]) -> Value:
    """The size that sizes broadcast to, where some of them come from data."""
    total = functools.reduce(lambda a, b: hlo.select(a == 1, b, a), counts)
    if len(counts) > 1:
        each = hlo.stack(counts, 0)
        hlo.check(lambda: (each == total) | (each == 1), "a mask's count of true elements does not fit the other sizes")
    return total


def _counts(x: Value, given: dict[int, Value]) -> list[Size | Value]:
    """No element is indexed if one of these is 0."""
    covered = {first + k for first, index in given.items() for k in range(index.rank if is_mask(index) else 1)}
    own = [count_true(index) if is_mask(index) else index.numel for index in given.values()]
    return [*own, *(size for axis, size in enumerate(x.shape) if axis not in covered)]


def coordinates(x: Value, given: dict[int, Value], length: Size | None = None) -> list[Value]:
    """An integer index for each covered axis. With masks among them, their last axes are all brought to `length`."""
    result = []
    for axis, index in given.items():
        if is_mask(index):
            flat = true_positions(index, length)
            result += unravel(
                flat if len(given) == 1 else repeating_last(flat, 0, count_true(index), length), index.shape
            )
        else:
            index = wrapped(index, x.shape[axis], _counts(x, given))
            fits = length is None or index.shape[-1:] in ((), (1,), (length,))
            result.append(index if fits else repeating_last(index, index.rank - 1, index.shape[-1], length))
    return result


def last_sizes(given: dict[int, Value]) -> list[Value]:
    """The size of each index's last axis, where a mask stands for the positions of its true elements."""
    return [
        count_true(index) if is_mask(index) else hlo.as_value(index.shape[-1], hlo.INDEX)
        for index in given.values()
        if index.rank or is_mask(index)
    ]


@rule(aten.index.Tensor)
def index(x: Value, indices: list[Value | None], *, out: TensorType) -> Value:
    given, axes, at = by_axis(x, indices)
    length = None
    if any(map(is_mask, given.values())):
        own_axes = len(out.shape) - (x.rank - len(axes))
        length = counted(broadcast_count(last_sizes(given)), out.shape[at + own_axes - 1])
    return hlo.gather(x, coordinates(x, given, length), axes, at)


@rule(aten._unsafe_index)
def unchecked_index(x: Value, indices: list[Value | None]) -> Value:
    """For decompositions, which vouch for their indices."""
    given, axes, at = by_axis(x, indices)
    return hlo.gather(x, [from_end(given[axis], x.shape[axis]) for axis in axes], axes, at)


@rule(aten.embedding)
def embedding(table: Value, ids: Value, *for_gradients: Any) -> Value:
    return hlo.take(table, checked(ids, table.shape[0]), 0)


@rule(aten.index_select)
def index_select(x: Value, axis: Axis, index: Value) -> Value:
    return hlo.take(x, checked(hlo.flatten(index), x.shape[axis]), axis)


@rule(aten.gather)
def gather(x: Value, axis: Axis, index: Value, *, sparse_grad: bool, out: TensorType) -> Value:
    if 0 in index.shape:
        return hlo.full(out.shape, 0, x.dtype)  # an empty index may have any rank
    require_within(index, x, but=axis)
    return hlo.reshape(hlo.take_along(x, checked(at_least_vector(index), x.shape[axis]), axis), out.shape)


def require_within(index: Value, x: Value, but: int | None = None) -> None:
    for axis, (size, limit) in enumerate(zip(index.shape, x.shape)):
        if axis != but and size != limit:
            hlo.require(size <= limit, f"the index must not be longer than the tensor along axis {axis}")


@rule(aten.take)
def take(x: Value, index: Value) -> Value:
    return hlo.take(hlo.flatten(x), wrapped(index, x.numel), 0)


@rule(aten.one_hot)
def one_hot(x: Value, classes: Size, *, out: TensorType) -> Value:
    if hlo.is_number(classes, -1):
        classes = counted(hlo.reduce_max(x, range(x.rank)) + 1, out.shape[-1])
    return (hlo.unsqueeze(checked(x, classes), x.rank) == hlo.arange(classes, x.dtype)).to(out.dtype)
