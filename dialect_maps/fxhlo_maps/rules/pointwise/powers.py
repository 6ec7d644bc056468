"""Powers, and the logarithms and norms that need care to be exact or to stay finite."""

import math
from collections.abc import Callable

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Scalar, TensorType, Value, sizes
from fxhlo_maps.registry import elementwise

aten, prims = torch.ops.aten, torch.ops.prims


@elementwise(aten.pow.Tensor_Tensor, prims.pow)
def power(x: Value, y: Value) -> Value:
    if x.dtype == torch.bool:
        return x | ~y
    if x.dtype.is_complex:
        return hlo.select((x == 0) & (hlo.real(y) > 0), 0, hlo.power(x, y))
    return _integer_power(x, y) if hlo.is_integer(x.dtype) else hlo.power(x, y)


@elementwise(aten.pow.Scalar)
def power_of_number(base: Scalar, y: Value, *, out: TensorType) -> Value:
    if hlo.is_number(base, 1):
        return hlo.full_like(y, 1)
    return power(hlo.widen(hlo.as_value(base, out.dtype)), y)


@elementwise(aten.pow.Tensor_Scalar)
def power_to_number(x: Value, exponent: Scalar, *, out: TensorType) -> Value:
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
    if out.dtype == torch.float16:
        del shortcuts[0.5], shortcuts[-0.5]
    if hlo.is_integer(x.dtype) and not isinstance(exponent, complex):
        hlo.require(exponent >= 0, "an integer cannot be raised to a negative number")
    if not sizes.is_symbolic(exponent) and exponent in shortcuts:
        return shortcuts[exponent]()
    return power(x, hlo.widen(hlo.as_value(exponent, out.dtype)))


def _integer_power(x: Value, y: Value) -> Value:
    """By squaring. XLA's own reads only the lowest six bits of the exponent."""

    def step(result: Value, square: Value, rest: Value) -> list[Value]:
        return [hlo.select(rest & 1 == 1, result * square, result), square * square, rest >> 1]

    x, y = hlo.broadcast_together(x, y)
    start = [hlo.full_like(x, 1), x, hlo.select(y < 0, y & 1, y)]
    result = hlo.while_loop(lambda _, __, rest: hlo.reduce_any(rest != 0, range(rest.rank)), step, start)[0]
    return hlo.select((y < 0) & (abs(x) != 1), 0, result)


@elementwise(aten.exp2, prims.exp2)
def exp2(x: Value) -> Value:
    return hlo.exp(_scaled(x, math.log(2))) if x.dtype.is_complex else hlo.power(2, x)


@elementwise(aten.log2, prims.log2)
def log2(x: Value) -> Value:
    return _scaled(hlo.log(x), 1 / math.log(2)) if x.dtype.is_complex else hlo.log2(x)


@elementwise(aten.log10, prims.log10)
def log10(x: Value) -> Value:
    """Exact at powers of ten, where a quotient of logarithms can fall just short."""
    quotient = _scaled(hlo.log(x), 1 / math.log(10))
    if x.dtype.is_complex:
        return quotient
    whole = hlo.round_half_even(quotient)
    return hlo.select(hlo.power(10, whole) == x, whole, quotient)


def _scaled(x: Value, factor: float) -> Value:
    """Part by part, as a complex product would spread an infinity to the other part."""
    return hlo.complex(hlo.real(x) * factor, hlo.imag(x) * factor) if x.dtype.is_complex else x * factor


@elementwise(aten.logaddexp)
def log_add_exp(x: Value, y: Value) -> Value:
    if x.dtype.is_complex:
        return NotImplemented
    return hlo.maximum(x, y) + hlo.log1p(hlo.exp(-_distance(x, y)))


@elementwise(aten.logaddexp2)
def log_add_exp2(x: Value, y: Value) -> Value:
    return hlo.maximum(x, y) + hlo.log1p(exp2(-_distance(x, y))) * (1 / math.log(2))


def _distance(x: Value, y: Value) -> Value:
    """0 between equal infinities too."""
    return hlo.select(x == y, 0, abs(x - y))


@elementwise(aten.hypot, prims.hypot)
def hypot(x: Value, y: Value) -> Value:
    """Scaled by a power of two, which is exact, wherever the squares would overflow or vanish."""
    large, limit = hlo.maximum(abs(x), abs(y)), 2.0 ** (50 if x.dtype == torch.float32 else 500)
    step = 2.0 ** (80 if x.dtype == torch.float32 else 600)
    scale = hlo.select(large > limit, 1 / step, hlo.select(large < 1 / limit, step, hlo.full_like(large, 1)))
    a, b = x * scale, y * scale
    return hlo.select((abs(x) == math.inf) | (abs(y) == math.inf), math.inf, hlo.sqrt(a * a + b * b) / scale)
