"""Diagonals and triangles of matrices."""

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.hlo import Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.indexing.gathering import true_positions, unravel
from fxhlo_maps.rules.shapes.slicing import agreed

aten = torch.ops.aten


def _along_diagonal(x: Value, offset: Size, axes: list[int], traced: Size) -> list[Value]:
    """The rows and the columns of a diagonal."""
    row, column = sizes.maximum(-offset, 0), sizes.maximum(offset, 0)
    length = sizes.minimum(sizes.plain(x.shape[axes[0]] - row), sizes.plain(x.shape[axes[1]] - column))
    steps = hlo.arange(agreed(sizes.maximum(length, 0), traced))
    return [steps if start == 0 else steps + start for start in (row, column)]


@rule(aten.diagonal, aten.diagonal_copy)
def diagonal(x: Value, offset: Size, first: Axis, second: Axis, *, out: TensorType) -> Value:
    return hlo.gather(x, _along_diagonal(x, offset, [first, second], out.shape[-1]), [first, second], at=x.rank - 2)


@rule(aten.diagonal_scatter, promote="new")
def diagonal_scatter(x: Value, new: Value, offset: Size, first: Axis, second: Axis) -> Value:
    positions = _along_diagonal(x, offset, [first, second], new.shape[-1])
    return hlo.scatter(x, positions, [first, second], new, at=x.rank - 2)


@rule(aten.diag_embed)
def diag_embed(x: Value, offset: Size, first: int, second: int, *, out: TensorType) -> Value:
    rank = x.rank + 1
    return diagonal_scatter(hlo.full(out.shape, 0, x.dtype), x, offset, first % rank, second % rank)


@rule(aten.diagonal_backward)
def diagonal_backward(gradient: Value, shape: list[Size], offset: Size, *axes: int, out: TensorType) -> Value:
    return diag_embed(gradient, offset, *axes, out=out)


def _above_diagonal(rows: Size, columns: Size) -> Value:
    """For each position in a matrix, how far it lies above the diagonal."""
    return hlo.iota([rows, columns], 1) - hlo.iota([rows, columns], 0)


@rule(aten.tril)
def tril(x: Value, diagonal: Size) -> Value:
    return hlo.select(_above_diagonal(*x.shape[-2:]) <= diagonal, x, 0)


@rule(aten.triu)
def triu(x: Value, diagonal: Size) -> Value:
    return hlo.select(_above_diagonal(*x.shape[-2:]) >= diagonal, x, 0)


def _listed(triangle: Value, out: TensorType) -> Value:
    return hlo.stack(unravel(true_positions(triangle, out.shape[1]), triangle.shape), 0).to(out.dtype)


@rule(aten.tril_indices)
def tril_indices(rows: Size, columns: Size, offset: Size, *, out: TensorType) -> Value:
    return _listed(_above_diagonal(rows, columns) <= offset, out)


@rule(aten.triu_indices)
def triu_indices(rows: Size, columns: Size, offset: Size, *, out: TensorType) -> Value:
    return _listed(_above_diagonal(rows, columns) >= offset, out)
