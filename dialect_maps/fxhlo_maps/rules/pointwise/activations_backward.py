"""The gradients of activations, where torch has no decomposition or one that differs from eager."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Scalar, Value
from fxhlo_maps.registry import elementwise

aten = torch.ops.aten


@elementwise(aten.hardshrink_backward, aten.softshrink_backward, widen=False)
def shrink_backward(gradient: Value, x: Value, threshold: Scalar) -> Value:
    return hlo.select(abs(x) <= threshold, 0, gradient)


@elementwise(aten.mish_backward)
def mish_backward(gradient: Value, x: Value) -> Value:
    gate = hlo.tanh(hlo.log1p(hlo.exp(x)))
    return gradient * (gate + x * hlo.logistic(x) * (1 - gate * gate))


@elementwise(aten.logit_backward)
def logit_backward(gradient: Value, x: Value, eps: float | None) -> Value:
    slope = gradient / (x * (1 - x))
    if eps is None or eps < 0:
        return hlo.select((x < 0) | (x > 1), math.nan, slope)
    return hlo.select((x < eps) | (x > 1 - eps), 0, slope)
