"""Finding values among others, and counting them into bins."""

from collections.abc import Sequence
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import common_dtype
from fxhlo_maps.hlo import Operand, Scalar, Size, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.indexing.gathering import checked
from fxhlo_maps.rules.reductions.sorting import sort

aten = torch.ops.aten

# Up to this many candidates, comparing with all of them is quicker than sorting and searching.
_FEW = 64


def _in_common(a: Operand, b: Operand) -> list[Value]:
    dtype = common_dtype(a, b)
    return [hlo.as_value(each, dtype) for each in (a, b)]


def search(ordered: Value, x: Value, right: bool) -> Value:
    """Where each element of `x` belongs in its row. This is eager's bisection, so it agrees on NaN and on disorder."""
    last, size = ordered.rank - 1, ordered.shape[-1]

    def halve(span: Value, low: Value, high: Value) -> list[Value]:
        middle = (low + high) / 2
        inside = hlo.minimum(middle, size - 1)
        pivot = hlo.take_along(ordered, inside, last) if last else hlo.take(ordered, inside, 0)
        before = (pivot > x if right else pivot >= x) | (low == high)
        return [span / 2, hlo.select(before, low, middle + 1), hlo.select(before, middle, high)]

    start = [hlo.as_value(size, hlo.INDEX), hlo.full(x.shape, 0, hlo.INDEX), hlo.full(x.shape, size, hlo.INDEX)]
    return hlo.while_loop(lambda span, *_: span > 0, halve, start)[1]


@rule(aten.searchsorted)
def searchsorted(
    ordered: Value, x: Operand, *, out_int32: bool, right: bool, side: str | None = None, sorter: Value | None = None
) -> Value:
    if sorter is not None:
        ordered = hlo.take_along(ordered, checked(sorter, ordered.shape[-1]), ordered.rank - 1)
    ordered, wanted = _in_common(ordered, x)
    return search(ordered, wanted, right or side == "right").to(torch.int32 if out_int32 else torch.int64)


@rule(aten.bucketize)
def bucketize(x: Operand, boundaries: Value, *, out_int32: bool, right: bool) -> Value:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


@rule(aten.isin)
def isin(elements: Operand, among: Operand, *, assume_unique: bool, invert: bool) -> Value:
    x, candidates = _in_common(elements, among)
    candidates = hlo.flatten(candidates)
    if sizes.known(candidates.numel <= _FEW):
        found = hlo.reduce_any(hlo.unsqueeze(x, x.rank) == candidates, [x.rank])
    else:
        ordered, _ = sort(candidates, 0)
        if x.dtype.is_floating_point:
            ordered = hlo.select(hlo.is_nan(ordered), hlo.highest(x.dtype), ordered)
        numbers = hlo.reduce_sum((~hlo.is_nan(candidates)).to(hlo.INDEX), [0])
        place = search(ordered, x, right=False)
        found = (place < numbers) & (hlo.take(ordered, hlo.minimum(place, candidates.numel - 1), 0) == x)
    return ~found if invert else found


def _span(x: Value, given: Sequence[Scalar] | None, margin: float, empty: Sequence[int]) -> list[Value]:
    """The outer edges of the bins for a vector: as given, else its extremes. They move apart if they are equal."""
    ends = [hlo.as_value(end, x.dtype) for end in given or empty]
    if not given:
        has_elements = hlo.as_value(x.numel, hlo.INDEX) > 0
        extremes = hlo.reduce_min(x, [0]), hlo.reduce_max(x, [0])
        ends = [hlo.select(has_elements, extreme, end) for extreme, end in zip(extremes, ends)]
    low, high = ends
    hlo.check(lambda: hlo.is_finite(low) & hlo.is_finite(high) & (low <= high), "a histogram needs a finite range")
    return [hlo.select(low == high, low - margin, low), hlo.select(low == high, high + margin, high)]


def _tally(places: list[Value], inside: Value, bins: Sequence[Size], weight: Value | None, dtype: torch.dtype) -> Value:
    """Counts are kept as integers, since a float stops growing once 1 falls below its last digit."""
    amounts = inside.to(hlo.INDEX) if weight is None else hlo.select(inside, hlo.widen(hlo.flatten(weight)), 0)
    places = [hlo.clamp(place, 0, count - 1) for place, count in zip(places, bins)]
    return hlo.scatter(hlo.full(bins, 0, amounts.dtype), places, range(len(bins)), amounts, combine=hlo.add).to(dtype)


@rule(aten.histc)
def histc(x: Value, bins: Size, low: Scalar, high: Scalar) -> Value:
    flat = hlo.flatten(x.to(hlo.INDEX) if hlo.is_integer(x.dtype) else x)
    first, last = _span(flat, None if low == high else (low, high), 1, (0, 0))
    inside = (flat >= first) & (flat <= last)
    return _tally([((flat - first) * bins / (last - first)).to(hlo.INDEX)], inside, [bins], None, x.dtype)


def _columns(x: Value) -> list[Value]:
    points = hlo.reshape(x, [sizes.product(x.shape[:-1]), x.shape[-1]])
    return [hlo.select_index(points, 1, column) for column in range(x.shape[-1])]


def _even_edges(column: Value, bins: int, given: Sequence[float] | None) -> Value:
    """As `linspace`, which steps from the nearer end."""
    low, high = _span(column, given, 0.5, (0, 1))
    steps = hlo.arange(bins + 1)
    step = (high - low) / bins
    from_low, from_high = low + step * steps.to(column.dtype), high - step * (bins - steps).to(column.dtype)
    return hlo.select(steps < (bins + 1) // 2, from_low, from_high)


def _histogram(columns: list[Value], edges: list[Value], weight: Value | None, density: bool) -> Value:
    bins = [sizes.plain(each.numel - 1) for each in edges]
    inside = hlo.full(columns[0].shape, True, torch.bool)
    for column, each, count in zip(columns, edges, bins, strict=True):
        inside &= (column >= hlo.select_index(each, 0, 0)) & (column <= hlo.select_index(each, 0, count))
    places = [search(each, column, right=True) - 1 for column, each in zip(columns, edges)]
    totals = _tally(places, inside, bins, weight, columns[0].dtype)
    if density:
        totals = totals / hlo.reduce_sum(totals, range(totals.rank))
        for axis, (each, count) in enumerate(zip(edges, bins)):
            widths = hlo.slice_axis(each, 0, 1, count) - hlo.slice_axis(each, 0, 0, count)
            totals = totals / hlo.broadcast_in_dim(widths, bins, [axis])
    return totals


@rule(aten.histogram)
def histogram(
    x: Value, bins: Value | int, *, range: Sequence[float] | None = None, weight: Value | None, density: bool
) -> list[Value]:
    column = hlo.flatten(x)
    edges = bins if isinstance(bins, Value) else _even_edges(column, bins, range)
    return [_histogram([column], [edges], weight, density), edges]


@rule(aten._histogramdd_bin_edges)
def histogramdd_edges(
    x: Value, bins: list[int], *, range: Sequence[float] | None, weight: Value | None, density: bool
) -> list[Value]:
    return [
        _even_edges(column, count, range and range[2 * axis : 2 * axis + 2])
        for axis, (column, count) in enumerate(zip(_columns(x), bins, strict=True))
    ]


@rule(aten.histogramdd)
def histogramdd(
    x: Value, bins: int | list[int] | list[Value], range: Sequence[float] | None, weight: Value | None, density: bool
) -> list[Any]:
    edges: list[Any] = [bins] * x.shape[-1] if isinstance(bins, int) else bins
    if not isinstance(edges[0], Value):
        edges = histogramdd_edges(x, edges, range=range, weight=weight, density=density)
    return [_histogram(_columns(x), edges, weight, density), edges]


@rule(aten._histogramdd_from_bin_cts, aten._histogramdd_from_bin_tensors)
def histogramdd_totals(
    x: Value, bins: list[Any], *, range: Sequence[float] | None = None, weight: Value | None, density: bool
) -> Value:
    return histogramdd(x, bins, range, weight, density)[0]
