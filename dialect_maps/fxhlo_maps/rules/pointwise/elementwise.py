"""Sums, products and elementary functions."""

import math
from collections.abc import Callable

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Scalar, Value
from fxhlo_maps.registry import elementwise

aten, prims = torch.ops.aten, torch.ops.prims

_LARGE = 20  # from here on exp(-x) is lost beside exp(x), even in float64

# Ops of one operand that the builder has as they are, by their name in both aten and prims.
_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    name: getattr(hlo, name)
    for name in "exp expm1 log log1p sin cos tan tanh asin acos atan asinh acosh atanh erf erfc".split()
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


@elementwise(aten.sinh, prims.sinh)
def sinh(x: Value) -> Value:
    if x.dtype.is_complex:
        a, b = hlo.real(x), hlo.imag(x)
        return hlo.complex(sinh(a) * hlo.cos(b), cosh(a) * hlo.sin(b))
    grown = hlo.expm1(abs(x))
    size = hlo.select(abs(x) < _LARGE, 0.5 * (grown + grown / (grown + 1)), _half_exp(abs(x)))
    return hlo.select(x > 0, size, hlo.select(x < 0, -size, x))


@elementwise(aten.cosh, prims.cosh)
def cosh(x: Value) -> Value:
    if x.dtype.is_complex:
        a, b = hlo.real(x), hlo.imag(x)
        return hlo.complex(cosh(a) * hlo.cos(b), sinh(a) * hlo.sin(b))
    return hlo.select(abs(x) < _LARGE, 0.5 * (hlo.exp(x) + hlo.exp(-x)), _half_exp(abs(x)))


def _half_exp(x: Value) -> Value:
    """Finite where `exp(x)` is just too large. Taking 1 from a large number is exact, and taking log(2) is not."""
    return hlo.exp(x - 1) * (math.e / 2)


# In a sum, unlike a product, eager on the CPU rounds a number to the tensor's own dtype.
@elementwise(aten.add, prims.add, widen=False)
def add(x: Value, y: Value, alpha: Scalar = 1) -> Value:
    return x + y if hlo.is_number(alpha, 1) else (hlo.widen(x) + _scaled(y, alpha)).to(x.dtype)


@elementwise(aten.sub, prims.sub, widen=False)
def subtract(x: Value, y: Value, alpha: Scalar = 1) -> Value:
    return x - y if hlo.is_number(alpha, 1) else (hlo.widen(x) - _scaled(y, alpha)).to(x.dtype)


@elementwise(aten.rsub, widen=False)
def subtract_from(x: Value, y: Value, alpha: Scalar = 1) -> Value:
    return subtract(y, x, alpha)


def _scaled(x: Value, alpha: Scalar) -> Value:
    return hlo.widen(x) * hlo.widen(hlo.as_value(alpha, x.dtype))


@elementwise(aten.mul, prims.mul, widen="for_scalars")
def multiply(x: Value, y: Value) -> Value:
    return x * y


@elementwise(aten.atan2, prims.atan2)
def atan2(y: Value, x: Value) -> Value:
    return hlo.atan2(y, x)


@elementwise(aten.addcmul)
def add_product(x: Value, a: Value, b: Value, *, value: Scalar) -> Value:
    a = a if hlo.is_number(value, 1) else a * hlo.as_value(value, a.dtype)
    if not x.dtype.is_floating_point:
        return x + a * b
    # Eager fuses the two steps, so a product that overflows does not cancel an infinity.
    return hlo.select(~hlo.is_finite(x) & hlo.is_finite(a) & hlo.is_finite(b), x, x + a * b)


# Dynamo writes `addcmul_` and `addcdiv_` with it. It is named by text because it exists only once Dynamo has.
@elementwise("prims.fma.default")
def multiply_add(a: Value, b: Value, c: Value) -> Value:
    return a * b + c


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
