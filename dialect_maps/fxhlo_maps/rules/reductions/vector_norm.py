"""The p-norms of vectors."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import ReducedAxes
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.pointwise.powers import power_to_number

aten = torch.ops.aten


@rule(aten.linalg_vector_norm, widen="x")
def vector_norm(x: Value, order: float, axes: ReducedAxes, keepdim: bool, *, out: TensorType) -> Value:
    magnitude = _magnitude(x, out.dtype)
    if order == 0:
        return hlo.reduce_sum((magnitude != 0).to(magnitude.dtype), axes, keepdim)
    if order == math.inf:
        return hlo.maximum(hlo.reduce_max(magnitude, axes, keepdim), 0)
    if order == -math.inf:
        return hlo.reduce_min(magnitude, axes, keepdim)
    if all(x.shape[axis] == 1 for axis in axes):
        return hlo.reshape(magnitude, out.shape)
    total = hlo.reduce_sum(power_to_number(magnitude, order, out=magnitude.type), axes, keepdim)
    return power_to_number(total, 1 / order, out=total.type)


def _magnitude(x: Value, dtype: torch.dtype) -> Value:
    return abs(x.to(dtype.to_complex()) if x.dtype.is_complex else hlo.widen(x.to(dtype)))
