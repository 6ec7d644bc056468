"""Bessel functions of order 0 and 1, and Airy's Ai.

What is singular or grows is taken out in closed form, and the smooth rest is fitted. Far from 0, the functions that
oscillate follow Hankel's asymptotic series.
"""

import math
from collections.abc import Callable

from torch import Tensor, special

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.numerics.approximation import Piecewise, horner, on_half_line

# From here on, 16 terms of Hankel's series reach float64's precision.
_FAR = 25


def _hankel_coefficients(order: float) -> list[float]:
    """Of the powers of 1/x."""
    return [math.prod((4 * order**2 - (2 * j - 1) ** 2) / (8 * j) for j in range(1, k + 1)) for k in range(16)]


def _wave(x: Value, order: float, lag: float, second_kind: bool = False) -> Value:
    """J or Y times sqrt(πx/2), far from 0."""
    coefficients = _hankel_coefficients(order)
    p, q = horner(-1 / (x * x), coefficients[0::2]), horner(-1 / (x * x), coefficients[1::2]) / x
    cosine, sine = hlo.cos(x - lag), hlo.sin(x - lag)
    return p * sine + q * cosine if second_kind else p * cosine - q * sine


def _near_or_far(x: Value, near: Value, order: int, second_kind: bool = False) -> Value:
    far = _wave(x, order, (2 * order + 1) * math.pi / 4, second_kind) * math.sqrt(2 / math.pi) / hlo.sqrt(x)
    return hlo.select(x <= _FAR, near, far)


def _near(reference: Callable[[Tensor], Tensor]) -> Piecewise:
    return Piecewise(reference, 0, _FAR, _FAR)


_J0 = _near(special.bessel_j0)
_J1 = _near(lambda x: special.bessel_j1(x) / x)
_Y0 = _near(lambda x: special.bessel_y0(x) - 2 / math.pi * x.log() * special.bessel_j0(x))
_Y1 = _near(lambda x: x * (special.bessel_y1(x) - 2 / math.pi * x.log() * special.bessel_j1(x)))


def j0(x: Value) -> Value:
    return _near_or_far(abs(x), _J0(abs(x)), 0)


def j1(x: Value) -> Value:
    return hlo.sign(x) * _near_or_far(abs(x), abs(x) * _J1(abs(x)), 1)


def y0(x: Value) -> Value:
    return _near_or_far(x, _Y0(x) + 2 / math.pi * hlo.log(x) * _J0(x), 0, second_kind=True)


def y1(x: Value) -> Value:
    near = _Y1(x) / x + 2 / math.pi * hlo.log(x) * x * _J1(x)
    return hlo.select(x == 0, -math.inf, _near_or_far(x, near, 1, second_kind=True))


def spherical_j0(x: Value) -> Value:
    return hlo.select(x == 0, 1, hlo.select(abs(x) == math.inf, 0, hlo.sin(x) / x))


_I0 = on_half_line(lambda x: special.i0e(x) * (1 + x).sqrt())
_I1 = on_half_line(lambda x: special.i1e(x) * (1 + x) ** 1.5 / x)


def scaled_i0(x: Value) -> Value:
    return _I0(abs(x)) / hlo.sqrt(1 + abs(x))


def scaled_i1(x: Value) -> Value:
    ramp = hlo.select(abs(x) > 1, 1 / (1 / x + hlo.sign(x)), x / (1 + abs(x)))
    return _I1(abs(x)) * ramp / hlo.sqrt(1 + abs(x))


def i0(x: Value) -> Value:
    return hlo.exp(abs(x)) * scaled_i0(x)


def i1(x: Value) -> Value:
    return hlo.exp(abs(x)) * scaled_i1(x)


_K0_NEAR = Piecewise(lambda x: special.modified_bessel_k0(x) + (x / 2).log() * special.i0(x), 0, 2, 4)
_K1_NEAR = Piecewise(lambda x: x * (special.modified_bessel_k1(x) - (x / 2).log() * special.i1(x)), 0, 2, 4)
_K0_FAR = Piecewise(lambda t: special.scaled_modified_bessel_k0(2 / t) * (2 / t).sqrt(), pieces=8)
_K1_FAR = Piecewise(lambda t: special.scaled_modified_bessel_k1(2 / t) * (2 / t).sqrt(), pieces=8)


def k(x: Value, order: int, scaled: bool) -> Value:
    """With `scaled`, times exp(x)."""
    near = _K1_NEAR(x) / x + hlo.log(x / 2) * i1(x) if order else _K0_NEAR(x) - hlo.log(x / 2) * i0(x)
    far = (_K1_FAR if order else _K0_FAR)(2 / x) / hlo.sqrt(x)
    near, far = (near * hlo.exp(x), far) if scaled else (near, far * hlo.exp(-x))
    return hlo.select(x == 0, math.inf, hlo.select(x <= 2, near, far))


# Eager changes method at -2.09, so a piece ends there.
_AI_MIRRORED = Piecewise(lambda x: special.airy_ai(-x), -11.91, 12.09, 96)


def airy_ai(x: Value) -> Value:
    """Far from 0 it is a Bessel function of order 1/3."""
    root = hlo.sqrt(abs(x))
    argument = 2 * abs(x) * root / 3
    decay = hlo.exp(-argument) / 2 * horner(1 / argument, _hankel_coefficients(1 / 3))
    far = hlo.select(x > 0, decay, _wave(argument, 1 / 3, math.pi / 4)) / hlo.sqrt(math.pi * root)
    return hlo.select(x == math.inf, math.nan, hlo.select(abs(x) < 11.9, _AI_MIRRORED(-x), far))
