"""Rounding, and ops on the parts of a float: its sign, exponent and last digit."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Scalar, TensorType, Value
from fxhlo_maps.registry import elementwise, rule

aten, prims = torch.ops.aten, torch.ops.prims


@elementwise(aten.floor, prims.floor, widen=False)
def floor(x: Value) -> Value:
    return hlo.floor(x) if x.dtype.is_floating_point else x


@elementwise(aten.ceil, prims.ceil, widen=False)
def ceil(x: Value) -> Value:
    return hlo.ceil(x) if x.dtype.is_floating_point else x


@elementwise(aten.trunc, prims.trunc, widen=False)
def truncate(x: Value) -> Value:
    return hlo.select(x < 0, ceil(x), floor(x)) if x.dtype.is_floating_point else x


@elementwise(aten.frac, widen=False)
def fraction(x: Value) -> Value:
    return x - truncate(x)


@elementwise(aten.round.default, prims.round, widen=False)
def round_half_even(x: Value) -> Value:
    return hlo.round_half_even(x) if x.dtype.is_floating_point else x


@elementwise(aten.round.decimals)
def round_to_decimals(x: Value, *, decimals: int, out: TensorType) -> Value:
    if decimals == 0:
        return round_half_even(x)
    # Eager keeps the power of ten in the tensor's own dtype.
    scale = hlo.widen(hlo.as_value(10.0 ** abs(decimals) if abs(decimals) < 309 else math.inf, out.dtype))
    if decimals < 0:
        return hlo.round_half_even(x / scale) * scale
    return hlo.round_half_even(x * scale) / scale


@elementwise(aten.sign, prims.sign, widen=False)
def sign(x: Value) -> Value:
    """0 for NaN, where StableHLO's own gives NaN."""
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _bits(x: Value) -> Value:
    return hlo.bitcast(x, hlo.SIGNED_OF_WIDTH[x.dtype.itemsize])


@rule(aten.signbit)
def sign_bit(x: Value) -> Value:
    return (_bits(x) if x.dtype.is_floating_point else x) < 0


@rule(prims.signbit)
def sign_bit_as_traced(x: Value, *, out: TensorType) -> Value:
    """Its fake kernel gives the dtype of `x`, where eager gives bool."""
    return sign_bit(x).to(out.dtype)


@elementwise(aten.copysign, widen=False)
def copy_sign(x: Value, y: Value) -> Value:
    return hlo.select(sign_bit(y), -abs(x), abs(x))


@elementwise(aten.nextafter, prims.nextafter, widen=False)
def next_after(x: Value, towards: Value) -> Value:
    return hlo.next_after(x, towards)


def _format(dtype: torch.dtype) -> tuple[int, int]:
    """How many bits the fraction has, and the bias of the exponent."""
    info = torch.finfo(dtype)
    return -round(math.log2(info.eps)), 1 - round(math.log2(info.tiny))


@rule(aten.frexp, prims.frexp)
def split_exponent(x: Value) -> list[Value]:
    """On the bits, since backends may flush subnormal numbers to zero."""
    digits, bias = _format(x.dtype)
    magnitude = _bits(x) & hlo.highest(_bits(x).dtype)
    subnormal_shift = hlo.maximum(hlo.count_leading_zeros(magnitude) - (8 * x.dtype.itemsize - 1 - digits), 0)
    normal = magnitude << subnormal_shift
    exponent = (normal >> digits) - subnormal_shift - (bias - 1)
    mantissa = hlo.bitcast((normal & (2**digits - 1)) | ((bias - 1) << digits), x.dtype)
    ordinary = hlo.is_finite(x) & (magnitude != 0)
    return [hlo.select(ordinary, copy_sign(mantissa, x), x), hlo.select(ordinary, exponent, 0).to(torch.int32)]


@rule(aten.ldexp, widen="x")
def scale_by_power_of_two(x: Value, exponent: Value) -> Value:
    """A whole exponent is applied in three steps, since the result may be finite where the power is not."""
    if not (x.dtype.is_floating_point and hlo.is_integer(exponent.dtype)):
        return NotImplemented
    digits, bias = _format(x.dtype)
    limit = 3 * (bias - 2)
    total = hlo.clamp(exponent.to(torch.int64), -limit, limit).to(_bits(x).dtype)
    third = total / 3
    for step in (third, third, total - 2 * third):
        # The select keeps XLA from multiplying the powers together first.
        x = hlo.select(step == 0, x, x * hlo.bitcast((step + bias) << digits, x.dtype))
    return x


@elementwise(aten.nan_to_num, widen=False)
def nan_to_number(x: Value, nan: Scalar | None, above: Scalar | None, below: Scalar | None) -> Value:
    if x.dtype.is_complex:
        return hlo.complex(*(nan_to_number(part(x), nan, above, below) for part in (hlo.real, hlo.imag)))
    if not x.dtype.is_floating_point:
        return x
    info = torch.finfo(hlo.stored(x.dtype))
    result = hlo.select(x == math.inf, info.max if above is None else above, x)
    result = hlo.select(x == -math.inf, info.min if below is None else below, result)
    return hlo.select(hlo.is_nan(x), 0 if nan is None else nan, result)
