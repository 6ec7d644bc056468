"""The ops that only move elements, each in terms of the others."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fxhlo.transforms import editing
from fxhlo.transforms.legalizing.table import rewrite
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.hlo.builder import array_attribute, emit

_FEW = 8


def _shape(operation: Any) -> list[int]:
    return operation.result.type.shape


@rewrite("transpose")
def transpose_by_reshaping(operation: Any, x: Value) -> Value | None:
    order = [axis for axis in operation.attributes["permutation"] if x.shape[axis] != 1]
    return hlo.reshape(x, _shape(operation)) if order == sorted(order) else None


@rewrite("transpose")
def transpose_by_broadcasting(operation: Any, x: Value) -> Value:
    axes = array_attribute(np.argsort([*operation.attributes["permutation"]]))
    return emit("broadcast_in_dim", [x], TensorType(tuple(_shape(operation)), x.dtype), broadcast_dimensions=axes)


@rewrite("reshape")
def reshape_by_broadcasting(operation: Any, x: Value) -> Value | None:
    """If it only adds axes of size 1."""
    shape = _shape(operation)
    remaining = iter(range(len(shape)))
    axes = [next((axis for axis in remaining if shape[axis] == size), -1) for size in x.shape]
    return None if -1 in axes else hlo.broadcast_in_dim(x, shape, axes)


@rewrite("broadcast_in_dim")
def broadcast(operation: Any, x: Value) -> Value:
    """By doubling."""
    shape, axes = _shape(operation), [*operation.attributes["broadcast_dimensions"]]
    placed = [x.shape[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape))]
    x = hlo.reshape(hlo.transpose(x, np.argsort(axes).tolist()), placed)
    for axis, size in enumerate(shape):
        while (length := x.shape[axis]) < size:
            x = hlo.concatenate([x, hlo.slice_axis(x, axis, 0, min(length, size - length))], axis)
    return x


@rewrite("reverse")
def reverse(operation: Any, x: Value) -> Value:
    for axis in operation.attributes["dimensions"]:
        x = _reversed(x, axis)
    return x


def _reversed(x: Value, axis: int) -> Value:
    """A long axis is cut into a few rows, which change places and are then reversed all at once."""
    before, length, after = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if length <= _FEW:
        return hlo.concatenate([hlo.slice_axis(x, axis, at, 1) for at in reversed(range(length))], axis)
    spare = -length % _FEW
    padded = hlo.concatenate([hlo.slice_axis(x, axis, 0, spare), x], axis)
    rows = _reversed(hlo.reshape(padded, [before, _FEW, (length + spare) // _FEW * after]), 1)
    rows = _reversed(hlo.reshape(rows, [before * _FEW, (length + spare) // _FEW, after]), 1)
    return hlo.slice_axis(hlo.reshape(rows, padded.shape), axis, 0, length)


@rewrite("pad")
def pad(operation: Any, x: Value, fill: Value) -> Value:
    def filled(like: Value, axis: int, length: int) -> Value:
        return hlo.full(hlo.replaced(like.shape, axis, max(length, 0)), fill, like.dtype)

    if 0 in x.shape:
        return hlo.full(_shape(operation), fill, x.dtype)
    amounts = (operation.attributes[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding"))
    for axis, (low, high, gap, size) in enumerate(zip(*amounts, _shape(operation))):
        if gap:
            column, length = hlo.unsqueeze(x, axis + 1), x.shape[axis] * (gap + 1)
            spread = hlo.concatenate([column, filled(column, axis + 1, gap)], axis + 1)
            x = hlo.slice_axis(hlo.reshape(spread, hlo.replaced(x.shape, axis, length)), axis, 0, length - gap)
        x = hlo.concatenate([filled(x, axis, low), x, filled(x, axis, high)], axis)
        x = hlo.slice_axis(x, axis, max(-low, 0), size)
    return x


@rewrite("concatenate")
def concatenate_by_padding(operation: Any, *parts: Value) -> Value:
    axis, shape = operation.attributes["dimension"].value, _shape(operation)
    whole, start = hlo.pad_axis(parts[0], 0, axis, 0, shape[axis] - parts[0].shape[axis]), parts[0].shape[axis]
    for part in parts[1:]:
        padded = hlo.pad_axis(part, 0, axis, start, shape[axis] - start - part.shape[axis])
        whole, start = hlo.select(hlo.iota(shape, axis, torch.int32) < start, whole, padded), start + part.shape[axis]
    return whole


@rewrite("concatenate")
def concatenate_by_writing(operation: Any, *parts: Value) -> Value:
    axis, whole, start = operation.attributes["dimension"].value, hlo.full(_shape(operation), 0, parts[0].dtype), 0
    for part in parts:
        starts = [hlo.as_value(start * (other == axis), torch.int32) for other in range(part.rank)]
        whole, start = emit("dynamic_update_slice", [whole, part, *starts], whole.type), start + part.shape[axis]
    return whole


def _bounds(operation: Any) -> Any:
    """The axis, the start, the length and the stride."""
    given = operation.attributes
    return zip(range(operation.result.type.rank), given["start_indices"], _shape(operation), given["strides"])


@rewrite("slice")
def slice_by_dynamic_slice(operation: Any, x: Value) -> Value | None:
    if any(stride != 1 for stride in operation.attributes["strides"]):
        return None
    starts = [hlo.as_value(start, torch.int32) for start in operation.attributes["start_indices"]]
    result = TensorType(tuple(_shape(operation)), x.dtype)
    return emit("dynamic_slice", [x, *starts], result, slice_sizes=array_attribute(result.shape))


@rewrite("slice")
def slice_by_padding(operation: Any, x: Value) -> Value:
    for axis, start, length, stride in _bounds(operation):
        x = hlo.pad_axis(x, 0, axis, -start, start + length * stride - x.shape[axis])
        if stride > 1:
            rows = hlo.reshape(x, hlo.replaced(x.shape, axis, length, stride))
            x = hlo.squeeze(hlo.pad_axis(rows, 0, axis + 1, 0, 1 - stride), [axis + 1])
    return x


@rewrite("slice")
def slice_by_gathering(operation: Any, x: Value) -> Value:
    for axis, start, length, stride in _bounds(operation):
        if length != x.shape[axis]:
            x = hlo.take(x, hlo.arange(length, torch.int32) * stride + start, axis)
    return x


def _clamped(start: Value, last: int) -> Value:
    return hlo.clamp(start.to(torch.int32) if start.dtype.itemsize < 4 else start, 0, last)


@rewrite("dynamic_slice")
def dynamic_slice(operation: Any, x: Value, *starts: Value) -> Value:
    """Moves by half the greatest start or not at all, then by a quarter, and so on."""
    for axis, (start, length) in enumerate(zip(starts, _shape(operation))):
        start = _clamped(start, x.shape[axis] - length)
        while room := x.shape[axis] - length:
            step = (room + 1) // 2
            moved, kept = (hlo.slice_axis(x, axis, first, x.shape[axis] - step) for first in (step, 0))
            x, start = hlo.select(start >= step, moved, kept), hlo.select(start >= step, start - step, start)
    return x


@rewrite("dynamic_update_slice")
def dynamic_update_slice(operation: Any, x: Value, update: Value, *starts: Value) -> Value:
    """The update grows to the operand's size, by the steps of `dynamic_slice` in reverse."""
    if 0 in update.shape:
        return x
    is_written = hlo.as_value(True, torch.bool)
    for axis, (start, length, size) in enumerate(zip(starts, update.shape, x.shape)):
        if length == size:
            continue
        start = _clamped(start, size - length)
        positions = hlo.iota([size, *[1] * (x.rank - axis - 1)], 0, start.dtype)
        is_written &= (positions >= start) & (positions < start + length)
        moves, room = [], 0 if length == 1 else size - length  # a single row is simply broadcast
        while room:
            step = (room + 1) // 2
            moves.append((step, start >= step))
            start, room = hlo.select(start >= step, start - step, start), room - step
        for step, is_moved in reversed(moves):
            moved, kept = hlo.pad_axis(update, 0, axis, step, 0), hlo.pad_axis(update, 0, axis, 0, step)
            update = hlo.select(is_moved, moved, kept)
    return hlo.select(is_written, update, x)


@rewrite("get_dimension_size", hlo.DTYPES)
def dimension_size(operation: Any, x: Value) -> Value:
    return hlo.as_value(x.shape[operation.attributes["dimension"].value], editing.dtype_of(operation.result))


def grouped(x: Value, groups: Sequence[Sequence[int]]) -> Value:
    """With one axis for each group of axes."""
    order = [axis for group in groups for axis in group]
    return hlo.reshape(hlo.transpose(x, order), [math.prod(x.shape[axis] for axis in group) for group in groups])


def ungrouped(x: Value, groups: Sequence[Sequence[int]], shape: hlo.Shape) -> Value:
    order = [axis for group in groups for axis in group]
    return hlo.transpose(hlo.reshape(x, [shape[axis] for axis in order]), np.argsort(order).tolist())
