"""Gradients of the norms. Like the norms themselves, they work in float32 at least."""

from collections.abc import Sequence
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn.spatial import along

aten = torch.ops.aten


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return hlo.reduce_sum(x, axes, keepdim=True) / sizes.product(x.shape[axis] for axis in axes)


def _through_statistics(grad: Value, standardized: Value, axes: Sequence[int], centred: bool = True) -> Value:
    """Remove the part of a gradient that would only change the deviation, and the mean if that was subtracted."""
    rest = grad - standardized * _mean(grad * standardized, axes)
    return rest - _mean(grad, axes) if centred else rest


def _weighted(grad: Value, weight: Value | None, axis: int) -> Value:
    return grad if weight is None else grad * along(weight.to(grad.dtype), grad, axis)


def _gradients(
    by_x: Value, grad: Value, standardized: Value, shared: Sequence[int], wanted: list[bool], out: list[Any]
) -> list[Value | None]:
    """Adds those of the weight and the bias, which serve every position along the `shared` axes."""
    every = by_x, hlo.reduce_sum(grad * standardized, shared), hlo.reduce_sum(grad, shared)
    return [each.to(kind.dtype) if needed and kind else None for each, needed, kind in zip(every, wanted, out)]


@rule(aten.native_layer_norm_backward, widen="grad x mean scale")
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: list[Size],
    mean: Value | None,
    scale: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: list[bool],
    *,
    out: list[Any],
) -> list[Value | None]:
    first = x.rank - len(shape)
    kept = [*x.shape[:first], *[1] * len(shape)]
    scale = hlo.reshape(scale, kept)
    standardized = (x if mean is None else x - hlo.reshape(mean, kept)) * scale
    by_x = _through_statistics(_weighted(grad, weight, first), standardized, range(first, x.rank), mean is not None)
    return _gradients(by_x * scale, grad, standardized, range(first), wanted, out)


@rule(aten._fused_rms_norm_backward, widen="grad x scale")
def rms_norm_backward(
    grad: Value, x: Value, shape: list[Size], scale: Value, weight: Value | None, wanted: list[bool], *, out: list[Any]
) -> list[Value | None]:
    return layer_norm_backward(grad, x, shape, None, scale, weight, None, wanted, out=out)


@rule(aten.native_group_norm_backward, widen="grad x mean scale")
def group_norm_backward(
    grad: Value,
    x: Value,
    mean: Value,
    scale: Value,
    weight: Value | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    wanted: list[bool],
    *,
    out: list[Any],
) -> list[Value | None]:
    grouped = [batch, groups, sizes.floor_divide(channels, groups) * area]
    mean, scale = hlo.unsqueeze(mean, 2), hlo.unsqueeze(scale, 2)
    standardized = (hlo.reshape(x, grouped) - mean) * scale
    by_x = _through_statistics(hlo.reshape(_weighted(grad, weight, 1), grouped), standardized, [2]) * scale
    shared = [0, *range(2, x.rank)]
    return _gradients(hlo.reshape(by_x, x.shape), grad, hlo.reshape(standardized, x.shape), shared, wanted, out)


@rule(aten.native_batch_norm_backward, widen="grad x stored_mean stored_variance mean scale")
def batch_norm_backward(
    grad: Value,
    x: Value,
    weight: Value | None,
    stored_mean: Value,
    stored_variance: Value,
    mean: Value,
    scale: Value,
    training: bool,
    eps: float,
    wanted: list[bool],
    *,
    out: list[Any],
) -> list[Value | None]:
    if not training:
        mean, scale = stored_mean, hlo.rsqrt(stored_variance + eps)
    shared = [0, *range(2, x.rank)]
    standardized = (x - along(mean, x, 1)) * along(scale, x, 1)
    by_x = _through_statistics(grad, standardized, shared) if training else grad
    return _gradients(by_x * along(_weighted(scale, weight, 0), x, 1), grad, standardized, shared, wanted, out)
