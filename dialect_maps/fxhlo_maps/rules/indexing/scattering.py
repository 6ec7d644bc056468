"""Writing at positions that tensors give."""

import functools
from collections.abc import Callable, Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Operand, Scalar, Size, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.control.domains import checked_scalar
from fxhlo_maps.rules.indexing import gathering
from fxhlo_maps.rules.indexing.gathering import at_least_vector, checked, is_mask

aten = torch.ops.aten

# How each reduction combines two elements, and its identity for a dtype.
_REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], Callable[[torch.dtype], Scalar]]] = {
    **dict.fromkeys(("sum", "add", "mean"), (hlo.add, lambda dtype: 0)),
    **dict.fromkeys(("prod", "multiply"), (hlo.multiply, lambda dtype: 1)),
    **dict.fromkeys(("amax", "max"), (hlo.maximum, hlo.lowest)),
    **dict.fromkeys(("amin", "min"), (hlo.minimum, hlo.highest)),
}


def _overwrite(x: Value, indices: Sequence[Value], axes: Sequence[int], at: int, new: Value) -> Value:
    """Of several writes to one element, eager on the CPU keeps the last, and StableHLO any. So all write the last."""
    points = hlo.broadcast_shapes(*(index.shape for index in indices))
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    before, after = others[:at], others[at:]
    new = hlo.reshape(new, (1,) * (len(points) + len(others) - new.rank) + new.shape)
    if any(size != 1 for size in new.shape[at : at + len(points)]):
        count, every = sizes.product(points), range(len(axes))
        nobody = hlo.full([x.shape[axis] for axis in axes], 0, hlo.INDEX)
        last = hlo.scatter(nobody, indices, every, hlo.reshape(hlo.arange(count), points), combine=hlo.maximum)
        listed = hlo.reshape(hlo.broadcast_to(new, [*before, *points, *after]), [*before, count, *after])
        new = hlo.take(listed, hlo.gather(last, indices, every), at)
    return hlo.scatter(x, indices, axes, new, at)


def write(
    x: Value,
    indices: Sequence[Value],
    axes: Sequence[int],
    at: int,
    new: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    """`hlo.scatter` with one of torch's reductions, or with none."""
    if reduce is None:
        return _overwrite(x, indices, axes, at, hlo.as_value(new, x.dtype))
    if reduce not in _REDUCTIONS:
        raise UnsupportedError(f"{reduce!r} is not a reduction: use sum, prod, mean, amax or amin")
    combine, identity = _REDUCTIONS[reduce]
    if combine in (hlo.add, hlo.multiply) and hlo.widened(x.dtype) != x.dtype:
        # In bfloat16 a count would stall at 256. Eager's does in some kernels, but most work in float32.
        terms = hlo.widen(new if isinstance(new, Value) else hlo.as_value(new, x.dtype))
        return write(hlo.widen(x), indices, axes, at, terms, reduce, include_self).to(x.dtype)
    start = x if include_self else hlo.scatter(x, indices, axes, identity(x.dtype), at)
    total = hlo.scatter(start, indices, axes, new, at, combine)
    if reduce != "mean":
        return total
    own = hlo.full([x.shape[axis] for axis in axes], int(include_self), hlo.INDEX)
    counts = hlo.scatter(own, indices, range(len(axes)), 1, combine=hlo.add)
    divisor = hlo.broadcast_in_dim(hlo.maximum(counts, 1), x.shape, axes)
    if not hlo.is_integer(x.dtype):
        return total / divisor.to(x.dtype)
    total = total.to(hlo.INDEX)
    return (total / divisor - (hlo.remainder(total, divisor) < 0).to(hlo.INDEX)).to(x.dtype)  # rounded down


@rule(aten.scatter)
def scatter(x: Value, axis: Axis, index: Value, new: Operand, *, reduce: str | None = None) -> Value:
    return scatter_reduce(x, axis, index, new, reduce, include_self=True)


@rule(aten.scatter_add)
def scatter_add(x: Value, axis: Axis, index: Value, new: Value) -> Value:
    return scatter_reduce(x, axis, index, new, "sum", include_self=True)


@rule(aten.scatter_reduce)
def scatter_reduce(
    x: Value, axis: Axis, index: Value, new: Operand, reduce: str | None, *, include_self: bool
) -> Value:
    if 0 in index.shape:
        return x
    index = at_least_vector(index)
    gathering.require_within(index, x, but=axis)
    if isinstance(new, Value) and new.rank:
        gathering.require_within(index, new)
        for other, size in enumerate(index.shape):
            new = hlo.slice_axis(new, other, 0, size)
    indices = hlo.coordinates(checked(index, x.shape[axis]), axis)
    if reduce is None and index.shape[axis] == 1:
        return hlo.scatter(x, indices, range(x.rank), new)  # no two writes can meet
    return write(x, indices, range(x.rank), 0, new, reduce, include_self)


@rule(aten.index_reduce)
def index_reduce(x: Value, axis: Axis, index: Value, new: Value, reduce: str | None, *, include_self: bool) -> Value:
    return write(x, [checked(hlo.flatten(index), x.shape[axis])], [axis], axis, new, reduce, include_self)


def _rows(x: Value, axis: int, index: Value) -> Value:
    return checked(hlo.flatten(index), x.shape[axis], hlo.replaced(x.shape, axis))


@rule(aten.index_copy)
def index_copy(x: Value, axis: Axis, index: Value, new: Value) -> Value:
    return write(x, [_rows(x, axis, index)], [axis], axis, new)


@rule(aten.index_add)
def index_add(x: Value, axis: Axis, index: Value, new: Value, *, alpha: Scalar) -> Value:
    scaled = new if hlo.is_number(alpha, 1) else hlo.widen(new) * hlo.widen(hlo.as_value(alpha, new.dtype))
    return write(x, [_rows(x, axis, index)], [axis], axis, scaled, "sum")


@rule(aten.index_fill)
def index_fill(x: Value, axis: Axis, index: Value, fill: Operand) -> Value:
    rows = _rows(x, axis, gathering.from_end(index, x.shape[axis]))
    return hlo.scatter(x, [rows], [axis], checked_scalar(fill, x.dtype), axis)


@rule(aten.put)
def put(x: Value, index: Value, new: Value, accumulate: bool) -> Value:
    flat = index_put(hlo.flatten(x), [hlo.flatten(index)], hlo.flatten(new), accumulate)
    return hlo.reshape(flat, x.shape)


@rule(aten._unsafe_index_put, promote="new")
def unchecked_index_put(x: Value, indices: list[Value | None], new: Value, accumulate: bool) -> Value:
    return index_put(x, indices, new, accumulate, unsafe=True)


@rule(aten.index_put, aten._index_put_impl, promote="new")
def index_put(x: Value, indices: list[Value | None], new: Value, accumulate: bool, unsafe: bool = False) -> Value:
    given, axes, at = gathering.by_axis(x, indices)
    own_axes = max(1 if is_mask(index) else index.rank for index in given.values())
    rank = x.rank - len(axes) + own_axes
    new = hlo.reshape(new, ((1,) * rank + new.shape)[new.rank :])  # any axes beyond those have size 1
    reduce = "sum" if accumulate else None
    if not any(map(is_mask, given.values())):
        if unsafe:
            return write(x, [gathering.from_end(given[axis], x.shape[axis]) for axis in axes], axes, at, new, reduce)
        return write(x, gathering.coordinates(x, given), axes, at, new, reduce)
    if len(given) == 1:
        (mask,) = given.values()
        return _put_through_mask(x, mask, at, new, accumulate)
    return _put_through_masks(x, given, axes, at, new, at + own_axes - 1, reduce)


def _put_through_mask(x: Value, mask: Value, at: int, new: Value, accumulate: bool) -> Value:
    """Every element selects its own new value, so no shape depends on how many are true."""
    rows = new.shape[at]
    if rows == 1:
        new = hlo.reshape(new, hlo.replaced(new.shape, at, *[1] * mask.rank))
    else:
        _check_rows(rows, lambda: gathering.count_true(mask))
        new = hlo.take(new, hlo.minimum(gathering.true_before(mask), rows - 1), at)
    return hlo.select(hlo.broadcast_in_dim(mask, x.shape, range(at, at + mask.rank)), x + new if accumulate else new, x)


def _put_through_masks(
    x: Value, given: dict[int, Value], axes: list[int], at: int, new: Value, listed: int, reduce: str | None
) -> Value:
    """Makes as many writes as the masks could ask for. Those that they do not ask for go to a spare row."""
    bounds = [index.numel if is_mask(index) else index.shape[-1] for index in given.values() if index.rank]
    length = functools.reduce(sizes.maximum, bounds)
    total = gathering.broadcast_count(gathering.last_sizes(given))
    if new.shape[listed] != 1:
        _check_rows(new.shape[listed], lambda: total)
        new = gathering.repeating_last(new, listed, new.shape[listed], length)
    first, *rest = gathering.coordinates(x, given, length)
    axis, size = axes[0], x.shape[axes[0]]
    first = hlo.select(hlo.arange(length) < total, first, size)
    return hlo.slice_axis(write(hlo.pad_axis(x, 0, axis, 0, 1), [first, *rest], axes, at, new, reduce), axis, 0, size)


def _check_rows(rows: Size, count: Callable[[], Value]) -> None:
    hlo.check(
        lambda: (count() == rows) | (hlo.as_value(rows, hlo.INDEX) == 1),
        f"{rows} values are assigned through a mask with another number of true elements",
    )


@rule(aten.masked_scatter)
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    x, mask = hlo.broadcast_together(x, mask.to(torch.bool))
    hlo.check(lambda: gathering.count_true(mask) <= source.numel, "the mask has more true elements than the source")
    order = hlo.minimum(gathering.true_before(mask), source.numel - 1)
    return hlo.select(mask, hlo.take(hlo.flatten(source), order, 0), x)


@rule(aten.masked_scatter_backward)
def masked_scatter_backward(gradient: Value, mask: Value, shape: list[Size]) -> Value:
    mask, length = hlo.broadcast_to(mask, gradient.shape), sizes.product(shape)
    taken = hlo.take(hlo.flatten(gradient), gathering.true_positions(mask, length), 0)
    return hlo.reshape(hlo.select(hlo.arange(length) < gathering.count_true(mask), taken, 0), shape)
