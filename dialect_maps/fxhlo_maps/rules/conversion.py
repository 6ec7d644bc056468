"""Copies and changes of dtype."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.registry import rule

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten.clone, aten.alias, aten.detach, aten.contiguous, prims.clone, prims.view_of, prims.device_put)
def same(x: Value) -> Value:
    """No value shares memory, so a copy is the value itself."""
    return x


@rule(aten.to, aten.type_as, prims.convert_element_type)
def convert(x: Value, *target: Any, copy: bool = False, out: TensorType) -> Value:
    return x.to(out.dtype)


@rule(aten.copy, promote="source")
def copy(destination: Value, source: Value) -> Value:
    extra = range(source.rank - destination.rank)
    return hlo.broadcast_to(hlo.squeeze(source, extra), destination.shape)
