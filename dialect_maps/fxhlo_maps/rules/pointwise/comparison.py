"""Comparing, and choosing by comparison."""

import math
from collections.abc import Callable

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Operand, Value
from fxhlo_maps.registry import elementwise, rule
from fxhlo_maps.rules.control.domains import checked_scalar

aten, prims = torch.ops.aten, torch.ops.prims


def _comparison(direction: str) -> Callable[[Value, Value], Value]:
    def compare(x: Value, y: Value) -> Value:
        return hlo.compare(x, y, direction)

    return compare


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    elementwise(getattr(aten, _name), getattr(prims, _name), widen=False, dtype="common")(_comparison(_name.upper()))


@elementwise(aten.maximum, prims.maximum, widen=False)
def maximum(x: Value, y: Value) -> Value:
    return hlo.maximum(x, y)


@elementwise(aten.minimum, prims.minimum, widen=False)
def minimum(x: Value, y: Value) -> Value:
    return hlo.minimum(x, y)


@elementwise(aten.fmax, prims.fmax, widen=False)
def maximum_of_numbers(x: Value, y: Value) -> Value:
    return hlo.select((x >= y) | hlo.is_nan(y), x, y)


@elementwise(aten.fmin, prims.fmin, widen=False)
def minimum_of_numbers(x: Value, y: Value) -> Value:
    return hlo.select((x <= y) | hlo.is_nan(y), x, y)


@elementwise(aten.heaviside, widen=False)
def step(x: Value, at_zero: Value) -> Value:
    return hlo.select(x == 0, at_zero, (x > 0).to(x.dtype))


@elementwise(aten.clamp, aten.clamp_min, widen=False)
def clamp(x: Value, low: Value | None, high: Value | None = None) -> Value:
    x = x if low is None else hlo.maximum(x, low)
    return x if high is None else hlo.minimum(x, high)


@elementwise(aten.clamp_max, widen=False)
def clamp_max(x: Value, high: Value) -> Value:
    return hlo.minimum(x, high)


@rule(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar, prims.where, promote="x y")
def where(condition: Value, x: Value, y: Value) -> Value:
    return hlo.select(condition.to(torch.bool), x, y)


@rule(aten.masked_fill)
def masked_fill(x: Value, mask: Value, fill: Operand) -> Value:
    return hlo.select(mask, checked_scalar(fill, x.dtype), x)


@rule(aten.isnan)
def is_nan(x: Value) -> Value:
    return hlo.is_nan(x)


@rule(aten.isfinite, prims.isfinite)
def is_finite(x: Value) -> Value:
    return hlo.is_finite(x)


@rule(aten.isinf, widen="x")
def is_infinite(x: Value) -> Value:
    if x.dtype.is_complex:
        return is_infinite(hlo.real(x)) | is_infinite(hlo.imag(x))
    return abs(x) == math.inf if x.dtype.is_floating_point else hlo.full(x.shape, False, torch.bool)
