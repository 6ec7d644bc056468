"""Orthogonal polynomials, whose degree is an operand like any other."""

import functools
import math
from collections.abc import Callable

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.numerics.matrices import anywhere
from fxhlo_maps.registry import elementwise

aten = torch.ops.aten

# Gives the polynomial of degree k + 1 from k and those of degrees k - 1 and k.
Recurrence = Callable[[Value, Value, Value], Value]

# Above these degrees, eager gives NaN for Hermite's.
_HERMITE_LIMITS = {torch.float32: 128, torch.float64: 512}


def _degree(n: Value) -> Value:
    """Eager drops the fraction, and takes what no integer holds for a negative degree."""
    return hlo.select(abs(n) < 2.0**63, n, -1).to(torch.int64)


def _climb(first: Value, degree: Value, following: Recurrence, dtype: torch.dtype, divides: bool = False) -> Value:
    """From 1 and `first`, the polynomials of degrees 0 and 1. It works in float64, and overflows where `dtype` does.

    With `divides`, the recurrence gives each polynomial times its degree.
    """
    first, degree = hlo.broadcast_together(first, degree)

    def unfinished(step: Value, current: Value) -> Value:
        return (step + 1 < degree) & ~hlo.is_nan(current)

    def advance(step: Value, previous: Value, current: Value) -> list[Value]:
        new = following((step + 1).to(first.dtype), previous, current)
        new = hlo.select(abs(new) > torch.finfo(dtype).max, new * math.inf, new)
        new = new / (step + 2).to(new.dtype) if divides else new
        return [current, hlo.select(unfinished(step, current), new, current)]

    def more(step: Value, previous: Value, current: Value) -> Value:
        return anywhere(unfinished(step, current))

    last = hlo.counted_loop(more, advance, [hlo.full_like(first, 1), first])[1]
    return hlo.select(degree < 0, 0, hlo.select(degree == 0, 1, last))


def _chebyshev(x: Value, n: Value, slope: int, offset: int, shifted: bool) -> Value:
    """The four kinds share a recurrence, and differ in their polynomial of degree 1. From -1 to 1 it has a solution."""
    t, degree = x.to(torch.float64), _degree(n)
    t = 2 * t - 1 if shifted else t
    first, count, angle = slope * t + offset, degree.to(t.dtype), hlo.acos(t)
    inside = hlo.cos(count * angle) + (first - t) * hlo.sin(count * angle) / hlo.sin(angle)
    at_end = hlo.select(degree & 1 == 1, t, 1) * (1 + count * (first * t - 1))
    solved = (abs(t) <= 1) & (degree > 8)
    climbed = _climb(first, hlo.select(solved, 0, degree), lambda k, p, q: 2 * t * q - p, x.dtype)
    return hlo.select(solved, hlo.select(abs(t) == 1, at_end, inside), climbed).to(x.dtype)


def _binary(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def apply(x: Value, n: Value) -> Value:
        return function(x, n)

    return apply


for _kind, (_slope, _offset) in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    for _prefix in ("", "shifted_"):
        _function = functools.partial(_chebyshev, slope=_slope, offset=_offset, shifted=bool(_prefix))
        elementwise(getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}"))(_binary(_function))


def _hermite(x: Value, n: Value, scale: int) -> Value:
    t, degree = x.to(torch.float64), _degree(n)
    too_high = degree > _HERMITE_LIMITS[x.dtype]
    climbed = _climb(scale * t, hlo.select(too_high, 0, degree), lambda k, p, q: scale * (t * q - k * p), x.dtype)
    return hlo.select(too_high, math.nan, climbed).to(x.dtype)


elementwise(aten.special_hermite_polynomial_h)(_binary(functools.partial(_hermite, scale=2)))
elementwise(aten.special_hermite_polynomial_he)(_binary(functools.partial(_hermite, scale=1)))


@elementwise(aten.special_laguerre_polynomial_l)
def laguerre(x: Value, n: Value) -> Value:
    t = x.to(torch.float64)
    degree = hlo.select(x == 0, hlo.minimum(_degree(n), 0), _degree(n))  # 1 for every degree
    return _climb(1 - t, degree, lambda k, p, q: (2 * k + 1 - t) * q - k * p, x.dtype, divides=True).to(x.dtype)


@elementwise(aten.special_legendre_polynomial_p)
def legendre(x: Value, n: Value) -> Value:
    t, degree = x.to(torch.float64), _degree(n)
    degree = hlo.select((abs(x) == 1) & (degree > 0), degree & 1, degree)  # the ends only alternate
    return _climb(t, degree, lambda k, p, q: (2 * k + 1) * t * q - k * p, x.dtype, divides=True).to(x.dtype)
