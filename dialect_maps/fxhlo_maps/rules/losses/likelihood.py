"""The negative log likelihood and its gradient.

Each target is compared with every class. Unlike a gather or a scatter, that fuses with the softmax beside it, and a
partitioner can split it by batch or by class without gathering the targets.
"""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.losses.margin_losses import MEAN, NONE

aten = torch.ops.aten


def _targets(x: Value, target: Value, weights: Value | None, ignored: int) -> tuple[int, Value, Value, Value]:
    """The axis of the classes, where in `x` the counted targets are, which samples count, and their weights."""
    axis = min(1, x.rank - 1)
    if x.rank == 1:
        target = hlo.reshape(hlo.slice_axis(hlo.flatten(target), 0, 0, 1), [])
    target = target.to(hlo.INDEX)
    counts = target != ignored
    classes = x.shape[axis]
    hlo.check(lambda: ~counts | ((target >= 0) & (target < classes)), f"a target is out of range for {classes} classes")
    is_target = (hlo.iota(x.shape, axis) == hlo.unsqueeze(target, axis)) & hlo.unsqueeze(counts, axis)
    weight = counts.to(x.dtype) if weights is None else hlo.select(counts, hlo.take(hlo.flatten(weights), target, 0), 0)
    return axis, is_target, counts, weight


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward, widen="x weights")
def negative_log_likelihood(
    x: Value, target: Value, weights: Value | None, reduction: int, ignored: int
) -> list[Value]:
    axis, is_target, counts, weight = _targets(x, target, weights, ignored)
    losses = hlo.reduce_sum(hlo.select(is_target, -x, 0), [axis]) * weight
    # Eager raises for a target that is no class. In a module without checks, it should not pass unnoticed.
    target = hlo.reshape(target, counts.shape).to(hlo.INDEX)
    losses = hlo.select(counts & ((target < 0) | (target >= x.shape[axis])), math.nan, losses)
    if reduction == NONE and x.rank > 1:
        return [losses, hlo.full([], 0, x.dtype)]
    loss, total = (hlo.reduce_sum(each, range(each.rank)) for each in (losses, weight))
    return [loss / total if reduction == MEAN else loss, total]


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward, widen="grad x weights total")
def negative_log_likelihood_backward(
    grad: Value, x: Value, target: Value, weights: Value | None, reduction: int, ignored: int, total: Value
) -> Value:
    axis, is_target, _, weight = _targets(x, target, weights, ignored)
    if reduction != NONE or x.rank == 1:
        grad = hlo.reshape(grad, [])
    slope = -weight * (grad / hlo.reshape(total, []) if reduction == MEAN else grad)
    return hlo.select(is_target, hlo.unsqueeze(slope, axis), 0)
