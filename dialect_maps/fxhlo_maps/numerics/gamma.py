"""The gamma function's relatives, for float64 arguments: in float32 their terms cancel to too few digits."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.numerics.approximation import horner
from fxhlo_maps.numerics.matrices import anywhere

_EPSILON = torch.finfo(torch.float64).eps
# The loops need about 9 sqrt(a) steps. Above this `a`, an expansion in 1/a takes over.
_LARGE = 1e5


def log_gamma(x: Value) -> Value:
    return hlo.select((x == 1) | (x == 2), 0, hlo.lgamma(x))


def digamma(x: Value) -> Value:
    return hlo.select(x == 0, -1 / x, hlo.select(x == math.inf, x, hlo.digamma(x)))


def polygamma(order: int, x: Value) -> Value:
    if order == 0:
        return digamma(x)
    if order == 1:
        sine = hlo.sin(math.pi * x)
        rest = hlo.zeta(2, hlo.select(x < 0.5, 1 - x, x))
        return hlo.select(x < 0.5, math.pi**2 / (sine * sine) - rest, hlo.select(x == math.inf, 0, rest))
    factorial = float(math.factorial(order)) if order <= 170 else math.inf
    return zeta(hlo.full_like(x, order + 1), x) * (factorial if order % 2 else -factorial)


def zeta(s: Value, q: Value) -> Value:
    """Hurwitz's. The expansion needs q > 0, so the terms below 0 are summed as a difference of two more zetas."""
    s, q = hlo.broadcast_together(s, q)
    fraction = q - hlo.floor(q)
    starts = hlo.stack([hlo.select(q < 0, fraction, q), 1 - fraction, 1 - q], 0)
    # The expansion would give NaN where the largest term overflows, or is the only one that counts.
    overflows = hlo.power(hlo.select(q < 0, hlo.minimum(fraction, 1 - fraction), q), -s) == math.inf
    sums = hlo.select(overflows | ((s > 2000) & (starts == 1)), hlo.power(starts, -s), hlo.zeta(s, starts))
    above, mirrored, beyond = (hlo.select_index(sums, 0, index) for index in range(3))
    total = hlo.select(q < 0, above + hlo.power(-1, s) * (mirrored - beyond), above)
    total = hlo.select((q <= 0) & (q == hlo.floor(q)), math.inf, total)
    return hlo.select(s == 1, math.inf, hlo.select(s < 1, math.nan, total))


def incomplete(a: Value, x: Value, upper: bool) -> Value:
    """Regularised: the share of Γ(a) that lies below `x`, or above it."""
    a, x = hlo.broadcast_together(a, x)
    loops = (a > 0) & (a <= _LARGE) & (x > 0) & (x < math.inf)
    by_series = x < a + 1  # each loop converges quickly on its own side
    series = _lower_series(*(hlo.select(loops & by_series, each, idle) for each, idle in ((a, 1), (x, 0))))
    fraction = _upper_fraction(*(hlo.select(loops & ~by_series, each, idle) for each, idle in ((a, 1), (x, 2))))
    share = hlo.exp(a * hlo.log(x) - x - log_gamma(a)) * hlo.select(by_series, series, fraction)
    share = hlo.select(by_series == upper, 1 - share, share)
    share = hlo.select(a > _LARGE, _for_large_a(a, x, upper), share)
    none_below, none_above = (x == 0) | (a == math.inf), (a == 0) | (x == math.inf)
    share = hlo.select(none_below | none_above, (none_below if upper else none_above).to(a.dtype), share)
    undefined = (a < 0) | (x < 0) | ((a == 0) & ~(x > 0)) | ((a == math.inf) & (x == math.inf))
    return hlo.select(undefined, math.nan, share)


def _lower_series(a: Value, x: Value) -> Value:
    """Σ xᵏ / (a (a + 1) ... (a + k))"""

    def add(step: Value, term: Value, total: Value) -> list[Value]:
        term = term * x / (a + (step + 1).to(a.dtype))
        return [term, total + term]

    return hlo.counted_loop(lambda _, term, total: anywhere(term > total * _EPSILON), add, [1 / a, 1 / a])[1]


def _upper_fraction(a: Value, x: Value) -> Value:
    """Legendre's 1 / (x + 1 - a - 1 (1 - a) / (x + 3 - a - 2 (2 - a) / ...)), as a sum of differences (Steed)."""

    def add(step: Value, ratio: Value, term: Value, total: Value) -> list[Value]:
        k = (step + 1).to(a.dtype)
        numerator = k * (k - a) * ratio
        ratio = 1 / (x + 2 * k + 1 - a - numerator)
        term = term * numerator * ratio
        return [ratio, term, total + term]

    def more(step: Value, ratio: Value, term: Value, total: Value) -> Value:
        return anywhere(abs(term) > abs(total) * _EPSILON)

    return hlo.counted_loop(more, add, [1 / (x + 1 - a)] * 3)[2]


def _for_large_a(a: Value, x: Value, upper: bool) -> Value:
    """The first terms of Temme's uniform expansion about the normal distribution."""
    excess = (x - a) / a
    eta = hlo.sign(excess) * hlo.sqrt(2 * hlo.maximum(excess - hlo.log1p(excess), 0))
    distance = eta * hlo.sqrt(a / 2)
    skew = horner(hlo.clamp(eta, -1, 1), [-1 / 3, 1 / 12, -2 / 135, 1 / 864]) - 1 / (540 * a)
    correction = hlo.exp(-distance * distance) / hlo.sqrt(2 * math.pi * a) * skew
    return hlo.erfc(distance) / 2 + correction if upper else hlo.erfc(-distance) / 2 - correction
