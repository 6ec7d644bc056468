"""The tails of the normal distribution, where `erfc` and `erf_inv` run out of digits."""

import math

from torch import special

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.numerics.approximation import Piecewise, on_half_line

_ERFCX = on_half_line(lambda x: special.erfcx(x) * (1 + x))
# By log(-log(p)), from p = 0.19 down to float64's smallest numbers.
_TAIL = Piecewise(lambda t: special.ndtri((-t.exp()).exp()) / (t / 2).exp(), 0.5, 6.565)


def scaled_erfc(x: Value) -> Value:
    """exp(x²) erfc(x)"""
    positive = _ERFCX(abs(x)) / (1 + abs(x))
    return hlo.select(x < 0, 2 * hlo.exp(x * x) - positive, positive)


def quantile(p: Value) -> Value:
    depth = -hlo.log(hlo.minimum(p, 1 - p))
    tail = _TAIL(hlo.log(depth)) * hlo.sqrt(depth)
    return hlo.select(depth < 2, math.sqrt(2) * hlo.erf_inv(2 * p - 1), hlo.select(p < 0.5, tail, -tail))
