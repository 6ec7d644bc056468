"""Running results along an axis."""

import math
from collections.abc import Callable, Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.hlo import Scalar, TensorType, Value
from fxhlo_maps.registry import rule

aten = torch.ops.aten


def _in_turn(x: Value, axis: int, identity: Scalar, combine: Callable[[Value, Value], Value]) -> Value:
    """Running results of a `combine` that is not associative, one element at a time."""
    padded = hlo.pad_axis(x, identity, axis, 0, 1)  # so that the body is well formed for an empty axis too

    def step(index: Value, running: Value, results: Value) -> list[Value]:
        running = combine(running, hlo.slice_axis(padded, axis, index, 1))
        return [running, hlo.update_slice(results, running, axis, index)]

    start = hlo.full(hlo.replaced(x.shape, axis, 1), identity, x.dtype)
    return hlo.slice_axis(hlo.for_loop(x.shape[axis], step, [start, padded])[1], axis, 0, x.shape[axis])


@rule(aten.cumsum, promote="x", widen="x")
def cumsum(x: Value, axis: Axis, *, out: TensorType) -> Value:
    return hlo.cumulative_sum(x, axis)


@rule(aten.cumprod, promote="x", widen="x")
def cumprod(x: Value, axis: Axis, *, out: TensorType) -> Value:
    if x.dtype.is_floating_point or x.dtype.is_complex:
        # A product of later factors alone can overflow where no running product does.
        return _in_turn(x, axis, 1, hlo.multiply)
    return hlo.cumulative([x], axis, lambda a, b: [a[0] * b[0]])[0]


def _running_extreme(x: Value, axis: int, direction: str) -> list[Value]:
    """Of equal elements the later one wins. So does a NaN, until the next NaN."""

    def combine(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        wins = hlo.compare(later[0], earlier[0], direction) | hlo.is_nan(later[0])
        return [hlo.select(wins, new, old) for new, old in zip(later, earlier)]

    return hlo.cumulative([x, hlo.iota(x.shape, axis)], axis, combine)


@rule(aten.cummax)
def cummax(x: Value, axis: Axis) -> list[Value]:
    return _running_extreme(x, axis, "GE")


@rule(aten.cummin)
def cummin(x: Value, axis: Axis) -> list[Value]:
    return _running_extreme(x, axis, "LE")


def _log_add_exp(a: Value, b: Value) -> Value:
    ascending = hlo.real(a) < hlo.real(b)
    low, high = hlo.select(ascending, a, b), hlo.select(ascending, b, a)
    same_infinity = (hlo.real(a) == hlo.real(b)) & ~hlo.is_finite(hlo.real(a))
    return hlo.select(same_infinity, low, high + hlo.log1p(hlo.exp(low - high)))


@rule(aten.logcumsumexp, aten._logcumsumexp, widen="x")
def logcumsumexp(x: Value, axis: Axis) -> Value:
    if x.dtype.is_complex:
        return _in_turn(x, axis, -math.inf, _log_add_exp)  # another order would reach other branches of the logarithm
    return hlo.cumulative([x], axis, lambda a, b: [_log_add_exp(*a, *b)])[0]
