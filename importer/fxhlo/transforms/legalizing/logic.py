"""Comparisons, selections, signs and bits, each in terms of the others."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms import editing
from fxhlo.transforms.folding.evaluation import known_number
from fxhlo.transforms.legalizing.table import BOOL, FLOAT, INTEGER, NUMBER, REAL, formula, rewrite
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value


@formula("negate", NUMBER)
def negate(x: Value) -> Value:
    return x * -1


@formula("negate", NUMBER)
def negate_by_subtracting(x: Value) -> Value:
    return -0.0 - x


@formula("subtract", NUMBER)
def subtract(x: Value, y: Value) -> Value:
    return x + -y


@formula("add", NUMBER)
def add(x: Value, y: Value) -> Value:
    return x - -y


@formula("abs", NUMBER)
def absolute(x: Value) -> Value:
    return hlo.select(x < 0, -x, hlo.select(x == 0, 0, x))


@formula("abs", NUMBER)
def absolute_by_maximum(x: Value) -> Value:
    return hlo.maximum(x, -x)


@formula("sign", NUMBER)
def sign(x: Value) -> Value:
    return hlo.select(x > 0, 1, hlo.select(x < 0, -1, x))


def has_minus_sign(x: Value) -> Value:
    """True for -0.0 too."""
    return (x < 0) | (1 / x < 0)


@formula("minimum", FLOAT)
def minimum(x: Value, y: Value) -> Value:
    return -hlo.maximum(-x, -y)


@formula("maximum", FLOAT)
def maximum(x: Value, y: Value) -> Value:
    return -hlo.minimum(-x, -y)


@formula("maximum", FLOAT)
def maximum_by_selecting(x: Value, y: Value) -> Value:
    """Of two zeros, the sum is the greater."""
    return hlo.select(x > y, x, hlo.select(x < y, y, hlo.select((x == y) & (x != 0), x, x + y)))


@formula("maximum", INTEGER)
def greater_integer(x: Value, y: Value) -> Value:
    return hlo.select(x > y, x, y)


@formula("minimum", INTEGER)
def lesser_integer(x: Value, y: Value) -> Value:
    return hlo.select(x < y, x, y)


@formula("clamp", REAL)
def clamp(low: Value, x: Value, high: Value) -> Value:
    return hlo.clamp(x, low, high)


@formula("is_finite", FLOAT)
def is_finite(x: Value) -> Value:
    return (x > -math.inf) & (x < math.inf)


@formula("not", BOOL)
def negation(x: Value) -> Value:
    return hlo.compare(x, False, "EQ")


@formula("not", BOOL)
def negation_by_selecting(x: Value) -> Value:
    return hlo.select(x, hlo.full_like(x, False), True)


@formula("not", BOOL + INTEGER)
def complement_by_xor(x: Value) -> Value:
    return x ^ -1


@formula("not", INTEGER)
def complement(x: Value) -> Value:
    return -1 - x


@formula("and", BOOL)
def both(x: Value, y: Value) -> Value:
    return hlo.select(x, y, False)


@formula("or", BOOL)
def either(x: Value, y: Value) -> Value:
    return hlo.select(x, True, y)


@formula("xor", BOOL)
def differ(x: Value, y: Value) -> Value:
    return x != y


@formula("and", BOOL + INTEGER)
def and_by_or(x: Value, y: Value) -> Value:
    return ~(~x | ~y)


@formula("or", BOOL + INTEGER)
def or_by_and(x: Value, y: Value) -> Value:
    return ~(~x & ~y)


@formula("xor", INTEGER)
def xor_by_subtracting(x: Value, y: Value) -> Value:
    return (x | y) - (x & y)


@formula("xor", BOOL + INTEGER)
def xor(x: Value, y: Value) -> Value:
    return (x | y) & ~(x & y)


@rewrite("compare", BOOL)
def compare_truths(operation: Any, x: Value, y: Value) -> Value:
    less, greater = ~x & y, x & ~y
    answers = {"LT": less, "GT": greater, "NE": less | greater, "GE": ~less, "LE": ~greater, "EQ": ~(less | greater)}
    return answers[direction(operation)]


def direction(comparison: Any) -> str:
    return stablehlo.ComparisonDirectionAttr(comparison.attributes["comparison_direction"]).value


@formula("select", BOOL)
def select_truth(condition: Value, x: Value, y: Value) -> Value:
    return condition & x | ~condition & y


@formula("select", INTEGER)
def select_integer(condition: Value, x: Value, y: Value) -> Value:
    return y + condition.to(x.dtype) * (x - y)


@formula("select", FLOAT)
def select_bits(condition: Value, x: Value, y: Value) -> Value:
    """A product with 0 and 1 would spread a NaN."""
    integer = hlo.SIGNED_OF_WIDTH[x.dtype.itemsize]
    return hlo.bitcast(hlo.select(condition, hlo.bitcast(x, integer), hlo.bitcast(y, integer)), x.dtype)


@rewrite("convert", REAL)
def convert_truth(operation: Any, x: Value) -> Value | None:
    dtype = editing.dtype_of(operation.result)
    if dtype == torch.bool:
        return x != 0
    return hlo.select(x, hlo.as_value(1, dtype), 0) if x.dtype == torch.bool else None


@rewrite("bitcast_convert", INTEGER)
def bitcast_integer(operation: Any, x: Value) -> Value | None:
    dtype = editing.dtype_of(operation.result)
    return x.to(dtype) if x.dtype in INTEGER and dtype.itemsize == x.dtype.itemsize else None


def _width(x: Value) -> int:
    return 8 * x.dtype.itemsize


def _shifted(x: Value, by: Value, step: Callable[[Value, int], Value]) -> Value:
    """`step` shifts by a known amount, which is at most half the width."""
    width, amount = _width(x), known_number(by.handle)
    if amount is not None:
        amount = amount if 0 <= amount < width else width
        return functools.reduce(step, filter(None, (min(amount, width // 2), max(amount - width // 2, 0))), x)
    beyond, is_inside = step(step(x, width // 2), width // 2), (by >= 0) & (by < width)
    for part in (2**bit for bit in reversed(range(width.bit_length() - 1))):
        x, by = hlo.select(by >= part, step(x, part), x), hlo.select(by >= part, by - part, by)
    return hlo.select(is_inside, x, beyond)


def _floor_divided(x: Value, bits: int) -> Value:
    quotient = x / 2**bits
    return hlo.select(quotient * 2**bits > x, quotient - 1, quotient) if x.dtype.is_signed else quotient


@formula("shift_left", INTEGER)
def shift_left(x: Value, by: Value) -> Value:
    return _shifted(x, by, lambda x, bits: x * 2**bits)


@formula("shift_right_logical", INTEGER)
def shift_right_logical(x: Value, by: Value) -> Value:
    def step(x: Value, bits: int) -> Value:
        quotient = _floor_divided(x, bits)
        return hlo.select(x < 0, quotient + 2 ** (_width(x) - bits), quotient) if x.dtype.is_signed else quotient

    return _shifted(x, by, step)


@formula("shift_right_arithmetic", INTEGER)
def shift_right_arithmetic(x: Value, by: Value) -> Value:
    return _shifted(x.to(hlo.SIGNED_OF_WIDTH[x.dtype.itemsize]), by, _floor_divided).to(x.dtype)


@formula("popcnt", INTEGER)
def count_ones(x: Value) -> Value:
    """Sums of neighbouring bits, then of pairs, and so on."""
    for bits in (2**power for power in range(_width(x).bit_length() - 1)):
        mask = (2 ** _width(x) - 1) // (2**bits + 1)
        x = (x & mask) + (hlo.shift_right_logical(x, bits) & mask)
    return x


@formula("count_leading_zeros", INTEGER)
def count_leading_zeros(x: Value) -> Value:
    for bits in (2**power for power in range(_width(x).bit_length() - 1)):
        x |= hlo.shift_right_logical(x, bits)
    return hlo.count_ones(~x)


@formula("remainder", INTEGER)
def remainder(x: Value, y: Value) -> Value:
    return x - x / y * y


@formula("power", INTEGER)
def power(x: Value, y: Value) -> Value:
    """By squaring. To a negative power, only 1 and -1 give other than 0."""
    exponent = known_number(y.handle)
    if exponent is not None and exponent >= 0:
        return whole_power(x, exponent)
    result, square, rest = hlo.full_like(x, 1), x, y
    for _ in range(_width(x)):
        half = rest / 2
        result, square, rest = hlo.select(half * 2 != rest, result * square, result), square * square, half
    return hlo.select((y < 0) & (x != 1) & (x != -1), 0, result) if x.dtype.is_signed else result


def whole_power(x: Value, exponent: int) -> Value:
    squares = [x]
    while 2 ** len(squares) <= exponent:
        squares.append(squares[-1] * squares[-1])
    factors = [square for bit, square in enumerate(squares) if exponent >> bit & 1]
    return functools.reduce(operator.mul, factors) if factors else hlo.full_like(x, 1)
