"""Running results along an axis."""

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.registry import rule

aten = torch.ops.aten


@rule(aten.cumsum, promote="x", widen="x")
def cumsum(x: Value, axis: Axis, *, out: TensorType) -> Value:
    return hlo.cumulative_sum(x, axis)
