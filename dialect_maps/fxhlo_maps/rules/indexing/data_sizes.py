"""Ops whose results have as many elements as the data says. See docs/data-dependent-sizes.md."""

from collections.abc import Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.hlo import Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.indexing.gathering import count_true, counted, true_positions, unravel
from fxhlo_maps.rules.reductions.sorting import precedes, sort

aten = torch.ops.aten


def _first_nonzero(x: Value, length: Size) -> Value:
    columns = unravel(true_positions(x, length), x.shape)
    return hlo.stack(columns, 1) if columns else hlo.full([length, 0], 0, hlo.INDEX)


@rule(aten.nonzero)
def nonzero(x: Value, *, out: TensorType) -> Value:
    return _first_nonzero(x, counted(count_true(x), out.shape[0]))


@rule(aten.nonzero_static)
def nonzero_static(x: Value, *, size: Size, fill_value: int) -> Value:
    return hlo.select(hlo.iota([size, 1], 0) < count_true(x), _first_nonzero(x, size), fill_value)


@rule(aten.masked_select)
def masked_select(x: Value, mask: Value, *, out: TensorType) -> Value:
    x, mask = hlo.broadcast_together(x, mask)
    return hlo.take(hlo.flatten(x), true_positions(mask, counted(count_true(mask), out.shape[0])), 0)


def _sources(repeats: Value, total: Size | None, traced: Size) -> Value:
    """Each position of `repeats`, as many times as it says."""
    counts = repeats.to(hlo.INDEX)
    hlo.check(lambda: counts >= 0, "a number of repeats is negative")
    length = counted(hlo.maximum(hlo.reduce_sum(counts, [0]), 0), traced if total is None else total)
    ends = hlo.clamp(hlo.cumulative_sum(counts, 0), 0, length)
    steps = hlo.scatter(hlo.full([length + 1], 0, hlo.INDEX), [ends], [0], 1, combine=hlo.add)
    return hlo.cumulative_sum(hlo.slice_axis(steps, 0, 0, length), 0)


@rule(aten.repeat_interleave.Tensor)
def repeat_positions(repeats: Value, *, output_size: Size | None, out: TensorType) -> Value:
    return _sources(repeats, output_size, out.shape[0]).to(repeats.dtype)


@rule(aten.repeat_interleave.self_Tensor, aten.repeat_interleave.self_int)
def repeat_interleave(
    x: Value, repeats: Value | Size, axis: Axis | None, *, output_size: Size | None, out: TensorType
) -> Value:
    x, axis = (hlo.flatten(x), 0) if axis is None else (x, axis)
    if isinstance(repeats, Value):
        each = hlo.broadcast_to(repeats, [x.shape[axis]])
        return hlo.take(x, _sources(each, output_size, out.shape[axis]), axis)
    total = sizes.plain(x.shape[axis] * repeats)
    hlo.require(output_size is None or sizes.equal(output_size, total), "output_size must be the size of the result")
    copies = hlo.broadcast_to(hlo.unsqueeze(x, axis + 1), hlo.replaced(x.shape, axis, x.shape[axis], repeats))
    return hlo.reshape(copies, hlo.replaced(x.shape, axis, total))


@rule(aten.bincount)
def bincount(x: Value, weights: Value | None, least: Size, *, out: TensorType) -> Value:
    bins = x.to(hlo.INDEX)
    hlo.check(lambda: bins >= 0, "bincount takes no negative numbers")
    length = counted(hlo.maximum(hlo.reduce_max(bins, [0]) + 1, sizes.maximum(least, 0)), out.shape[0])
    amounts = hlo.as_value(1, hlo.INDEX)
    if weights is not None and 0 not in x.shape:
        amounts = weights if weights.dtype == torch.float32 else weights.to(torch.float64)
    return hlo.scatter(hlo.full([length], 0, amounts.dtype), [bins], [0], amounts, combine=hlo.add)


def _distinct(ordered: Value, axis: int, order: Value | None, out: Sequence[TensorType]) -> list[Value]:
    """One slice for each run of equal ones along the axis; each slice's run; the runs' lengths.

    `order` says where each slice stood before it was sorted.
    `out` has empty vectors for the results that were not asked for.
    """
    positions = hlo.arange(ordered.shape[axis])
    differs = ordered != hlo.take(ordered, hlo.maximum(positions - 1, 0), axis)
    starts = hlo.reduce_any(differs, [other for other in range(ordered.rank) if other != axis]) | (positions == 0)
    length = counted(count_true(starts), out[0].shape[axis])
    runs = hlo.cumulative_sum(starts.to(hlo.INDEX), 0) - 1
    inverse = runs if order is None else hlo.scatter(runs, [order], [0], runs)
    counts = hlo.scatter(hlo.full([length], 0, hlo.INDEX), [runs], [0], 1, combine=hlo.add)
    extras = [
        hlo.full(kind.shape, 0, kind.dtype) if 0 in kind.shape else extra
        for extra, kind in zip((inverse, counts), out[1:])
    ]
    return [hlo.take(ordered, true_positions(starts, length), axis), *extras]


def _distinct_elements(x: Value, order: Value | None, out: Sequence[TensorType]) -> list[Value]:
    values, inverse, *counts = _distinct(hlo.flatten(x), 0, order, out)
    return [values, hlo.reshape(inverse, out[1].shape), *counts]


@rule(aten._unique, aten._unique2)
def unique(x: Value, ordered: bool, *wanted: bool, out: list[TensorType]) -> list[Value]:
    """Always sorted, as eager is on the CPU. No NaN equals another."""
    ordered_elements, order = sort(hlo.flatten(x), 0)
    return _distinct_elements(ordered_elements, order, out)


@rule(aten.unique_consecutive)
def unique_consecutive(
    x: Value, inverse: bool, counts: bool, axis: Axis | None, *, out: list[TensorType]
) -> list[Value]:
    return _distinct_elements(x, None, out) if axis is None else _distinct(x, axis, None, out)


@rule(aten.unique_dim_consecutive)
def unique_consecutive_slices(x: Value, axis: Axis, *wanted: bool, out: list[TensorType]) -> list[Value]:
    return _distinct(x, axis, None, out)


@rule(aten.unique_dim)
def unique_slices(x: Value, axis: Axis, ordered: bool, *wanted: bool, out: list[TensorType]) -> list[Value]:
    """The slices are put in dictionary order by a stable sort on each of their elements, from the last to the first."""
    size, width = x.shape[axis], sizes.product(hlo.replaced(x.shape, axis))
    rows = hlo.reshape(hlo.move_axis(x, axis, 0), [size, width])

    def sort_by_column(done: Value, order: Value) -> list[Value]:
        keys = hlo.gather(rows, [order, width - 1 - done], [0, 1])
        return hlo.sort([keys, order], 0, lambda a, b: precedes(a[0], b[0]))[1:]

    (order,) = hlo.for_loop(width, sort_by_column, [hlo.arange(size)])
    return _distinct(hlo.take(x, order, axis), axis, order, out)
