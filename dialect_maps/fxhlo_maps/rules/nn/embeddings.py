"""Bags of embeddings, renormalised rows, and the gradients of every embedding."""

import math
from typing import Any, NamedTuple

import torch

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Size, TensorType, Value
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.indexing.gathering import checked, wrapped
from fxhlo_maps.rules.nn.spatial import add_at, along

aten = torch.ops.aten

SUM, MEAN, MAX = range(3)


@rule(aten.embedding_dense_backward, widen="grad")
def embedding_backward(grad: Value, ids: Value, rows: Size, padding_id: Size, by_frequency: bool) -> Value:
    ids = ids.to(hlo.INDEX)
    total = add_at(hlo.select(along(ids != padding_id, grad, 0), grad, 0), ids, 0, rows)
    if not by_frequency:
        return total
    counts = add_at(hlo.full_like(ids, 1), ids, 0, rows)
    return total / along(hlo.maximum(counts, 1).to(total.dtype), total, 0)


@rule(aten.embedding_renorm, widen="table")
def renormalized(table: Value, ids: Value, limit: float, order: float) -> Value:
    """A row that is named twice is written twice, with the same values."""
    ids = wrapped(hlo.flatten(ids), table.shape[0])
    rows = hlo.take(table, ids, 0)
    if math.isinf(order):
        norms = (hlo.reduce_max if order > 0 else hlo.reduce_min)(abs(rows), [1], keepdim=True)
    elif order == 0:
        norms = hlo.reduce_sum((rows != 0).to(rows.dtype), [1], keepdim=True)
    else:
        norms = hlo.power(hlo.reduce_sum(hlo.power(abs(rows), order), [1], keepdim=True), 1 / order)
    return hlo.scatter(table, [ids], [0], hlo.select(norms > limit, rows * (limit / (norms + 1e-7)), rows))


class Bags(NamedTuple):
    """Which of `count` bags each id belongs to, and whether it counts there."""

    count: Size  # type: ignore[assignment]  # hides tuple.count
    owner: Value
    used: Value

    @classmethod
    def of(cls, owner: Value, count: Size, ids: Value, padding_id: int | None) -> "Bags":
        return cls(count, hlo.minimum(owner, count - 1), ids != (-1 if padding_id is None else padding_id))

    def only_used(self, terms: Value, otherwise: hlo.Scalar = 0) -> Value:
        return hlo.select(along(self.used, terms, 0), terms, otherwise)

    def reduce(self, terms: Value, identity: hlo.Scalar = 0, combine: Any = hlo.add) -> Value:
        start = hlo.full((self.count, *terms.shape[1:]), identity, terms.dtype)
        return hlo.scatter(start, [self.owner], [0], self.only_used(terms, identity), combine=combine)

    def members(self) -> Value:
        return self.reduce(hlo.full_like(self.owner, 1))

    def averaged(self, totals: Value) -> Value:
        return totals / along(hlo.maximum(self.members(), 1).to(totals.dtype), totals, 0)


def _owners(offsets: Value, length: Size) -> Value:
    """For each id, the number of the last offset that is not past it."""
    offsets = offsets.to(hlo.INDEX)
    hlo.check(lambda: (offsets >= 0) & (offsets <= length), "an offset lies outside the ids")
    hlo.check(lambda: (offsets == 0) | (hlo.iota(offsets.shape, 0) > 0), "the first offset must be 0")
    starts = add_at(hlo.full_like(offsets, 1), offsets, 0, length + 1)
    return hlo.cumulative_sum(hlo.slice_axis(starts, 0, 0, length), 0) - 1


def _largest(bags: Bags, rows: Value, ids: Value) -> tuple[Value, Value]:
    """Each bag's maxima, and the ids that gave them. Eager keeps the first of equals, and a NaN only if it is first."""
    order, length = hlo.iota(rows.shape, 0), rows.shape[0]
    peaks = bags.reduce(hlo.select(hlo.is_nan(rows), -math.inf, rows), -math.inf, hlo.maximum)
    is_first = order == hlo.take(bags.reduce(order, length, hlo.minimum), bags.owner, 0)
    wins = (rows == hlo.take(peaks, bags.owner, 0)) | (is_first & hlo.is_nan(rows))
    winner = bags.reduce(hlo.select(wins, order, length), length, hlo.minimum)
    return hlo.take_along(hlo.pad_axis(rows, 0, 0, 0, 1), winner, 0), hlo.take(hlo.pad_axis(ids, 0, 0, 0, 1), winner, 0)


@rule(aten.embedding_bag.default, aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    table: Value,
    ids: Value,
    offsets: Value,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    includes_end: bool,
    padding_id: int | None = None,
    *,
    out: list[TensorType],
) -> list[Value]:
    """The results after the first serve the gradient, and their shapes depend on the kernel that eager picks."""
    if ids.rank != 1:
        raise UnsupportedError("the ids of embedding bags must be flat, as nn.functional.embedding_bag makes them")
    if padding_id is not None and hlo.sizes.known(padding_id < 0):
        padding_id = None
    owner = _owners(offsets, ids.shape[0])
    bags = Bags.of(owner, out[0].shape[0], ids, padding_id)
    # Eager's fast kernel needs offsets in order. It reads no id outside a bag, where the others add to the last bag.
    is_fast = mode != MAX and padding_id is None and table.dtype != torch.float64
    if is_fast:
        hlo.check(lambda: offsets >= hlo.pad_axis(offsets, 0, 0, 1, -1), "the offsets must not decrease")
    checked(hlo.select((owner >= 0) & (owner < bags.count), ids, 0) if is_fast else ids, table.shape[0])
    rows = hlo.widen(hlo.take(table, ids, 0))
    members = winners = hlo.full([bags.count], 0, hlo.INDEX) if mode == SUM else bags.members()  # as eager reports them
    if mode == MAX:
        result, winners = _largest(bags, rows, ids)
    else:
        if includes_end and is_fast:
            rows = hlo.select(along(owner < bags.count, rows, 0), rows, 0)
        result = bags.reduce(rows if weights is None else rows * along(weights.to(rows.dtype), rows, 0))
        result = bags.averaged(result) if mode == MEAN else result
    return [result.to(table.dtype), *map(_fitted, (bags.owner, members, winners), out[1:])]


@rule(aten.embedding_bag.padding_idx)
def embedding_bag_with_padding(table: Value, *rest: Any, out: list[TensorType]) -> list[Value]:
    """Here a negative padding id counts from the end. To the kernels it means that there is none."""
    ids, offsets, by_frequency, mode, sparse, weights, includes_end, padding_id = rest
    padding_id = None if padding_id is None else hlo.sizes.from_end(padding_id, table.shape[0])
    return embedding_bag(table, ids, offsets, by_frequency, mode, sparse, weights, includes_end, padding_id, out=out)


def _fitted(x: Value, kind: TensorType) -> Value:
    if x.rank != len(kind.shape):
        return hlo.full(kind.shape, 0, kind.dtype)
    return hlo.pad(x, 0, [0] * x.rank, [new - old for new, old in zip(kind.shape, x.shape)]).to(kind.dtype)


@rule(aten._embedding_bag_dense_backward, widen="grad weights")
def bag_backward(
    grad: Value,
    ids: Value,
    owner: Value,
    members: Value,
    winners: Value,
    rows: Size,
    by_frequency: bool,
    mode: int,
    weights: Value | None,
    padding_id: int,
) -> Value:
    bags = Bags.of(owner.to(hlo.INDEX), grad.shape[0], ids, padding_id)
    if mode == MAX:
        grad = hlo.select(along(bags.members() > 0, grad, 0), grad, 0)
        places = hlo.coordinates(hlo.slice_axis(winners, 0, 0, grad.shape[0]), 0)
        return hlo.scatter(hlo.full([rows, grad.shape[1]], 0, grad.dtype), places, [0, 1], grad, combine=hlo.add)
    if by_frequency:
        raise UnsupportedError("scale_grad_by_freq for embedding bags, where eager's CPU and GPU kernels disagree")
    shares = hlo.take(bags.averaged(grad) if mode == MEAN else grad, bags.owner, 0)
    return add_at(bags.only_used(shares if weights is None else shares * along(weights, shares, 0)), ids, 0, rows)


@rule(aten._embedding_bag_backward, widen="grad weights")
def bag_backward_from_offsets(
    grad: Value,
    ids: Value,
    offsets: Value,
    owner: Value,
    members: Value,
    winners: Value,
    rows: Size,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    padding_id: int,
) -> Value:
    if sparse:
        raise UnsupportedError("StableHLO has no sparse gradients: use sparse=False")
    owner = _owners(offsets, ids.shape[0])  # some kernels leave theirs empty
    return bag_backward(grad, ids, owner, members, winners, rows, by_frequency, mode, weights, padding_id)


@rule(aten._embedding_bag_per_sample_weights_backward, widen="grad table")
def bag_weights_backward(
    grad: Value, table: Value, ids: Value, offsets: Value, owner: Value, mode: int, padding_id: int
) -> Value:
    bags = Bags.of(_owners(offsets, ids.shape[0]), grad.shape[0], ids, padding_id)
    return bags.only_used(hlo.reduce_sum(hlo.take(grad, bags.owner, 0) * hlo.take(table, ids, 0), [1]))
