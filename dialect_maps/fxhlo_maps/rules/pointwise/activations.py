"""The activations that models use all the time. The others are decomposed."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Scalar, Value, sizes
from fxhlo_maps.hlo.value import Real
from fxhlo_maps.registry import elementwise

aten = torch.ops.aten


@elementwise(aten.relu, widen=False)
def relu(x: Value) -> Value:
    return hlo.maximum(x, 0)


@elementwise(aten.silu)
def silu(x: Value) -> Value:
    return x * hlo.logistic(x)


@elementwise(aten.gelu)
def gelu(x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + hlo.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + hlo.erf(x * math.sqrt(0.5)))


@elementwise(aten.leaky_relu)
def leaky_relu(x: Value, slope: Scalar) -> Value:
    return hlo.select(x > 0, x, x * slope)


@elementwise(aten.hardtanh, widen=False)
def hardtanh(x: Value, low: Real, high: Real) -> Value:
    if not x.dtype.is_signed and sizes.known(low < 0):
        low = 0  # where it would wrap around
    return hlo.clamp(x, hlo.as_value(low, x.dtype), hlo.as_value(high, x.dtype))


@elementwise(aten.hardsigmoid)
def hardsigmoid(x: Value) -> Value:
    return hlo.clamp(x + 3, 0, 6) / 6


@elementwise(aten.hardswish)
def hardswish(x: Value) -> Value:
    return x * hlo.clamp(x + 3, 0, 6) / 6


@elementwise(aten.elu)
def elu(x: Value, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Value:
    return hlo.select(x < 0, hlo.expm1(_times(x, input_scale)) * (alpha * scale), _times(x, scale))


@elementwise(aten.softplus)
def softplus(x: Value, beta: Scalar, threshold: Scalar) -> Value:
    scaled = _times(x, beta)
    soft = hlo.log1p(hlo.exp(scaled))
    return hlo.select(scaled > threshold, x, soft if hlo.is_number(beta, 1) else soft / beta)


@elementwise(aten.mish)
def mish(x: Value) -> Value:
    return x * hlo.tanh(hlo.log1p(hlo.exp(x)))


def _times(x: Value, factor: Scalar) -> Value:
    return x if hlo.is_number(factor, 1) else x * factor
