"""Distances between the rows of matrices."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.registry import rule

aten = torch.ops.aten

MOST_ROWS_BY_DIFFERENCES = 25  # beyond which eager finds Euclidean distances by a matrix product


def _differences(x: Value, y: Value) -> Value:
    """Indexed by a row of `x`, a row of `y`, and a coordinate."""
    return hlo.unsqueeze(x, x.rank - 1) - hlo.unsqueeze(y, y.rank - 2)


@rule(aten._cdist_forward, widen="x y")
def cdist(x: Value, y: Value, p: float, compute_mode: int | None, *, out: TensorType) -> Value:
    """For static sizes, `torch.cdist` has made the choice already."""
    rows = x.shape[-2], y.shape[-2]
    if p != 2 or compute_mode or sizes.is_static(rows):
        return _by_differences(x, y, p)
    are_many = hlo.as_value(sizes.maximum(*rows) > MOST_ROWS_BY_DIFFERENCES, torch.bool)
    result = TensorType(out.shape, x.dtype)
    return hlo.cond(are_many, lambda: [_by_product(x, y)], lambda: [_by_differences(x, y, p)], [result])[0]


def _by_product(x: Value, y: Value) -> Value:
    columns = hlo.move_axis(y, -1, -2)
    xx, yy = hlo.reduce_sum(x * x, [x.rank - 1], True), hlo.reduce_sum(columns * columns, [y.rank - 2], True)
    return hlo.sqrt(hlo.maximum(xx + yy - 2 * hlo.matmul(x, columns), 0))


def _by_differences(x: Value, y: Value, p: float) -> Value:
    gaps = abs(_differences(x, y))
    last = [gaps.rank - 1]
    if p == math.inf:
        return hlo.maximum(hlo.reduce_max(gaps, last), 0)
    if p in (0, 1):
        return hlo.reduce_sum(gaps if p else hlo.minimum(hlo.ceil(gaps), 1), last)
    if p == 2:
        return hlo.sqrt(hlo.reduce_sum(gaps * gaps, last))
    return hlo.power(hlo.reduce_sum(hlo.power(gaps, p), last), 1 / p)


@rule(aten._cdist_backward, widen="gradient x y distances")
def cdist_backward(gradient: Value, x: Value, y: Value, p: float, distances: Value, *, out: TensorType) -> Value:
    """For an empty batch, torch gives the shape of `x` and not the broadcast one."""
    return hlo.full(out.shape, 0, x.dtype) if 0 in gradient.shape else _pulled_back(gradient, x, y, p, distances)


def _pulled_back(gradient: Value, x: Value, y: Value, p: float, distances: Value) -> Value:
    differences = _differences(x, y)
    gradient, distances = (hlo.unsqueeze(each, each.rank) for each in (gradient, distances))
    if p == math.inf:
        slopes = (abs(differences) == distances).to(x.dtype)
    else:
        slopes = hlo.power(abs(differences) / distances, p - 1) if p else hlo.full_like(differences, 0)
    slopes = hlo.select((differences == 0) | (distances == 0), 0, hlo.sign(differences) * slopes)
    return hlo.reduce_sum(gradient * slopes, [slopes.rank - 2])


def _pair_numbers(n: hlo.Size) -> Value:
    """For rows i < j, their place in the list of pairs. Elsewhere, a place past its end."""
    i, j = hlo.iota([n, n], 0), hlo.iota([n, n], 1)
    return hlo.select(i < j, i * (2 * n - i - 3) / 2 + j - 1, n * n)


@rule(aten.pdist, aten._pdist_forward, widen="x")
def pdist(x: Value, p: float, *, out: TensorType) -> Value:
    return hlo.scatter(hlo.full(out.shape, 0, x.dtype), [_pair_numbers(x.shape[0])], [0], _by_differences(x, x, p))


@rule(aten._pdist_backward, widen="gradient x distances")
def pdist_backward(gradient: Value, x: Value, p: float, distances: Value) -> Value:
    numbers = _pair_numbers(x.shape[0])
    numbers = hlo.minimum(numbers, hlo.transpose(numbers, [1, 0]))
    return _pulled_back(hlo.take(gradient, numbers, 0), x, x, p, hlo.take(distances, numbers, 0))
