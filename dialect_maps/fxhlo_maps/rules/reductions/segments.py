"""Reductions over runs of consecutive elements, whose lengths or offsets are data."""

import math
from typing import Any, NamedTuple

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Operand, Scalar, Value
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn.spatial import along
from fxhlo_maps.rules.reductions.searching import search

aten = torch.ops.aten

_REDUCTIONS: dict[str, tuple[Any, float]] = {
    **dict.fromkeys(("sum", "mean"), (hlo.add, 0)),
    **dict.fromkeys(("max", "amax"), (hlo.maximum, -math.inf)),
    **dict.fromkeys(("min", "amin"), (hlo.minimum, math.inf)),
    "prod": (hlo.multiply, 1),
}


class Segments(NamedTuple):
    """Elements that lie in no segment are owned by a spare one at the end."""

    axis: int
    lengths: Value
    owner: Value

    @classmethod
    def of(cls, x: Value, axis: int, lengths: Value | None, offsets: Value | None) -> "Segments":
        if offsets is None:
            assert lengths is not None
            offsets = hlo.pad_axis(hlo.cumulative_sum(lengths.to(hlo.INDEX), axis), 0, axis, 1, 0)
        offsets, count = offsets.to(hlo.INDEX), offsets.shape[axis] - 1
        spans = hlo.slice_axis(offsets, axis, 1, count) - hlo.slice_axis(offsets, axis, 0, count)
        hlo.check(lambda: spans >= 0, "a segment has a negative length")
        hlo.check(lambda: (offsets >= 0) & (offsets <= x.shape[axis]), "a segment lies outside the data")
        owner = search(offsets, hlo.iota(x.shape[: axis + 1], axis), right=True) - 1
        return cls(axis, spans, hlo.select(owner < 0, count, owner))

    def reduce(self, x: Value, start: Operand, combine: Any = hlo.add) -> Value:
        count, places = self.lengths.shape[self.axis], hlo.coordinates(self.owner, self.axis)
        totals = hlo.full(hlo.replaced(x.shape, self.axis, count + 1), start, x.dtype)
        totals = hlo.scatter(totals, places, range(self.axis + 1), x, combine=combine)
        return hlo.slice_axis(totals, self.axis, 0, count)

    def spread(self, totals: Value) -> Value:
        """For each element its segment's total, or 0."""
        padded = hlo.pad_axis(totals, 0, self.axis, 0, 1)
        return hlo.gather(padded, hlo.coordinates(self.owner, self.axis), range(self.axis + 1))

    def averaged(self, totals: Value) -> Value:
        return totals / along(hlo.maximum(self.lengths, 1).to(totals.dtype), totals, 0)


@rule(aten.segment_reduce, widen="x")
def segment_reduce(
    x: Value,
    reduce: str,
    *,
    lengths: Value | None,
    offsets: Value | None,
    axis: Axis,
    unsafe: bool,
    initial: Scalar | None,
) -> Value:
    if reduce not in _REDUCTIONS:
        raise UnsupportedError(f"{reduce!r} is not a reduction: use sum, prod, mean, max or min")
    segments, (combine, identity) = Segments.of(x, axis, lengths, offsets), _REDUCTIONS[reduce]
    if offsets is None and not unsafe:
        hlo.check(
            lambda: hlo.reduce_sum(segments.lengths, [axis]) == x.shape[axis], "the lengths must add up to the data"
        )
    totals = segments.reduce(x, identity if initial is None else initial, combine)
    if reduce != "mean":
        return totals
    means = segments.averaged(totals)
    return hlo.select(along(segments.lengths == 0, means, 0), math.nan, means) if initial is None else means


@rule(aten._segment_reduce_backward, widen="grad result x")
def segment_reduce_backward(
    grad: Value,
    result: Value,
    x: Value,
    reduce: str,
    *,
    lengths: Value | None,
    offsets: Value | None,
    axis: Axis,
    initial: Scalar | None,
) -> Value:
    segments = Segments.of(x, axis, lengths, offsets)
    if reduce in ("sum", "mean"):
        return segments.spread(segments.averaged(grad) if reduce == "mean" else grad)
    if reduce == "prod":
        # Where the product cannot be divided by an element, eager multiplies the others together.
        awkward = (x == 0) | hlo.is_nan(x)
        zeros, nans = (segments.spread(segments.reduce(each.to(hlo.INDEX), 0)) for each in (x == 0, hlo.is_nan(x)))
        rest = segments.reduce(hlo.select(awkward, 1, x), 1 if initial is None else initial, hlo.multiply)
        others = segments.spread(rest * grad)
        others = hlo.select(zeros > (x == 0).to(hlo.INDEX), others * 0, others)
        others = hlo.select(nans > hlo.is_nan(x).to(hlo.INDEX), math.nan, others)
        return hlo.select(awkward, others, segments.spread(grad * result) / x)
    wins = (x == segments.spread(result)) | hlo.is_nan(x)
    ties = hlo.maximum(segments.reduce(wins.to(hlo.INDEX), 0), 1).to(grad.dtype)
    # Eager shares only a positive gradient among the ties.
    return hlo.select(wins, segments.spread(hlo.select(grad > 0, grad / ties, grad)), 0)
