"""Sorting, and the statistics that are read from a sorted axis."""

import math
from collections.abc import Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Operand, Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule

aten = torch.ops.aten


def precedes(a: Value, b: Value) -> Value:
    """Torch's order: NaN of either sign comes last, and the two zeros are equal."""
    if a.dtype.is_complex:
        raise UnsupportedError("complex numbers have no order")
    return (a < b) | (hlo.is_nan(b) & ~hlo.is_nan(a)) if a.dtype.is_floating_point else a < b


@rule(aten.sort)
def sort(x: Value, dim: Axis, descending: bool = False, *, stable: bool | None = True) -> list[Value]:
    """Always stable, as eager is on the CPU."""

    def before(a: Sequence[Value], b: Sequence[Value]) -> Value:
        return precedes(b[0], a[0]) if descending else precedes(a[0], b[0])

    return hlo.sort([x, hlo.iota(x.shape, dim)], dim, before)


@rule(aten.topk)
def topk(x: Value, k: Size, axis: Axis, largest: bool, ordered: bool, *, out: list[TensorType]) -> list[Value]:
    """Eager leaves open which of equal elements it takes. This takes the first."""
    k = k if out[0].shape else 1  # a 0-d tensor is its own result, even for a k of 0
    hlo.require(k <= x.shape[axis], f"topk needs an axis with at least {k} elements")
    return [hlo.slice_axis(each, axis, 0, k) for each in sort(x, axis, largest)]


def _picked(ordered: list[Value], axis: int, position: Operand, keepdim: bool) -> list[Value]:
    """The values and indices at one position of each sorted row."""
    if isinstance(position, Value):
        picked = [hlo.take_along(each, position, axis) for each in ordered]
    else:
        picked = [hlo.slice_axis(each, axis, position, 1) for each in ordered]
    return picked if keepdim else [hlo.squeeze(each, [axis]) for each in picked]


@rule(aten.kthvalue)
def kthvalue(x: Value, k: Size, axis: Axis, keepdim: bool) -> list[Value]:
    for holds in (k >= 1, k <= x.shape[axis]):
        hlo.require(holds, "kthvalue needs k to lie between 1 and the size of the axis")
    return _picked(sort(x, axis), axis, k - 1, keepdim)


def _count_numbers(x: Value, axis: int) -> Value:
    return hlo.reduce_sum((~hlo.is_nan(x)).to(hlo.INDEX), [axis], keepdim=True)


def _require_elements(x: Value, axis: int) -> Size:
    hlo.require_at_least(x.shape[axis], 1, "the axis must not be empty")
    return x.shape[axis]


def _median(x: Value, axis: int, keepdim: bool, skip_nan: bool) -> list[Value]:
    """The lower of the two middle elements. If NaN counts, the first one is the median."""
    numbers, size = _count_numbers(x, axis), x.shape[axis]
    middle = (numbers - 1) / 2
    return _picked(sort(x, axis), axis, middle if skip_nan else hlo.select(numbers < size, numbers, middle), keepdim)


@rule(aten.median.dim)
def median(x: Value, axis: Axis, keepdim: bool) -> list[Value]:
    _require_elements(x, axis)
    return _median(x, axis, keepdim, skip_nan=False)


@rule(aten.nanmedian.dim)
def nanmedian(x: Value, axis: Axis, keepdim: bool) -> list[Value]:
    _require_elements(x, axis)
    return _median(x, axis, keepdim, skip_nan=True)


def _median_of_all(x: Value, skip_nan: bool) -> Value:
    # For no elements eager gives NaN, cast to the dtype.
    nothing = math.nan if x.dtype.is_floating_point else hlo.lowest(x.dtype) * (x.dtype.itemsize >= 4)
    flat = hlo.flatten(x)
    return _median(hlo.pad_axis(flat, nothing, 0, 0, 1 - sizes.minimum(x.numel, 1)), 0, False, skip_nan)[0]


@rule(aten.median.default)
def median_of_all(x: Value) -> Value:
    return _median_of_all(x, skip_nan=False)


@rule(aten.nanmedian.default)
def nanmedian_of_all(x: Value) -> Value:
    return _median_of_all(x, skip_nan=True)


@rule(aten.mode)
def mode(x: Value, axis: Axis, keepdim: bool) -> list[Value]:
    """The smallest of the commonest values, and its last position."""
    size = _require_elements(x, axis)
    values, indices = sort(x, axis)
    positions = hlo.iota(x.shape, axis)
    previous = hlo.take(values, hlo.maximum(hlo.arange(size) - 1, 0), axis)
    (run_start,) = hlo.cumulative(
        [hlo.select(values != previous, positions, 0)], axis, lambda a, b: [hlo.maximum(*a, *b)]
    )
    run = positions - run_start
    longest = run == hlo.reduce_max(run, [axis], keepdim=True)
    end = hlo.reduce_min(hlo.select(longest, positions, size), [axis], keepdim=True)
    return _picked([values, indices], axis, end, keepdim)


def _quantile(x: Value, q: Operand, axis: int | None, interpolation: str, skip_nan: bool, out: TensorType) -> Value:
    rows = hlo.flatten(x) if axis is None else hlo.move_axis(x, axis, -1)
    last = rows.rank - 1
    size = _require_elements(rows, last)
    shares = hlo.flatten(hlo.as_value(q, x.dtype))
    hlo.check(lambda: (shares >= 0) & (shares <= 1), "quantiles must lie between 0 and 1")
    numbers = _count_numbers(rows, last)
    ranks = shares * hlo.maximum(numbers - 1, 0).to(x.dtype)
    if not skip_nan:
        ranks = hlo.select(numbers < size, hlo.as_value(size - 1, x.dtype), ranks)  # where the NaN is
    ordered, _ = sort(rows, last)

    def at(rounded: Value) -> Value:
        return hlo.take_along(ordered, rounded.to(hlo.INDEX), last)

    roundings = {"lower": hlo.floor, "higher": hlo.ceil, "nearest": hlo.round_half_even}
    if interpolation in roundings:
        result = at(roundings[interpolation](ranks))
    else:
        below, above = at(hlo.floor(ranks)), at(hlo.ceil(ranks))
        weight = hlo.full_like(ranks, 0.5) if interpolation == "midpoint" else ranks - hlo.floor(ranks)
        result = hlo.select(weight < 0.5, below + weight * (above - below), above - (above - below) * (1 - weight))
    return hlo.reshape(hlo.move_axis(result, -1, 0), out.shape)


@rule(aten.quantile)
def quantile(x: Value, q: Operand, axis: Axis | None, keepdim: bool, *, interpolation: str, out: TensorType) -> Value:
    return _quantile(x, q, axis, interpolation, False, out)


@rule(aten.nanquantile)
def nanquantile(
    x: Value, q: Operand, axis: Axis | None, keepdim: bool, *, interpolation: str, out: TensorType
) -> Value:
    return _quantile(x, q, axis, interpolation, True, out)
