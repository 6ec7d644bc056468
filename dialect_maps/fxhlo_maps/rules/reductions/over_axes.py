"""Reductions over axes."""

from collections.abc import Callable, Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axes, Axis, ReducedAxes
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.hlo.value import Real
from fxhlo_maps.registry import rule

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten.sum, promote="x", widen="x")
def total(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    return hlo.reduce_sum(x, axes, keepdim)


@rule(aten.nansum, widen="x")
def total_without_nan(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    numbers = hlo.select(hlo.is_nan(x), 0, x)
    return hlo.reduce_sum(hlo.widen(numbers.to(out.dtype)), axes, keepdim)


@rule(aten.prod, promote="x", widen="x")
def product(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    return hlo.reduce_product(x, axes, keepdim)


@rule(aten.count_nonzero)
def count_nonzero(x: Value, axes: ReducedAxes) -> Value:
    return hlo.reduce_sum(x.to(torch.bool).to(torch.int64), axes)


@rule(aten.logsumexp, promote="x", widen="x")
def log_sum_exp(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    peak = hlo.reduce_max(hlo.real(x), axes, keepdim=True)
    shift = hlo.select(hlo.is_finite(peak), peak, 0).to(x.dtype)
    return hlo.log(hlo.reduce_sum(hlo.exp(x - shift), axes, keepdim)) + hlo.reshape(shift, out.shape)


@rule(aten.mean, widen="x")
def mean(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    """Unlike a sum, it does not round its terms to a half-precision `dtype` first."""
    return hlo.reduce_sum(x.to(hlo.widened(out.dtype)), axes, keepdim) / sizes.product(x.shape[axis] for axis in axes)


def _require_elements(x: Value, axes: Sequence[int]) -> None:
    for axis in axes:
        hlo.require_at_least(x.shape[axis], 1, "an empty axis has no greatest or least element")


@rule(aten.amax, aten.max.default)
def largest(x: Value, axes: ReducedAxes, keepdim: bool = False) -> Value:
    _require_elements(x, axes)
    return hlo.reduce_max(x, axes, keepdim)


@rule(aten.amin, aten.min.default)
def smallest(x: Value, axes: ReducedAxes, keepdim: bool = False) -> Value:
    _require_elements(x, axes)
    return hlo.reduce_min(x, axes, keepdim)


@rule(aten.aminmax)
def smallest_and_largest(x: Value, *, dim: ReducedAxes, keepdim: bool) -> list[Value]:
    return [smallest(x, dim, keepdim), largest(x, dim, keepdim)]


def _extreme(x: Value, axis: int, keepdim: bool, direction: str) -> list[Value]:
    """The greatest ("GT") or least ("LT") value and its index. NaN beats any number, and the first of equals wins."""

    def better(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        wins, ties = hlo.compare(a[0], b[0], direction), a[0] == b[0]
        if x.dtype.is_floating_point:
            wins |= hlo.is_nan(a[0]) & ~hlo.is_nan(b[0])
            ties |= hlo.is_nan(a[0]) & hlo.is_nan(b[0])
        wins |= ties & (a[1] < b[1])
        return [hlo.select(wins, first, second) for first, second in zip(a, b)]

    _require_elements(x, [axis])
    worst = hlo.lowest(x.dtype) if direction == "GT" else hlo.highest(x.dtype)
    return hlo.reduce([x, hlo.iota(x.shape, axis)], [worst, hlo.highest(torch.int64)], [axis], better, keepdim)


@rule(aten.max.dim)
def largest_with_index(x: Value, axis: Axis, keepdim: bool) -> list[Value]:
    return _extreme(x, axis, keepdim, "GT")


@rule(aten.min.dim)
def smallest_with_index(x: Value, axis: Axis, keepdim: bool) -> list[Value]:
    return _extreme(x, axis, keepdim, "LT")


@rule(aten.argmax)
def index_of_largest(x: Value, axis: Axis | None, keepdim: bool, *, out: TensorType) -> Value:
    return hlo.reshape(_extreme(hlo.flatten(x) if axis is None else x, axis or 0, False, "GT")[1], out.shape)


@rule(aten.argmin)
def index_of_smallest(x: Value, axis: Axis | None, keepdim: bool, *, out: TensorType) -> Value:
    return hlo.reshape(_extreme(hlo.flatten(x) if axis is None else x, axis or 0, False, "LT")[1], out.shape)


@rule(aten.var_mean.correction, widen="x")
def variance_and_mean(x: Value, dim: ReducedAxes, *, correction: Real | None, keepdim: bool) -> list[Value]:
    count = sizes.product(x.shape[axis] for axis in dim)
    centre = hlo.reduce_sum(x, dim, keepdim=True) / count
    deviation = x - centre
    squares = hlo.reduce_sum(hlo.real(deviation * hlo.conj(deviation)), dim, keepdim)
    freedom = count - (1 if correction is None else correction)
    divisor = hlo.maximum(hlo.as_value(freedom, squares.dtype), 0) if sizes.is_symbolic(freedom) else max(freedom, 0)
    return [squares / divisor, hlo.reshape(centre, squares.shape)]


@rule(aten.var.correction, widen="x")
def variance(x: Value, dim: ReducedAxes, *, correction: Real | None, keepdim: bool) -> Value:
    return variance_and_mean(x, dim, correction=correction, keepdim=keepdim)[0]


@rule(aten.std_mean.correction, widen="x")
def deviation_and_mean(x: Value, dim: ReducedAxes, *, correction: Real | None, keepdim: bool) -> list[Value]:
    squared, centre = variance_and_mean(x, dim, correction=correction, keepdim=keepdim)
    return [hlo.sqrt(squared), centre]


@rule(aten.std.correction, widen="x")
def deviation(x: Value, dim: ReducedAxes, *, correction: Real | None, keepdim: bool) -> Value:
    return hlo.sqrt(variance(x, dim, correction=correction, keepdim=keepdim))


@rule(aten.any.default, aten.any.dim)
def any_true(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    return hlo.reduce_any(x.to(torch.bool), axes, keepdim).to(out.dtype)


@rule(aten.all.default, aten.all.dim)
def all_true(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    return hlo.reduce_all(x.to(torch.bool), axes, keepdim).to(out.dtype)


@rule(aten.any.dims)
def any_true_over(x: Value, axes: Sequence[int] | None, keepdim: bool, *, out: TensorType) -> Value:
    return any_true(x, _listed_axes(x, axes), keepdim, out=out)


@rule(aten.all.dims)
def all_true_over(x: Value, axes: Sequence[int] | None, keepdim: bool, *, out: TensorType) -> Value:
    return all_true(x, _listed_axes(x, axes), keepdim, out=out)


def _listed_axes(x: Value, axes: Sequence[int] | None) -> list[int]:
    """Here None means every axis, but an empty list means none."""
    return list(range(x.rank)) if axes is None or x.rank == 0 else [axis % x.rank for axis in axes]


def _reduce_xor(x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
    return hlo.reduce([x], [0], axes, lambda a, b: [a[0] ^ b[0]], keepdim)[0]


@rule(aten.hash_tensor)
def hash_tensor(x: Value, axes: ReducedAxes, *, keepdim: bool) -> Value:
    wide = x.to(torch.float64 if x.dtype.is_floating_point else torch.int64)
    return _reduce_xor(hlo.bitcast(wide, torch.uint64), axes, keepdim)


@rule(prims.var, widen="x")
def prims_variance(x: Value, axes: Axes, correction: Real | None) -> Value:
    return variance(x, axes, correction=correction, keepdim=False)


def _prims_reduction(reduce: Callable[[Value, Sequence[int]], Value]) -> Callable[..., Value]:
    def apply(x: Value, axes: Axes) -> Value:
        return reduce(x, axes)

    return apply


rule(prims.sum, widen="x")(_prims_reduction(hlo.reduce_sum))
rule(prims.prod, widen="x")(_prims_reduction(hlo.reduce_product))
rule(prims.amax)(_prims_reduction(hlo.reduce_max))
rule(prims.amin)(_prims_reduction(hlo.reduce_min))
rule(prims.xor_sum)(_prims_reduction(_reduce_xor))
