"""Ops that work element by element. They broadcast their operands, and give numbers the dtype of the values."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import emit
from fxhlo_maps.hlo.channels import pointwise
from fxhlo_maps.hlo.dtypes import TensorType, is_integer, widened
from fxhlo_maps.hlo.quantized import known_numbers
from fxhlo_maps.hlo.value import Operand, Value

Unary: TypeAlias = Callable[[Value], Value]
Binary: TypeAlias = Callable[[Operand, Operand], Value]


def same_dtype(*operands: Operand) -> list[Value]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Value)}
    if len(dtypes) != 1:
        raise TypeError(f"operands must be values of one dtype, or numbers beside such a value: {operands}")
    (dtype,) = dtypes
    if is_integer(dtype) and any(isinstance(operand, float) and not operand.is_integer() for operand in operands):
        raise TypeError(f"a fraction cannot be an operand of {dtype} arithmetic: {operands}")
    return [hlo.as_value(operand, dtype) for operand in operands]


def _unary(name: str) -> Unary:
    return lambda x: pointwise(name, [x], x.dtype)


def _binary(name: str, for_bool: str | None = None) -> Binary:
    def apply(a: Operand, b: Operand) -> Value:
        x, y = hlo.broadcast_together(*same_dtype(a, b))
        return pointwise(for_bool if for_bool and x.dtype == torch.bool else name, [x, y], x.dtype)

    return apply


negate: Unary = _unary("negate")
sign: Unary = _unary("sign")
floor: Unary = _unary("floor")
ceil: Unary = _unary("ceil")
round_half_even: Unary = _unary("round_nearest_even")
round_half_away: Unary = _unary("round_nearest_afz")
sqrt: Unary = _unary("sqrt")
rsqrt: Unary = _unary("rsqrt")
cbrt: Unary = _unary("cbrt")
exp: Unary = _unary("exponential")
expm1: Unary = _unary("exponential_minus_one")
log: Unary = _unary("log")
log1p: Unary = _unary("log_plus_one")
logistic: Unary = _unary("logistic")
sin: Unary = _unary("sine")
cos: Unary = _unary("cosine")
tan: Unary = _unary("tan")
tanh: Unary = _unary("tanh")
bitwise_not: Unary = _unary("not")
count_ones: Unary = _unary("popcnt")
count_leading_zeros: Unary = _unary("count_leading_zeros")

add: Binary = _binary("add", for_bool="or")
subtract: Binary = _binary("subtract")
multiply: Binary = _binary("multiply", for_bool="and")
divide: Binary = _binary("divide")
remainder: Binary = _binary("remainder")
power: Binary = _binary("power")
atan2: Binary = _binary("atan2")
maximum: Binary = _binary("maximum", for_bool="or")
minimum: Binary = _binary("minimum", for_bool="and")
bitwise_and: Binary = _binary("and")
bitwise_or: Binary = _binary("or")
bitwise_xor: Binary = _binary("xor")
shift_left: Binary = _binary("shift_left")
shift_right_logical: Binary = _binary("shift_right_logical")
shift_right_arithmetic: Binary = _binary("shift_right_arithmetic")


def shift_right(x: Value, by: Operand) -> Value:
    return (shift_right_arithmetic if x.dtype.is_signed else shift_right_logical)(x, by)


def log2(x: Value) -> Value:
    """Exact at powers of two, where a quotient of logarithms can fall just short."""
    quotient = log(x) / math.log(2)
    if x.dtype.is_complex:
        return quotient
    whole = round_half_even(quotient)
    return select(power(2, whole) == x, whole, quotient)


def abs(x: Value) -> Value:
    return pointwise("abs", [x], x.dtype.to_real()) if x.dtype.is_signed else x


def real(x: Value) -> Value:
    return emit("real", [x], TensorType(x.shape, x.dtype.to_real())) if x.dtype.is_complex else x


def imag(x: Value) -> Value:
    return emit("imag", [x], TensorType(x.shape, x.dtype.to_real())) if x.dtype.is_complex else hlo.full_like(x, 0)


def complex(real_part: Operand, imaginary_part: Operand) -> Value:
    x, y = hlo.broadcast_together(*same_dtype(real_part, imaginary_part))
    return emit("complex", [x, y], TensorType(x.shape, x.dtype.to_complex()))


def conj(x: Value) -> Value:
    return complex(real(x), -imag(x)) if x.dtype.is_complex else x


def is_finite(x: Value) -> Value:
    if x.dtype.is_complex:
        return is_finite(real(x)) & is_finite(imag(x))
    if not x.dtype.is_floating_point:
        return hlo.full(x.shape, True, torch.bool)
    return emit("is_finite", [x], TensorType(x.shape, torch.bool))


def is_nan(x: Value) -> Value:
    return x != x


def compare(a: Operand, b: Operand, direction: str) -> Value:
    x, y = hlo.broadcast_together(*same_dtype(a, b))
    attribute = f"#stablehlo<comparison_direction {direction}>"
    return pointwise("compare", [x, y], torch.bool, comparison_direction=attribute)


def select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    condition, x, y = hlo.broadcast_together(condition, *same_dtype(then, otherwise))
    return pointwise("select", [condition, x, y], x.dtype)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


# This type has no infinity. StableHLO overflows to NaN, as torch once did.
_FLOAT8_SATURATES = not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()
_EXPONENT = torch.float8_e8m0fnu  # a microscaling block's scale: the exponent of a float32, and nothing else


def convert(x: Value, dtype: torch.dtype, in_range: bool = False) -> Value:
    """`in_range` promises that every float fits the integer type, which saves the ops that see to it."""
    if x.dtype == dtype:
        return x
    if x.dtype.is_complex and not dtype.is_complex:
        return x != 0 if dtype == torch.bool else convert(real(x), dtype)
    if _EXPONENT in (x.dtype, dtype):
        return _to_exponent(convert(x, torch.float32)) if dtype == _EXPONENT else _from_exponent(x, dtype)
    if x.dtype == torch.bool and dtype.is_floating_point:
        # XLA turns a product with a converted bool into a select, and so 0 * NaN into 0.
        return select(x, hlo.as_value(1, dtype), 0)
    if dtype == torch.float8_e4m3fn and _FLOAT8_SATURATES:
        x = clamp(convert(x, torch.float32), torch.finfo(dtype).min, torch.finfo(dtype).max)
    if x.dtype.is_floating_point and is_integer(dtype) and not in_range:
        return _to_integer(widen(x), dtype)
    if dtype.is_complex and not x.dtype.is_complex:
        return complex(convert(x, dtype.to_real()), 0)
    return pointwise("convert", [x], dtype)


def _to_exponent(x: Value) -> Value:
    """Eager drops the sign, and rounds a tie up unless the float is subnormal."""
    bits = bitcast(x, torch.int32) & 0x7FFFFFFF
    exponent = select(bits == 0x400000, 0, (minimum(bits, 0x7F800000) + 0x400000) >> 23)
    return bitcast(convert(exponent, torch.uint8), _EXPONENT)


def _from_exponent(x: Value, dtype: torch.dtype) -> Value:
    exponent = convert(bitcast(x, torch.uint8), torch.int32)
    if dtype == torch.float64:  # in which the least is no subnormal number
        return select(exponent == 255, float("nan"), bitcast(convert(exponent + 896, torch.int64) << 52, dtype))
    bits = select((exponent == 0) | (exponent == 255), (exponent << 23) | 0x400000, exponent << 23)
    return convert(bitcast(bits, torch.float32), dtype)


def _to_integer(x: Value, dtype: torch.dtype) -> Value:
    """Neither StableHLO nor eager defines the cast of a float that does not fit. Here it saturates, and NaN gives 0."""
    if dtype.itemsize < 4:  # eager goes through a wider integer, and so wraps around
        return convert(convert(select(abs(x) < 2.0**31, x, 0), torch.int32, in_range=True), dtype)
    info = torch.iinfo(hlo.stored(dtype))
    limit = float(info.max + 1)  # a power of two, which unlike the maximum a float holds exactly
    if hlo.stored(dtype) != dtype:
        problem = "the result does not fit 32 bits, and the target has no 64-bit types"
        hlo.check(lambda: ~(is_finite(x) & ((x >= limit) | (x < float(info.min)))), problem)
    fitting = select(x < limit, maximum(x, float(info.min)), 0)
    return select(x >= limit, info.max, convert(fitting, dtype, in_range=True))


def widen(x: Value) -> Value:
    """To float32 from any narrower float, as eager does before it computes."""
    return convert(x, widened(x.dtype))


def bitcast(x: Value, dtype: torch.dtype) -> Value:
    """The same bits as another dtype. A narrower one adds a last axis, and a wider one consumes it."""
    if x.dtype == dtype:
        return x
    shape = x.shape
    if dtype.itemsize != x.dtype.itemsize:
        shape = shape[:-1] if dtype.itemsize > x.dtype.itemsize else (*shape, x.dtype.itemsize // dtype.itemsize)
    return emit("bitcast_convert", [x], TensorType(shape, dtype))


def known_number(x: Value) -> Any:
    """The number that a 0-d constant holds, or None for any other value."""
    numbers = known_numbers(x) if x.rank == 0 else None
    return numbers[0] if numbers else None


def is_number(operand: object, number: float) -> bool:
    """Whether an operand is known at import to be this number."""
    return not isinstance(operand, Value) and not sizes.is_symbolic(operand) and operand == number
