"""Reading and writing at positions that tensors give."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.hlo import Size, Value
from fxhlo_maps.registry import rule

aten = torch.ops.aten


def checked(index: Value, size: Size) -> Value:
    hlo.check(lambda: (index >= 0) & (index < size), f"an index is out of range for an axis of size {size}")
    return index


def wrapped(index: Value, size: Size) -> Value:
    """Count negative indices from the end."""
    index = index.to(hlo.INDEX)
    return checked(hlo.select(index < 0, index + size, index), size)


@rule(aten.embedding)
def embedding(table: Value, ids: Value, *for_gradients: Any) -> Value:
    return hlo.take(table, checked(ids, table.shape[0]), 0)


@rule(aten.index_select)
def index_select(x: Value, axis: Axis, index: Value) -> Value:
    return hlo.take(x, checked(hlo.flatten(index), x.shape[axis]), axis)


@rule(aten.gather)
def gather(x: Value, axis: Axis, index: Value, *, sparse_grad: bool) -> Value:
    return hlo.take_along(x, checked(index, x.shape[axis]), axis)


def _advanced(x: Value, indices: list[Value | None]) -> tuple[list[Value], list[int], int]:
    """The indices, the axes that they index, and where their own axes go: in place if adjacent, else first."""
    given = {axis: wrapped(index, x.shape[axis]) for axis, index in enumerate(indices) if index is not None}
    axes = list(given)
    return list(given.values()), axes, axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _has_mask(indices: list[Value | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


@rule(aten.index.Tensor, aten._unsafe_index)
def index(x: Value, indices: list[Value | None]) -> Value:
    return NotImplemented if _has_mask(indices) else hlo.gather(x, *_advanced(x, indices))


@rule(aten.index_put, aten._unsafe_index_put, promote="new")
def index_put(x: Value, indices: list[Value | None], new: Value, accumulate: bool) -> Value:
    if _has_mask(indices):
        return NotImplemented
    positions, axes, at = _advanced(x, indices)
    return hlo.scatter(x, positions, axes, new, at, hlo.add if accumulate else lambda old, new: new)
