"""Rounding to a quantised grid and back, as quantisation-aware training does."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.hlo import Operand, Value
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn.spatial import along

aten = torch.ops.aten


def _on_grid(x: Value, steps: Value, scale: Value, zero_point: Value, low: int, high: int) -> list[Value]:
    """The nearest point of the grid, and whether `x` lies in its range. NaN goes to the low end."""
    clamped = hlo.select(steps >= low, hlo.minimum(steps, high), low)
    return [((clamped - zero_point).to(scale.dtype) * scale).to(x.dtype), (steps >= low) & (steps <= high)]


def _in_steps(x: Value, scale: Value) -> Value:
    return x * (1 / scale).to(x.dtype)


def _single(parameter: Operand) -> Value:
    return hlo.reshape(hlo.as_value(parameter, torch.float32), [])


def _learnt(zero_point: Value, low: int, high: int) -> Value:
    return hlo.clamp(hlo.round_half_even(zero_point.to(torch.float32)), low, high)


@rule(aten.fake_quantize_per_tensor_affine_cachemask, widen="x")
def per_tensor_with_mask(x: Value, scale: Operand, zero_point: Operand, low: int, high: int) -> list[Value]:
    step, zero = _single(scale), _single(zero_point).to(x.dtype)
    return _on_grid(x, hlo.round_half_even(_in_steps(x, step)) + zero, step, zero, low, high)


@rule(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams, widen="x")
def per_tensor_if_enabled(
    x: Value, scale: Value, zero_point: Value, enabled: Value, low: int, high: int
) -> list[Value]:
    rounded, inside = per_tensor_with_mask(x, scale, zero_point, low, high)
    is_off = _single(enabled) == 0
    return [hlo.select(is_off, x, rounded), inside | is_off]


@rule(aten.fake_quantize_per_tensor_affine, widen="x")
def per_tensor(x: Value, scale: Operand, zero_point: Operand, low: int, high: int) -> Value:
    return per_tensor_with_mask(x, scale, zero_point, low, high)[0]


@rule(aten._fake_quantize_learnable_per_tensor_affine, widen="x")
def learnable_per_tensor(x: Value, scale: Value, zero_point: Value, low: int, high: int, *for_gradients: Any) -> Value:
    return per_tensor(x, scale, _learnt(zero_point, low, high), low, high)


@rule(aten.fake_quantize_per_channel_affine_cachemask, widen="x")
def per_channel_with_mask(x: Value, scales: Value, zero_points: Value, axis: Axis, low: int, high: int) -> list[Value]:
    """A zero point that may have a fraction is added before the rounding.

    Eager comes back from the grid in float64. With a whole zero point, a float32 product rounds to the same float32.
    """
    step, zero = along(scales.to(torch.float32), x, axis), along(zero_points.to(x.dtype), x, axis)
    if zero_points.dtype.is_floating_point:
        steps = hlo.round_half_even(_in_steps(x, step) + zero)
        return _on_grid(x, steps.to(torch.float64), step.to(torch.float64), zero.to(torch.float64), low, high)
    hlo.check(lambda: (zero_points >= low) & (zero_points <= high), f"a zero point must lie between {low} and {high}")
    return _on_grid(x, hlo.round_half_even(_in_steps(x, step)) + zero, step.to(x.dtype), zero, low, high)


@rule(aten.fake_quantize_per_channel_affine, widen="x")
def per_channel(x: Value, scales: Value, zero_points: Value, axis: Axis, low: int, high: int) -> Value:
    return per_channel_with_mask(x, scales, zero_points, axis, low, high)[0]


@rule(aten._fake_quantize_learnable_per_channel_affine, widen="x")
def learnable_per_channel(
    x: Value, scales: Value, zero_points: Value, axis: Axis, low: int, high: int, *for_gradients: Any
) -> Value:
    return per_channel(x, scales, _learnt(zero_points, low, high).to(torch.int32), axis, low, high)
