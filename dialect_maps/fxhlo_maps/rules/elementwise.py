"""Arithmetic and elementary functions."""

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
elementwise(aten.neg, prims.neg, widen=False)(_unary(hlo.negate))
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


@elementwise(aten.reciprocal, prims.reciprocal, widen=False)
def reciprocal(x: Value) -> Value:
    return 1 / x


@elementwise(aten.div, prims.div, widen="for_scalars")
def divide(x: Value, y: Value, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(hlo.widen(x), hlo.widen(y))
    return truncate(x / y) if rounding_mode == "trunc" else x / y


@elementwise(aten.floor_divide)
def floor_divide(x: Value, y: Value) -> Value:
    """As in Python, from the remainder: flooring a rounded quotient can be off by one."""
    rest = hlo.remainder(x, y)
    overshoots = ((rest != 0) & ((rest < 0) != (y < 0))).to(x.dtype)
    if not x.dtype.is_floating_point:
        return x / y - overshoots
    quotient = hlo.round_half_even((x - rest) / y - overshoots)
    return hlo.select(y == 0, x / y, hlo.select(quotient == 0, x / y * 0, quotient))


@elementwise(aten.remainder, prims.remainder)
def remainder(x: Value, y: Value) -> Value:
    """torch follows the divisor's sign, StableHLO the dividend's."""
    rest = hlo.remainder(x, y)
    return hlo.select((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@elementwise(aten.fmod, prims.fmod)
def fmod(x: Value, y: Value) -> Value:
    return hlo.remainder(x, y)


@elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, prims.pow)
def power(x: Value, y: Value) -> Value:
    return hlo.power(x, y)


@elementwise(aten.pow.Tensor_Scalar)
def power_of_number(x: Value, exponent: Scalar) -> Value:
    """Eager has these shortcuts too, and they differ from `pow` at -0 and -inf."""
    shortcuts: dict[Scalar, Callable[[], Value]] = {
        0: lambda: hlo.full_like(x, 1),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: hlo.sqrt(x),
        -0.5: lambda: hlo.rsqrt(x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    return shortcuts[exponent]() if exponent in shortcuts else hlo.power(x, exponent)


@elementwise(aten.atan2, prims.atan2)
def atan2(y: Value, x: Value) -> Value:
    return hlo.atan2(y, x)


@elementwise(aten.floor, prims.floor, widen=False)
def floor(x: Value) -> Value:
    return hlo.floor(x) if x.dtype.is_floating_point else x


@elementwise(aten.ceil, prims.ceil, widen=False)
def ceil(x: Value) -> Value:
    return hlo.ceil(x) if x.dtype.is_floating_point else x


@elementwise(aten.trunc, prims.trunc, widen=False)
def truncate(x: Value) -> Value:
    return hlo.select(x < 0, hlo.ceil(x), hlo.floor(x)) if x.dtype.is_floating_point else x


@elementwise(aten.round.default, prims.round, widen=False)
def round_half_even(x: Value) -> Value:
    return hlo.round_half_even(x) if x.dtype.is_floating_point else x


@elementwise(aten.sign, prims.sign, widen=False)
def sign(x: Value) -> Value:
    """0 for NaN, where StableHLO's own gives NaN."""
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
