"""Copies and changes of dtype."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.pointwise.complex import as_pairs, from_pairs

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten.clone, aten.alias, aten.detach, aten.contiguous, prims.clone, prims.view_of, prims.device_put)
@rule(aten.resolve_conj, aten.resolve_neg, aten._lazy_clone, aten.detach_copy)
def same(x: Value) -> Value:
    """No value shares memory, so a copy is the value itself."""
    return x


@rule(aten.to, aten._to_copy, aten.type_as, prims.convert_element_type)
def convert(x: Value, *target: Any, copy: bool = False, out: TensorType) -> Value:
    return hlo.as_value(x, out.dtype)  # under `vmap`, a number can stand for a tensor


@rule(aten.copy, promote="source")
def copy(destination: Value, source: Value) -> Value:
    extra = range(source.rank - destination.rank)
    return hlo.broadcast_to(hlo.squeeze(source, extra), destination.shape)


@rule(prims.copy_strided)
def with_strides(x: Value, strides: Any) -> Value:
    return x


@rule(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype)
def reinterpret(x: Value, dtype: torch.dtype, *, out: TensorType) -> Value:
    """StableHLO reinterprets neither complex numbers nor bools, so those pass as pairs and as bytes."""
    if x.dtype == dtype:
        return x
    source = as_pairs(x) if x.dtype.is_complex else x.to(torch.uint8) if x.dtype == torch.bool else x
    target = torch.uint8 if dtype == torch.bool else dtype.to_real()
    shape = (*out.shape, 2) if dtype.is_complex else out.shape
    if target.itemsize > source.dtype.itemsize:
        source = hlo.reshape(source, (*shape, target.itemsize // source.dtype.itemsize))
    result = hlo.reshape(hlo.bitcast(source, target), shape)
    return from_pairs(result) if dtype.is_complex else result.to(dtype)
