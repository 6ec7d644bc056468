"""Sums, products and elementary functions."""

from collections.abc import Callable

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Scalar, Value
from fxhlo_maps.registry import elementwise

aten, prims = torch.ops.aten, torch.ops.prims

# Ops of one operand that the builder has as they are, by their name in both aten and prims.
_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    name: getattr(hlo, name)
    for name in "exp expm1 log log1p log2 sin cos tan tanh asin acos atan sinh cosh asinh acosh atanh erf erfc".split()
}


def _unary(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def apply(x: Value) -> Value:
        return function(x)

    return apply


for _name, _function in _FUNCTIONS.items():
    elementwise(getattr(aten, _name), getattr(prims, _name))(_unary(_function))
elementwise(aten.sigmoid)(_unary(hlo.logistic))
elementwise(aten.sqrt, prims.sqrt, widen=False)(_unary(hlo.sqrt))
elementwise(aten.rsqrt, prims.rsqrt)(_unary(hlo.rsqrt))
elementwise(prims.cbrt)(_unary(hlo.cbrt))
elementwise(aten.neg, aten._neg_view, aten._neg_view_copy, prims.neg, widen=False)(_unary(hlo.negate))
elementwise(aten.abs, prims.abs, widen=False, dtype="common")(_unary(hlo.abs))


@elementwise(aten.add, prims.add, widen="for_scalars")
def add(x: Value, y: Value, alpha: Scalar = 1) -> Value:
    return x + y if hlo.is_number(alpha, 1) else hlo.widen(x) + hlo.widen(y) * alpha


@elementwise(aten.sub, prims.sub, widen="for_scalars")
def subtract(x: Value, y: Value, alpha: Scalar = 1) -> Value:
    return x - y if hlo.is_number(alpha, 1) else hlo.widen(x) - hlo.widen(y) * alpha


@elementwise(aten.rsub, widen="for_scalars")
def subtract_from(x: Value, y: Value, alpha: Scalar = 1) -> Value:
    return subtract(y, x, alpha)


@elementwise(aten.mul, prims.mul, widen="for_scalars")
def multiply(x: Value, y: Value) -> Value:
    return x * y


@elementwise(aten.atan2, prims.atan2)
def atan2(y: Value, x: Value) -> Value:
    return hlo.atan2(y, x)


@elementwise(aten.addcmul)
def add_product(x: Value, a: Value, b: Value, *, value: Scalar) -> Value:
    return x + (a if hlo.is_number(value, 1) else a * hlo.as_value(value, a.dtype)) * b


@elementwise(aten.addcdiv)
def add_quotient(x: Value, a: Value, b: Value, *, value: Scalar) -> Value:
    return x + (a if hlo.is_number(value, 1) else a * value) / b


@elementwise(aten.lerp)
def interpolate(start: Value, end: Value, weight: Value) -> Value:
    """From the nearer end, so that both ends are exact."""
    return hlo.select(abs(weight) < 0.5, start + weight * (end - start), end + (weight - 1) * (end - start))


@elementwise(aten.xlogy)
def x_log_y(x: Value, y: Value) -> Value:
    return hlo.select((x == 0) & ~hlo.is_nan(y), 0, x * hlo.log(y))


@elementwise(aten.special_xlog1py)
def x_log1p_y(x: Value, y: Value) -> Value:
    return hlo.select((x == 0) & ~hlo.is_nan(y), 0, x * hlo.log1p(y))
