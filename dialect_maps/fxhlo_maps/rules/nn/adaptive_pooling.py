"""Pooling to a given size, where windows vary in length or in spacing. One axis is pooled at a time."""

from collections.abc import Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, TensorType, Value, sizes
from fxhlo_maps.rules.nn.pooling import better, no_position, outer_product
from fxhlo_maps.rules.nn.spatial import Taps, flat_positions, last_axes, per_axis, spatial_rule


def _bounds(size: Size, count: Size) -> tuple[Value, Value]:
    """Where each of `count` windows starts and ends."""
    marks = hlo.arange(count) * size
    return marks / count, (marks + (size + count - 1)) / count


def _taps(size: Size, count: Size) -> Taps:
    """A window shorter than the longest repeats its last position."""
    longest = sizes.minimum(sizes.ceil_divide(size + count - 1, count), size)
    starts, ends = (hlo.unsqueeze(bound, 1) for bound in _bounds(size, count))
    positions = starts + hlo.arange(longest)
    return Taps(hlo.minimum(positions, ends - 1), used=positions < ends)


def _even_length(size: Size, count: Size) -> Size | None:
    """The length of the windows, if they are known to tile the axis."""
    return sizes.floor_divide(size, count) if count != 0 and sizes.modulo(size, count) == 0 else None


def _areas(space: Sequence[Size], counts: Sequence[Size], dtype: torch.dtype) -> Value:
    lengths = list(map(_even_length, space, counts))
    if all(length is not None for length in lengths):
        return hlo.as_value(sizes.product(length for length in lengths if length is not None), dtype)
    return outer_product([ends - starts for starts, ends in map(_bounds, space, counts)]).to(dtype)


@spatial_rule("adaptive_avg_pool{}d", widen="x")
@spatial_rule("_adaptive_avg_pool{}d", ranks=(2, 3), widen="x")
def adaptive_avg_pool(rank: int, x: Value, counts: list[Size], *, out: TensorType) -> Value:
    if 0 in out.shape:
        return hlo.full(out.shape, 0, x.dtype)
    axes, counts = last_axes(x, rank), per_axis(counts, rank)
    totals = hlo.reduce_sum(x, [axis for axis, count in zip(axes, counts) if count == 1], keepdim=True)
    for axis, count in zip(axes, counts):
        size = totals.shape[axis]
        if (length := _even_length(size, count)) is None:
            totals = _taps(size, count).read(totals, axis)
        elif length != 1:
            totals = hlo.reduce_sum(hlo.reshape(totals, hlo.replaced(totals.shape, axis, count, length)), [axis + 1])
    return totals / _areas(x.shape[-rank:], counts, x.dtype)


@spatial_rule("_adaptive_avg_pool{}d_backward", ranks=(2, 3), widen="grad")
def adaptive_avg_pool_backward(rank: int, grad: Value, x: Value) -> Value:
    if 0 in grad.shape:
        return hlo.full_like(x, 0)
    shares = grad / _areas(x.shape[-rank:], grad.shape[-rank:], grad.dtype)
    for axis in last_axes(x, rank):
        # The windows that cover an element are themselves an adaptive window, with the two sizes exchanged.
        shares = _taps(grad.shape[axis], x.shape[axis]).read(shares, axis)
    return shares


def _best(pair: Sequence[Value], axes: Sequence[int]) -> list[Value]:
    return hlo.reduce(pair, [hlo.lowest(pair[0].dtype), no_position()], axes, better)


@spatial_rule("adaptive_max_pool{}d")
def adaptive_max_pool(rank: int, x: Value, counts: list[Size], *, out: list[TensorType]) -> list[Value]:
    if 0 in out[0].shape:
        return [hlo.full(kind.shape, 0, kind.dtype) for kind in out]
    pair = [x, flat_positions(x, rank)]
    for axis, count in zip(last_axes(x, rank), per_axis(counts, rank)):
        positions = _taps(x.shape[axis], count).positions
        pair = _best([hlo.take(each, positions, axis) for each in pair], [axis + 1])
    return pair


@spatial_rule("fractional_max_pool{}d", ranks=(2, 3))
def fractional_max_pool(rank: int, x: Value, lengths: list[int], counts: list[Size], samples: Value) -> list[Value]:
    """Each plane spaces its windows by its own random numbers, one for each axis."""
    outer = x.shape[:-rank]
    for axis, size in enumerate(outer if len(outer) == 2 else (1, *outer)):
        samples = hlo.slice_axis(samples, axis, 0, size)
    samples = hlo.reshape(samples, [*outer, rank])
    pair = [x, flat_positions(x, rank)]
    for order, (axis, length, count) in enumerate(zip(last_axes(x, rank), lengths, counts)):
        sample = hlo.slice_axis(samples, len(outer), 1 - order if rank == 2 else order, 1)  # in 2-d, width is first
        starts = _fractional_starts(sample, x.shape[axis] - length, count)
        shape = hlo.replaced(pair[0].shape, axis, count, length)
        positions = hlo.broadcast_in_dim(starts, shape, [*range(len(outer)), axis]) + hlo.iota(shape, axis + 1)
        others = [hlo.iota(shape, other + (other > axis)) for other in range(x.rank)]
        indices = [*others[:axis], positions, *others[axis + 1 :]]
        pair = _best([hlo.gather(each, indices, range(x.rank)) for each in pair], [axis + 1])
    return pair


def _fractional_starts(sample: Value, last: Size, count: Size) -> Value:
    """In the sample's own dtype, rounding at each step as eager does."""
    step = hlo.as_value(last, sample.dtype) / hlo.as_value(sizes.maximum(count - 1, 1), sample.dtype)
    order = hlo.arange(count)
    starts = ((order.to(sample.dtype) + sample) * step).to(hlo.INDEX) - (sample * step).to(hlo.INDEX)
    return hlo.select(order == count - 1, last, starts)
