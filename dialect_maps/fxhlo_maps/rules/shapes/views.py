"""Ops that give the same elements in another arrangement."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axes, Axis, ReducedAxes
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.registry import rule

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten.view.default, aten.reshape, aten._unsafe_view, aten._reshape_alias, aten.view_as, aten.reshape_as)
@rule(aten.flatten.using_ints, aten.unflatten.int, aten.unsqueeze, prims.reshape, prims.collapse_view, prims.split_dim)
@rule(aten.view_copy.default, aten._reshape_copy, aten._reshape_alias_copy, aten.unsqueeze_copy, prims.collapse)
def reshape(x: Value, *shape: Any, out: TensorType) -> Value:
    return hlo.reshape(x, out.shape)


@rule(aten.squeeze.dim, aten.squeeze.dims, aten.squeeze_copy.dim, aten.squeeze_copy.dims, prims.squeeze)
def squeeze(x: Value, axes: Axes, *, out: TensorType) -> Value:
    dropped = [axis for axis in axes if x.shape[axis] == 1]
    if x.rank - len(dropped) > len(out.shape):  # torch also dropped a size such as `n - 4` that was 1 in the example
        dropped = [axis for axis in axes if hlo.traced_as_one(x.shape[axis])]
    for axis in axes:
        if axis in dropped:
            hlo.require(sizes.equal(x.shape[axis], 1), "squeeze would keep this axis and change the rank")
        else:
            hlo.require(sizes.unequal(x.shape[axis], 1), "squeeze would drop this axis and change the rank")
    return hlo.squeeze(x, dropped)


@rule(aten.squeeze.default, aten.squeeze_copy.default)
def squeeze_all(x: Value, axes: ReducedAxes, *, out: TensorType) -> Value:
    return squeeze(x, axes, out=out)


@rule(aten.expand, aten.expand_copy, aten.expand_as, aten.broadcast_to)
def expand(x: Value, shape: Any, *, implicit: bool = False, out: TensorType) -> Value:
    return hlo.broadcast_to(x, out.shape)


@rule(prims.broadcast_in_dim)
def broadcast_in_dim(x: Value, shape: list[hlo.Size], axes: list[int]) -> Value:
    return hlo.broadcast_in_dim(x, shape, axes)


@rule(aten.permute, aten.permute_copy, prims.transpose)
def permute(x: Value, order: Axes) -> Value:
    return hlo.transpose(x, order)


@rule(aten.transpose.int, aten.transpose_copy)
def transpose(x: Value, first: Axis, second: Axis) -> Value:
    return hlo.swap_axes(x, first, second)


@rule(aten.t, aten.t_copy)
def transpose_matrix(x: Value) -> Value:
    return hlo.transpose(x, reversed(range(x.rank)))


@rule(aten.flip, prims.rev)
def flip(x: Value, axes: Axes) -> Value:
    return hlo.reverse(x, axes)


@rule(aten.repeat)
def repeat(x: Value, counts: list[hlo.Size], *, out: TensorType) -> Value:
    shape = (1,) * (len(counts) - x.rank) + x.shape
    pairs = [size for pair in zip(counts, shape) for size in pair]
    return hlo.reshape(hlo.broadcast_in_dim(x, pairs, range(len(pairs) - 2 * x.rank + 1, len(pairs), 2)), out.shape)
