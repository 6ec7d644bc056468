"""Softmax and the norms. Their statistics are taken in float32 at least."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.hlo import Size, TensorType, Value, sizes
from fxhlo_maps.hlo.channels import channels_first, channels_last, in_last_order, stay_last
from fxhlo_maps.registry import rule

aten = torch.ops.aten


@rule(aten._softmax, widen="x")
def softmax(x: Value, axis: Axis, half_to_float: bool) -> Value:
    weights = hlo.exp(x - hlo.reduce_max(x, [axis], keepdim=True))
    return weights / hlo.reduce_sum(weights, [axis], keepdim=True)


@rule(aten._log_softmax, widen="x")
def log_softmax(x: Value, axis: Axis, half_to_float: bool) -> Value:
    shifted = x - hlo.reduce_max(x, [axis], keepdim=True)
    return shifted - hlo.log(hlo.reduce_sum(hlo.exp(shifted), [axis], keepdim=True))


@rule(aten._safe_softmax, promote="x", widen="x")
def safe_softmax(x: Value, axis: Axis, dtype: torch.dtype | None, *, out: TensorType) -> Value:
    """Zeros, and not NaN, where the whole axis is -inf."""
    return hlo.select(hlo.reduce_max(x, [axis], keepdim=True) == -math.inf, 0, softmax(x, axis, False))


def _standardized(x: Value, axes: list[int], eps: float) -> tuple[Value, Value, Value]:
    """With the mean and the reciprocal deviation. The variance is taken about the mean, so that nothing cancels."""
    count = sizes.product(x.shape[axis] for axis in axes)
    mean = hlo.reduce_sum(x, axes, keepdim=True) / count
    centred = x - mean
    scale = hlo.rsqrt(hlo.reduce_sum(centred * centred, axes, keepdim=True) / count + eps)
    return centred * scale, mean, scale


def _affine(x: Value, weight: Value | None, bias: Value | None, first_axis: int) -> Value:
    def spread(parameter: Value) -> Value:
        return hlo.broadcast_in_dim(parameter.to(x.dtype), x.shape, range(first_axis, first_axis + parameter.rank))

    scaled = x if weight is None else x * spread(weight)
    return scaled if bias is None else scaled + spread(bias)


@rule(aten.native_layer_norm, widen="x")
def layer_norm(x: Value, shape: list[Size], weight: Value | None, bias: Value | None, eps: float) -> list[Value]:
    first = x.rank - len(shape)
    y, mean, scale = _standardized(x, list(range(first, x.rank)), eps)
    return [_affine(y, weight, bias, first), hlo.full_like(mean, 0) if 0 in shape else mean, scale]


@rule(aten.native_group_norm, widen="x")
def group_norm(
    x: Value, weight: Value | None, bias: Value | None, batch: Size, channels: Size, area: Size, groups: int, eps: float
) -> list[Value]:
    share = sizes.floor_divide(channels, groups)
    if stay_last(x):
        y, mean, scale = _standardized(hlo.reshape(channels_last(x), [batch, area, groups, share]), [1, 3], eps)
        y = channels_first(hlo.reshape(y, in_last_order(x.shape)))
    else:
        y, mean, scale = _standardized(hlo.reshape(x, [batch, groups, share * area]), [2], eps)
    statistics = (hlo.reshape(each, [batch, groups]) for each in (mean, scale))
    return [_affine(hlo.reshape(y, x.shape), weight, bias, 1), *statistics]


@rule(aten._native_batch_norm_legit_no_training, widen="x")
def stored_batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
    *,
    out: list[TensorType],
) -> list[Value]:
    """On the CPU, eager returns empty statistics."""
    statistics = mean.to(x.dtype), hlo.rsqrt(variance.to(x.dtype) + eps)
    returned = [hlo.slice_axis(each, 0, 0, kind.shape[0]) for each, kind in zip(statistics, out[1:])]
    return [scaled_and_shifted(x, weight, bias, *statistics), *returned]


def scaled_and_shifted(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, inverse_deviation: Value
) -> Value:
    """Batch norm, folded to one scale and one shift for each channel."""
    scale = inverse_deviation if weight is None else inverse_deviation * weight.to(x.dtype)
    centre = mean.to(x.dtype) * scale
    return _affine(x, scale, -centre if bias is None else bias.to(x.dtype) - centre, 1)
