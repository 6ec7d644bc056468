"""Rounding and the functions of floats, from arithmetic, `exponential`, `log` and `sqrt`.

Each is good to a few units in the last place over its whole range, and gives what C gives for zeros, infinities and
NaN. None reads a float's bits or needs an integer.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
import sympy
import torch

from fxhlo.transforms import expansions
from fxhlo.transforms.folding.evaluation import known_number
from fxhlo.transforms.legalizing.logic import has_minus_sign, whole_power
from fxhlo.transforms.legalizing.table import FLOAT, formula
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

_FEW_FACTORS = 8  # each of which rounds


def _format(x: Value) -> np.finfo:
    return np.finfo(hlo.numpy_dtype(x.dtype))


def _series(x: Value, coefficient: Callable[[int], float], reach: float) -> Value:
    """A power series, with as many terms as show while `x` is within `reach` of 0."""
    count = next(n for n in itertools.count() if abs(coefficient(n)) * reach**n < _format(x).eps / 8)
    total = hlo.as_value(coefficient(count - 1), x.dtype)
    for n in reversed(range(count - 1)):
        total = total * x + coefficient(n)
    return total


def _with_sign_of(x: Value, size: Value) -> Value:
    """For an odd function, given its value at `abs(x)`."""
    return hlo.select(x > 0, size, hlo.select(x < 0, -size, x))


@formula("round_nearest_even", FLOAT)
def round_half_even(x: Value) -> Value:
    """From `limit` on, a float has no fraction. The inner select keeps a compiler from cancelling the sum."""
    size, limit = abs(x), 2.0 ** _format(x).nmant
    return _with_sign_of(x, hlo.select(size < limit, hlo.select(x == x, size + limit, x) - limit, size))


@formula("round_nearest_afz", FLOAT)
def round_half_away(x: Value) -> Value:
    whole = hlo.floor(abs(x))
    return _with_sign_of(x, hlo.select(abs(x) - whole >= 0.5, whole + 1, whole))


@formula("floor", FLOAT)
def floor(x: Value) -> Value:
    nearest = hlo.round_half_even(x)
    return hlo.select(nearest > x, nearest - 1, nearest)


@formula("ceil", FLOAT)
def ceil(x: Value) -> Value:
    return -hlo.floor(-x)


@formula("remainder", FLOAT)
def remainder(x: Value, y: Value) -> Value:
    """Long division, in which every difference is exact."""
    info, divisor = _format(x), known_number(y.handle)
    if divisor and divisor >= 1 and math.frexp(divisor)[0] == 0.5:
        return hlo.select(abs(x) < y, x, _with_sign_of(x, abs(x) - hlo.floor(abs(x) / y) * y))
    least = math.frexp(divisor)[1] if divisor and math.isfinite(divisor) else info.minexp - info.nmant + 1
    rest, stride, size = abs(x), info.maxexp - 1, abs(y)
    for shift in reversed(range(info.maxexp - least + 1)):
        multiple = size
        for part in (*[stride] * (shift // stride), shift % stride):
            multiple *= 2.0**part
        rest = hlo.select(rest >= multiple, rest - multiple, rest)
    return hlo.select(hlo.is_finite(x) & (size > 0), _with_sign_of(x, rest), math.nan)


@formula("rsqrt", FLOAT)
def rsqrt(x: Value) -> Value:
    return 1 / hlo.sqrt(x)


@formula("sqrt", FLOAT)
def sqrt(x: Value) -> Value:
    return hlo.select((x == 0) | (x == math.inf), x, x * hlo.rsqrt(x))


@formula("sqrt", FLOAT)
def sqrt_by_power(x: Value) -> Value:
    return hlo.select(x == 0, x, hlo.select(x < 0, math.nan, hlo.power(x, 0.5)))


@formula("cbrt", FLOAT)
def cbrt(x: Value) -> Value:
    """With one of Newton's steps."""
    size = abs(x)
    root = hlo.exp(hlo.log(size) / 3)
    return hlo.select(hlo.is_finite(x), _with_sign_of(x, root - (root - size / (root * root)) / 3), x)


@formula("logistic", FLOAT)
def logistic(x: Value) -> Value:
    return 1 / (1 + hlo.exp(-x))


@formula("exponential_minus_one", FLOAT)
def expm1(x: Value) -> Value:
    near = x * _series(x, lambda n: 1 / math.factorial(n + 1), 0.5)
    return hlo.select((x > -0.5) & (x < 0.5), near, hlo.exp(x) - 1)


@formula("log_plus_one", FLOAT)
def log1p(x: Value) -> Value | None:
    return expansions.log1p(None, x)


@formula("tanh", FLOAT)
def tanh(x: Value) -> Value:
    fall = hlo.expm1(hlo.select(x < 0, x, -x) * 2)
    return _with_sign_of(x, fall / (-2 - fall))


def _halves(x: Value) -> tuple[Value, Value]:
    """Two numbers of half as many digits, which add up to `x`. The product is exact, so a compiler may fuse it."""
    shifted = x * 2.0 ** ((_format(x).nmant + 2) // 2)
    high = (shifted + x) - shifted
    return high, x - high


@functools.cache
def _turns_per_radian(width: int, count: int) -> list[int]:
    """The digits of 1 / 2π, to the base `2 ** width`."""
    whole = int(sympy.N(2 ** (width * count) / (2 * sympy.pi), width * count // 3 + 10))
    return [whole >> width * place & 2**width - 1 for place in reversed(range(count))]


def _reduced(x: Value) -> tuple[Value, Value]:
    """A whole number of quarter turns, as turns, and the angle that is left.

    Each half of `x` times each digit of 1 / 2π is exact, and so is its fraction. Those are summed in three parts, of
    which the first two do not round either. So a large angle loses nothing.
    """
    info = _format(x)
    width, scale = (info.nmant + 1) // 2, info.maxexp * 5 // 8  # the scale keeps the last digit from vanishing
    count = math.ceil((info.maxexp + 2.5 * (info.nmant + 1)) / width)
    digits = [math.ldexp(digit, scale - width * at) for at, digit in enumerate(_turns_per_radian(width, count), 1)]
    halves = hlo.stack(_halves(hlo.flatten(x) * 2.0**-scale), 1)
    rest = hlo.unsqueeze(halves, 2) * hlo.constant(digits, x.dtype)
    rest, parts, grain = rest - hlo.round_half_even(rest), [], 2.0 ** (info.nmant - count.bit_length())
    for fineness in (grain, grain**2):
        parts.append(hlo.round_half_even(rest * fineness) / fineness)
        rest -= parts[-1]
    coarse, fine, finest = (hlo.reshape(hlo.reduce_sum(part, [1, 2]), x.shape) for part in (*parts, rest))
    quarters, is_small = hlo.round_half_even(coarse * 4) / 4, abs(x) < math.pi / 4
    return hlo.select(is_small, 0, quarters), hlo.select(is_small, x, (coarse - quarters + fine + finest) * math.tau)


def _sine(turns: Value, angle: Value) -> Value:
    square, turns = angle * angle, turns - hlo.floor(turns)
    sine = angle * _series(square, lambda n: (-1) ** n / math.factorial(2 * n + 1), 0.62)
    cosine = _series(square, lambda n: (-1) ** n / math.factorial(2 * n), 0.62)
    size = hlo.select((turns == 0.25) | (turns == 0.75), cosine, sine)
    return hlo.select(turns >= 0.5, -size, size)


@formula("sine", FLOAT)
def sine(x: Value) -> Value:
    return _sine(*_reduced(x))


@formula("cosine", FLOAT)
def cosine(x: Value) -> Value:
    turns, angle = _reduced(x)
    return _sine(turns + 0.25, angle)


@formula("tan", FLOAT)
def tan(x: Value) -> Value:
    return hlo.sin(x) / hlo.cos(x)


@formula("atan2", FLOAT)
def atan2(y: Value, x: Value) -> Value:
    """The angle is mirrored into the first sixteenth of the circle."""
    across, up = abs(x), abs(y)
    slope = hlo.select(up == 0, 0, hlo.select(up == across, 1, hlo.select(up > across, across / up, up / across)))
    is_steep = slope > math.sqrt(2) - 1
    slope = hlo.select(is_steep, (slope - 1) / (slope + 1), slope)
    angle = slope * _series(slope * slope, lambda n: (-1) ** n / (2 * n + 1), 0.172)
    angle = hlo.select(is_steep, angle + math.pi / 4, angle)
    angle = hlo.select(up > across, math.pi / 2 - angle, angle)
    angle = hlo.select(has_minus_sign(x), math.pi - angle, angle)
    return hlo.select(x == x, hlo.select(has_minus_sign(y), -angle, angle), x)


@formula("power", FLOAT)
def known_power(x: Value, y: Value) -> Value | None:
    exponent = known_number(y.handle)
    if exponent in (0.5, -0.5):
        root = hlo.select(x == -math.inf, math.inf, hlo.select(x == 0, 0, hlo.sqrt(x)))
        return root if exponent > 0 else 1 / root
    if exponent not in range(-_FEW_FACTORS, _FEW_FACTORS + 1):
        return None
    return whole_power(x if exponent >= 0 else 1 / x, abs(int(exponent)))


@formula("power", FLOAT)
def power_in_float64(x: Value, y: Value) -> Value | None:
    """The logarithm's rounding, times `y`, then stays out of sight."""
    if x.dtype == torch.float64:
        return None
    return _signed_power(x, y, hlo.exp(y.to(torch.float64) * hlo.log(abs(x).to(torch.float64))).to(x.dtype))


@formula("power", FLOAT)
def power(x: Value, y: Value) -> Value:
    """With the first-order terms of the two roundings in `y * log(x)`. Its error still grows with `abs(y)`."""
    size = abs(x)
    logarithm = hlo.log(size)
    exponent, root = y * logarithm, hlo.exp(logarithm / -2)
    (a, b), (c, d) = _halves(y), _halves(logarithm)
    lost = a * c - exponent + a * d + b * c + b * d + hlo.select(abs(logarithm) > 1, y * (size * root * root - 1), 0)
    general = hlo.exp(exponent) * hlo.select(abs(lost) < 1, 1 + lost, 1)
    # Where the power is exact, as 3 ** 2 is, so are the products.
    product, square, rest = hlo.full_like(x, 1), size, abs(y)
    for _ in range(_format(x).maxexp.bit_length() - 1):
        half = hlo.floor(rest / 2)
        product, square, rest = hlo.select(half * 2 != rest, product * square, product), square * square, half
    is_exact = (hlo.floor(y) == y) & (rest == 0) & (product < math.inf) & (product >= float(_format(x).tiny))
    return _signed_power(x, y, hlo.select(is_exact, hlo.select(y < 0, 1 / product, product), general))


def _signed_power(x: Value, y: Value, size: Value) -> Value:
    """From `abs(x) ** y`, with the special cases of C's `pow`."""
    is_whole = hlo.floor(y) == y
    size = hlo.select((y == 0) | (x == 1) | (x == -1) & is_whole, 1, size)
    is_negative = has_minus_sign(x) & is_whole & (hlo.floor(y / 2) != y / 2)
    return hlo.select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, hlo.select(is_negative, -size, size))
