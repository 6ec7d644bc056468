"""The activations that models use all the time. The others are decomposed."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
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
