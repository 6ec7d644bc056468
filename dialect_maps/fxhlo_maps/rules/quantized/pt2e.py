"""The ops that PT2E quantisation leaves in a graph: as arithmetic, and on request with quantised types."""

import math
from typing import Any

import torch

from fxhlo_maps import adapters, hlo, schemas
from fxhlo_maps.calling import Axis, Rule, common_dtype
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Operand, TensorType, Value, quantized
from fxhlo_maps.registry import rule

adapters.define_quantized_ops()  # which a `.pt2` file that holds them needs too
ops = torch.ops.quantized_decomposed


def _item(parameter: Operand) -> Any:
    """Eager reads a tensor parameter of the per-tensor ops as a Python number."""
    return hlo.reshape(parameter, []) if isinstance(parameter, Value) else parameter


def _along(x: Value, axis: int, per_channel: Value) -> Value:
    return hlo.broadcast_in_dim(hlo.flatten(per_channel), x.shape, [axis])


def _promoted(*values: Value) -> list[Value]:
    return [value.to(common_dtype(*values)) for value in values]


def _saturated(x: Value, low: Operand, high: Operand, dtype: torch.dtype) -> Value:
    return hlo.clamp(x, *(hlo.as_value(_item(bound), x.dtype) for bound in (low, high))).to(dtype)


@rule(ops.quantize_per_tensor, widen="x")
def quantize(x: Value, scale: Operand, zero_point: Operand, low: Operand, high: Operand, dtype: torch.dtype) -> Value:
    """Eager multiplies by the reciprocal, taken in float64, and rounds before it adds the zero point."""
    inverse = 1.0 / (_item(scale).to(torch.float64) if isinstance(scale, Value) else scale)
    steps = hlo.round_half_even(x * hlo.as_value(inverse, x.dtype))
    return _saturated(steps + hlo.as_value(_item(zero_point), x.dtype), low, high, dtype)


@rule(ops.dequantize_per_tensor)
def dequantize(x: Value, scale: Operand, zero_point: Operand, *limits: Any, out_dtype: Any, out: TensorType) -> Value:
    steps = hlo.widen(x.to(out.dtype) - hlo.as_value(_item(zero_point), out.dtype))
    return (steps * hlo.as_value(_item(scale), steps.dtype)).to(out.dtype)


@rule(ops.quantize_per_channel, widen="x")
def quantize_per_channel(
    x: Value, scales: Value, zero_points: Value, axis: Axis, low: int, high: int, dtype: torch.dtype
) -> Value:
    steps = hlo.round_half_even(hlo.multiply(*_promoted(x, _along(x, axis, 1.0 / scales))))
    return _saturated(hlo.add(*_promoted(steps, _along(x, axis, zero_points))), low, high, dtype)


@rule(ops.dequantize_per_channel)
def dequantize_per_channel(
    x: Value, scales: Value, zero_points: Value | None, axis: Axis, *limits: Any, out_dtype: Any, out: TensorType
) -> Value:
    steps = x if zero_points is None else hlo.subtract(*_promoted(x, _along(x, axis, zero_points)))
    return hlo.multiply(*_promoted(steps, _along(x, axis, scales))).to(out.dtype)


def _reach(x: Value) -> tuple[Value, Value]:
    """The least and the greatest element, with 0 among them."""
    x = hlo.flatten(x)
    return hlo.minimum(hlo.reduce_min(x, [0], keepdim=True), 0), hlo.maximum(hlo.reduce_max(x, [0], keepdim=True), 0)


def _step(span: Value, count: float) -> Value:
    """XLA multiplies by a divisor's reciprocal, and the last bit decides where the extreme element falls."""
    return hlo.widen((span.to(torch.float64) / count).to(span.dtype))


@rule(ops.choose_qparams.tensor)
def choose_parameters(x: Value, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Value, Value]:
    least, greatest = _reach(x)
    scale = hlo.maximum(_step(greatest - least, high - low), eps)
    zero_point = low - hlo.round_half_even(hlo.widen(least) / scale).to(torch.int32)
    return scale.to(torch.float64), hlo.clamp(zero_point, low, high).to(torch.int64)


@rule(ops.choose_qparams_symmetric.tensor)
def choose_symmetric_parameters(x: Value, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Value, Value]:
    least, greatest = _reach(x)
    scale = _step(hlo.maximum(-least, greatest), (high - low) / 2)
    zero_point = hlo.full([1], 128 if dtype == torch.uint8 else 0, torch.int64)
    return hlo.maximum(scale, eps).to(torch.float64), zero_point


@rule(ops.convert_element_type.no_fuse)
def convert(x: Value, dtype: torch.dtype) -> Value:
    return x.to(dtype)


def _uniform(scales: Any, zero_points: Any, *rest: Any) -> quantized.Uniform | None:
    """The type for an op's arguments, or None if they are computed at run time or the storage is not an integer."""
    *axis, low, high, dtype = rest
    numbers = [quantized.known_numbers(each) for each in (scales, 0 if zero_points is None else zero_points, low, high)]
    if not hlo.is_integer(dtype) or any(each is None for each in numbers):
        return None
    scales, zero_points, (low,), (high,) = (each or [] for each in numbers)
    if not all(0 < scale < math.inf for scale in scales) or not all(
        z % 1 == 0 and low <= z <= high for z in zero_points
    ):
        raise UnsupportedError(f"a quantised type needs positive scales, and whole zero points from {low} to {high}")
    zero_points = list(map(int, zero_points)) * (len(scales) // len(zero_points))
    return quantized.Uniform(dtype, low, high, scales, zero_points, *axis)


def _with_axis(x: Value, uniform: quantized.Uniform) -> quantized.Uniform:
    return uniform if uniform.axis is None else uniform._replace(axis=uniform.axis % x.rank)


def quantize_typed(x: Value, *parameters: Any) -> Any:
    uniform = _uniform(*parameters)
    return quantized.uniform_quantize(hlo.widen(x), _with_axis(x, uniform)) if uniform else NotImplemented


def dequantize_typed(x: Value, *parameters: Any, out_dtype: Any, out: TensorType) -> Any:
    uniform = _uniform(*parameters)
    return quantized.uniform_dequantize(x, _with_axis(x, uniform)).to(out.dtype) if uniform else NotImplemented


# What `quantization="types"` puts before the rules above.
TYPED_RULES = {
    overload: lowering
    for lowering, packets in {
        Rule(quantize_typed): (ops.quantize_per_tensor, ops.quantize_per_channel),
        Rule(dequantize_typed): (ops.dequantize_per_tensor, ops.dequantize_per_channel),
    }.items()
    for packet in packets
    for overload in schemas.overloads(packet)
}
