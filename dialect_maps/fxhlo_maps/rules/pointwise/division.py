"""Quotients and remainders."""

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.hlo.elementwise import known_number
from fxhlo_maps.registry import elementwise
from fxhlo_maps.rules.control.domains import check_unless_empty
from fxhlo_maps.rules.pointwise.floats import truncate

aten, prims = torch.ops.aten, torch.ops.prims


def _integer_division(x: Value, y: Value) -> tuple[Value, Value]:
    """The truncated quotient and its remainder. A processor may trap on dividing by 0, or the least integer by -1."""
    if known_number(y) not in (None, 0, -1):
        return x / y, hlo.remainder(x, y)
    check_unless_empty(lambda: y != 0, "integer division by zero", x.shape)
    safe = hlo.select((y == 0) | (y == -1) if y.dtype.is_signed else y == 0, 1, y)
    quotient = hlo.select(y == -1, -x, x / safe) if y.dtype.is_signed else x / safe
    return quotient, hlo.remainder(x, safe)


@elementwise(aten.reciprocal, prims.reciprocal, widen=False)
def reciprocal(x: Value) -> Value:
    return 1 / x


@elementwise(aten.div, prims.div, widen="for_scalars")
def divide(x: Value, y: Value, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if rounding_mode == "trunc" and x.dtype.is_floating_point:
        return truncate(x / y)
    return _integer_division(x, y)[0] if hlo.is_integer(x.dtype) else x / y


@elementwise(aten.floor_divide, widen="for_scalars")
def floor_divide(x: Value, y: Value) -> Value:
    """As in Python, from the remainder: flooring a rounded quotient can be off by one."""
    rest = fmod(x, y)
    overshoots = _signs_differ(rest, y).to(x.dtype)
    if not x.dtype.is_floating_point:
        return _integer_division(x, y)[0] - overshoots
    # Whole but for rounding, which eager settles downwards at a half.
    quotient = (x - rest) / y - overshoots
    whole = hlo.floor(quotient)
    whole = hlo.select(quotient - whole > 0.5, whole + 1, whole)
    return hlo.select(y == 0, x / y, hlo.select(whole == 0, x / y * 0, whole))


@elementwise(aten.remainder, prims.remainder)
def remainder(x: Value, y: Value) -> Value:
    """torch follows the divisor's sign, StableHLO the dividend's."""
    rest = fmod(x, y)
    return hlo.select(_signs_differ(rest, y), rest + y, rest)


def _signs_differ(rest: Value, y: Value) -> Value:
    return (rest != 0) & ((rest < 0) != (y < 0))


@elementwise(aten.fmod, prims.fmod)
def fmod(x: Value, y: Value) -> Value:
    return _integer_division(x, y)[1] if hlo.is_integer(x.dtype) else hlo.remainder(x, y)


@elementwise(aten.gcd, prims.gcd)
def greatest_common_divisor(x: Value, y: Value) -> Value:
    def step(a: Value, b: Value) -> list[Value]:
        return [
            hlo.select(a == 0, a, hlo.remainder(b, hlo.select((a == 0) | (abs(a) == 1), 1, a))),
            hlo.select(a == 0, b, a),
        ]

    start = hlo.broadcast_together(abs(x), abs(y))
    return hlo.while_loop(lambda a, b: hlo.reduce_any(a != 0, range(a.rank)), step, start)[1]


@elementwise(aten.lcm)
def least_common_multiple(x: Value, y: Value) -> Value:
    if x.dtype.itemsize < 4:  # C++ takes the absolute value as an int, before it wraps around
        return least_common_multiple(x.to(torch.int32), y.to(torch.int32)).to(x.dtype)
    divisor = greatest_common_divisor(x, y)
    return abs(x / hlo.select(divisor == 0, 1, divisor) * y)
