"""Cutting tensors along an axis, and joining them."""

import itertools
from typing import Any

import sympy
import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axes, Axis
from fxhlo_maps.hlo import Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule

aten, prims = torch.ops.aten, torch.ops.prims

_TO_THE_END = 2**62  # torch writes an open end as the largest int64


def _span(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The first position and the length of a Python slice."""

    def clamped(bound: Size) -> Size:
        if sizes.known(bound >= 0):
            return 0 if bound == 0 else size if sizes.known(bound >= _TO_THE_END) else sizes.minimum(bound, size)
        return sizes.minimum(sizes.maximum(sizes.from_end(bound, size), 0), size)

    if isinstance(step, int):
        hlo.require(step <= _TO_THE_END, "eager's own arithmetic overflows for a step beyond 2**62")
    first, last = clamped(start or 0), size if end is None else clamped(end)
    return first, sizes.ceil_divide(last if first == 0 else sizes.maximum(sizes.plain(last - first), 0), step)


def agreed(length: Size, traced: Size) -> Size:
    """Torch's simpler expression for a slice's length. It takes sizes to be at least 2, so each call checks it."""
    if not hlo.is_defined(traced):
        return length
    hlo.require(sizes.equal(length, traced), reason := f"a slice was traced with the length {traced}")
    if isinstance(traced, sympy.Add):
        hlo.require_at_least(traced, 0, reason)
    return traced


@rule(aten.slice.Tensor, aten.slice_copy)
def slice_axis(x: Value, axis: Axis, start: Size | None, end: Size | None, step: Size, *, out: TensorType) -> Value:
    first, length = _span(x.shape[axis], start, end, step)
    return hlo.slice_axis(x, axis, first, agreed(length, out.shape[axis]), step)


@rule(aten.slice_scatter, promote="new")
def slice_scatter(x: Value, new: Value, axis: Axis, start: Size | None, end: Size | None, step: Size) -> Value:
    first, length = _span(x.shape[axis], start, end, step)
    if agreed(length, new.shape[axis]) == 0:
        return x
    if step != 1:
        return hlo.scatter(x, [hlo.arange(new.shape[axis]) * step + first], [axis], new, at=axis)
    return new if new.shape == x.shape else hlo.update_slice(x, new, axis, first)


def _position(index: Size, size: Size, count: Size = 1) -> Size:
    position = sizes.from_end(index, size)
    for room in (position, size - position - count):
        hlo.require_at_least(room, 0, f"the index {index} must lie inside an axis of size {size}")
    return position


@rule(aten.select.int, aten.select_copy)
def select(x: Value, axis: Axis, index: Size) -> Value:
    return hlo.select_index(x, axis, _position(index, x.shape[axis]))


@rule(aten.select_scatter, promote="new")
def select_scatter(x: Value, new: Value, axis: Axis, index: Size) -> Value:
    return hlo.update_slice(x, hlo.unsqueeze(new, axis), axis, _position(index, x.shape[axis]))


@rule(aten.narrow.default, aten.narrow_copy)
def narrow(x: Value, axis: Axis, start: Size, length: Size) -> Value:
    return hlo.slice_axis(x, axis, _position(start, x.shape[axis], length), length)


@rule(aten.split_with_sizes, aten.split, aten.chunk, aten.unsafe_split, aten.unsafe_split_with_sizes)
@rule(aten.split_with_sizes_copy, aten.split_copy, aten.unsafe_chunk)
def split(x: Value, lengths: Any, axis: Axis, *, out: list[TensorType]) -> list[Value]:
    pieces = [piece.shape[axis] for piece in out]
    starts = [sizes.plain(start) for start in itertools.accumulate(pieces, initial=0)]
    hlo.require(sizes.equal(starts[-1], x.shape[axis]), "the pieces of a split must add up to the whole")
    return [hlo.slice_axis(x, axis, start, length) for start, length in zip(starts, pieces)]


@rule(aten.unbind.int, aten.unbind_copy)
def unbind(x: Value, axis: Axis, *, out: list[TensorType]) -> list[Value]:
    hlo.require(sizes.equal(x.shape[axis], len(out)), "unbind gives a fixed number of tensors")
    return [hlo.select_index(x, axis, index) for index in range(len(out))]


@rule(aten.cat.default, prims.cat, promote="tensors")
def cat(tensors: list[Value], axis: int, *, out: TensorType) -> Value:
    rank = len(out.shape)
    # Torch lets an empty vector stand beside tensors of any rank.
    return hlo.concatenate([x for x in tensors if x.rank == rank], axis % rank)


@rule(aten.stack, promote="tensors")
def stack(tensors: list[Value], axis: int) -> Value:
    return hlo.stack(tensors, axis % (tensors[0].rank + 1))


@rule(aten.slice_backward)
def slice_backward(gradient: Value, shape: list[Size], axis: Axis, *bounds: Size) -> Value:
    return slice_scatter(hlo.full(shape, 0, gradient.dtype), gradient, axis, *bounds)


@rule(aten.select_backward)
def select_backward(gradient: Value, shape: list[Size], axis: int, index: Size) -> Value:
    return select_scatter(hlo.full(shape, 0, gradient.dtype), gradient, axis % len(shape), index)


@rule(aten.roll)
def roll(x: Value, shifts: list[Size], axes: Axes) -> Value:
    if not axes:
        return hlo.reshape(roll(hlo.flatten(x), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        start = sizes.modulo(-shift, sizes.maximum(size, 1))
        if sizes.is_static((start, size)):
            x = hlo.concatenate([hlo.slice_axis(x, axis, start, size - start), hlo.slice_axis(x, axis, 0, start)], axis)
        else:
            length = hlo.maximum(hlo.as_value(size, hlo.INDEX), 1)  # sympy takes a dynamic size to be positive
            x = hlo.take(x, hlo.remainder(hlo.remainder(hlo.arange(size) - shift, length) + length, length), axis)
    return x


def _windows(count: Size, size: Size, step: Size) -> Value:
    return hlo.iota([count, size], 0) * step + hlo.iota([count, size], 1)


@rule(aten.unfold, aten.unfold_copy)
def unfold(x: Value, axis: Axis, size: Size, step: Size, *, out: TensorType) -> Value:
    hlo.require(size <= x.shape[axis], f"a window of {size} elements must fit its axis")
    count = out.shape[axis] if len(out.shape) > 1 else 1
    return hlo.move_axis(hlo.take(x, _windows(count, size, step), axis), axis + 1, -1)


@rule(aten.unfold_backward, widen="gradient")
def unfold_backward(gradient: Value, shape: list[Size], axis: int, size: Size, step: Size) -> Value:
    if not shape:
        return hlo.reduce_sum(gradient, range(gradient.rank))
    axis %= len(shape)
    windows, zeros = _windows(gradient.shape[axis], size, step), hlo.full(shape, 0, gradient.dtype)
    return hlo.scatter(zeros, [windows], [axis], hlo.move_axis(gradient, -1, axis + 1), axis, hlo.add)
