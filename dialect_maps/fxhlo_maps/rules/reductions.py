"""Reductions over axes."""

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axes, ReducedAxes
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.registry import rule

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten.sum, promote="x", widen="x")
def total(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    return hlo.reduce_sum(x, axes, keepdim)


@rule(aten.mean, promote="x", widen="x")
def mean(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    return hlo.reduce_sum(x, axes, keepdim) / sizes.product(x.shape[axis] for axis in axes)


@rule(aten.amax, aten.max.default)
def largest(x: Value, axes: ReducedAxes, keepdim: bool = False) -> Value:
    return hlo.reduce_max(x, axes, keepdim)


@rule(aten.amin, aten.min.default)
def smallest(x: Value, axes: ReducedAxes, keepdim: bool = False) -> Value:
    return hlo.reduce_min(x, axes, keepdim)


@rule(prims.sum, widen="x")
def prims_total(x: Value, axes: Axes) -> Value:
    return hlo.reduce_sum(x, axes)


@rule(aten.any.default, aten.any.dim)
def any_true(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    return hlo.reduce_any(x.to(torch.bool), axes, keepdim).to(out.dtype)


@rule(aten.all.default, aten.all.dim)
def all_true(x: Value, axes: ReducedAxes, keepdim: bool = False, *, out: TensorType) -> Value:
    return hlo.reduce_all(x.to(torch.bool), axes, keepdim).to(out.dtype)
