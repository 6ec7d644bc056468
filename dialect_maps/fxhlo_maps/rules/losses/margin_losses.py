"""The margin losses and their gradients. For a hinge, eager counts only terms above 0, so it also skips NaN."""

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Scalar, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.indexing.gathering import checked

aten = torch.ops.aten

NONE, MEAN, SUM = range(3)


@rule(aten.soft_margin_loss, promote="x target")
def soft_margin(x: Value, target: Value, reduction: int) -> Value:
    """Eager rounds after each step, and so overflows early in half precision."""
    terms = hlo.log1p(hlo.widen(hlo.exp(hlo.widen(-x * target)).to(x.dtype))).to(x.dtype)
    if reduction == NONE:
        return terms
    total = hlo.reduce_sum(hlo.widen(terms), range(terms.rank))
    return (total / terms.numel if reduction == MEAN else total).to(x.dtype)


def _rows(x: Value) -> Value:
    return hlo.reshape(x, [sizes.product(x.shape[:-1]), x.shape[-1] if x.rank else 1])


def _reduced(terms: Value, reduction: int, out: TensorType) -> Value:
    """The terms are [samples, classes, ...]."""
    total = hlo.reduce_sum(terms, range(1 if reduction == NONE else 0, terms.rank))
    return hlo.reshape(total / sizes.product(terms.shape[0 if reduction == MEAN else 1 : 2]), out.shape)


def _chained(grad: Value, slopes: Value, reduction: int, out: TensorType) -> Value:
    grad = hlo.reshape(grad, [grad.numel, 1])
    return hlo.reshape(grad * slopes / sizes.product(slopes.shape[0 if reduction == MEAN else 1 :]), out.shape)


def _violations(x: Value, target: Value, margin: Scalar, weights: Value | None) -> tuple[Value, Value, hlo.Operand]:
    """By how much each class comes too near the target, where the target is, and each sample's weight."""
    x = _rows(x)
    target = checked(hlo.reshape(target, [x.shape[0], 1]), x.shape[1])
    excess, is_target = margin - hlo.take_along(x, target, 1) + x, hlo.iota(x.shape, 1) == target
    weight = 1 if weights is None else hlo.take(hlo.flatten(weights), target, 0)
    return hlo.select((excess > 0) & ~is_target, excess, 0), is_target, weight


@rule(aten.multi_margin_loss, widen="x weights")
def multi_margin(
    x: Value, target: Value, power: int, margin: Scalar, weights: Value | None, reduction: int, *, out: TensorType
) -> Value:
    excess, _, weight = _violations(x, target, margin, weights)
    return _reduced((excess if power == 1 else excess * excess) * weight, reduction, out)


@rule(aten.multi_margin_loss_backward, widen="grad x weights")
def multi_margin_backward(
    grad: Value,
    x: Value,
    target: Value,
    power: int,
    margin: Scalar,
    weights: Value | None,
    reduction: int,
    *,
    out: TensorType,
) -> Value:
    excess, is_target, weight = _violations(x, target, margin, weights)
    slopes = (hlo.sign(excess) if power == 1 else 2 * excess) * weight
    return _chained(grad, hlo.select(is_target, -hlo.reduce_sum(slopes, [1], keepdim=True), slopes), reduction, out)


def _label_violations(x: Value, targets: Value) -> tuple[Value, Value]:
    """The excess of each class over each listed target, and which class that target is, as [samples, classes, list].

    A sample's list ends at its first negative entry.
    """
    x, targets = _rows(x), _rows(targets)
    hlo.check(lambda: (targets >= -1) & (targets < x.shape[1]), "a target is out of range")
    place = hlo.iota(x.shape, 1)
    listed = place < hlo.reduce_min(hlo.select(targets < 0, place, x.shape[1]), [1], keepdim=True)
    excess = hlo.unsqueeze(1 - hlo.take_along(x, hlo.maximum(targets, 0), 1), 1) + hlo.unsqueeze(x, 2)
    names = hlo.unsqueeze(hlo.select(listed, targets, -1), 1) == hlo.unsqueeze(place, 2)
    counts = (excess > 0) & hlo.unsqueeze(listed, 1) & ~hlo.reduce_any(names, [2], keepdim=True)
    return hlo.select(counts, excess, 0), names


@rule(aten.multilabel_margin_loss, widen="x")
def multilabel_margin(x: Value, targets: Value, reduction: int, *, out: TensorType) -> Value:
    return _reduced(_label_violations(x, targets)[0], reduction, out)


@rule(aten.multilabel_margin_loss_forward, widen="x")
def multilabel_margin_with_mask(x: Value, targets: Value, reduction: int, *, out: list[TensorType]) -> list[Value]:
    excess, names = _label_violations(x, targets)
    return [_reduced(excess, reduction, out[0]), hlo.reshape(hlo.reduce_any(names, [2]), out[1].shape).to(x.dtype)]


@rule(aten.multilabel_margin_loss_backward, widen="grad x")
def multilabel_margin_backward(
    grad: Value, x: Value, targets: Value, reduction: int, is_target: Value, *, out: TensorType
) -> Value:
    excess, names = _label_violations(x, targets)
    active = hlo.sign(excess)
    slopes = hlo.reduce_sum(active - hlo.select(names, hlo.reduce_sum(active, [1], keepdim=True), 0), [2])
    return _chained(grad, slopes, reduction, out)
