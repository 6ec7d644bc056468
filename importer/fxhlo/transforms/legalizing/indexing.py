"""`gather` and `scatter`, by comparing each index with each position.

Both are first brought to one form: `[batch, rows, width]` for the operand, and `[batch, points]` for the row numbers.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fxhlo.transforms import editing, geometry
from fxhlo.transforms.folding import arrays
from fxhlo.transforms.folding.evaluation import known, placed
from fxhlo.transforms.legalizing.reductions import halved
from fxhlo.transforms.legalizing.shapes import grouped, ungrouped
from fxhlo.transforms.legalizing.table import NUMBER, pieces, rewrite
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

_FEW_RUNS = 32
_FEW_TERMS = 2**20  # from here on, wide rows are better picked by a matrix product
_WIDE = 4
Step = Callable[..., Value | None]


class _Rows:
    """`shape` is that of a gather's result or a scatter's updates. A point that a scatter drops has the row -1."""

    def __init__(self, operation: Any, x: Value, indices: Value, shape: hlo.Shape) -> None:
        addresses, self.shape, clamps = geometry.addresses(operation), shape, operation.name == "stablehlo.gather"
        dtype = indices.dtype if indices.dtype.itemsize >= 4 and indices.dtype.is_signed else torch.int32
        # An axis of the operand either runs along one of the other side's, or has a position for each element there.
        along = {axis: source for axis, source in addresses.following.items() if shape[source] == x.shape[axis]}
        positions = {axis: self._range(addresses.following.get(axis), dtype) for axis in range(x.rank)}
        for component, axis in enumerate(addresses.indexed):
            start, numbers = _component(indices, addresses, component, len(shape))
            length = shape[addresses.following[axis]] if axis in addresses.following else 1
            source = _counted_axis(numbers, shape, x.shape[axis]) if length == 1 else None
            if source is not None and source not in along.values():
                along[axis] = source
            elif not (clamps and axis in along):
                along.pop(axis, None)
                start = _narrowed(start, x.shape[axis], dtype)
                positions[axis] += hlo.clamp(start, 0, x.shape[axis] - length) if clamps else start
        chosen = [axis for axis in range(x.rank) if axis not in along]
        row, is_inside = self._range(None, dtype), hlo.as_value(True, torch.bool)
        for axis in chosen:
            row = row * x.shape[axis] + positions[axis]
            is_inside &= (positions[axis] >= 0) & (positions[axis] < x.shape[axis])
        row = row if clamps else hlo.select(is_inside, row, -1)
        batch = [axis for axis in sorted(along) if row.shape[along[axis]] > 1]
        width = [axis for axis in sorted(along) if axis not in batch]
        points = [axis for axis in range(len(shape)) if axis not in along.values()]
        self.inner = batch, chosen, width
        self.outer = [along[axis] for axis in batch], points, [along[axis] for axis in width]
        row = hlo.broadcast_to(row, [1 if axis in self.outer[2] else size for axis, size in enumerate(shape)])
        self.row = hlo.squeeze(grouped(row, self.outer), [2])

    def _range(self, axis: int | None, dtype: torch.dtype) -> Value:
        shape = [size if other == axis else 1 for other, size in enumerate(self.shape)]
        return hlo.full(shape, 0, dtype) if axis is None else hlo.iota(shape, axis, dtype)


def _narrowed(start: Value, size: int, dtype: torch.dtype) -> Value:
    """A large unsigned index stays out of range."""
    return (hlo.minimum(start, size) if start.dtype != dtype and start.dtype.itemsize >= 4 else start).to(dtype)


def _component(indices: Value, addresses: geometry.Addresses, at: int, rank: int) -> tuple[Value, np.ndarray | None]:
    """One component of the indices on the axes of the points, and its numbers if they are known."""
    axis, source = addresses.vector_axis, editing.producer(indices.handle)
    if axis == indices.rank:
        start, numbers = indices, known(indices.handle)
    else:
        is_stack = source and source.name == "stablehlo.concatenate" and source.attributes["dimension"].value == axis
        if is_stack and [each.type.shape[axis] for each in source.operands] == [1] * indices.shape[axis]:
            indices, at = editing.value(source.operands[at]), 0
        start, numbers = hlo.select_index(indices, axis, at), known(indices.handle)
        numbers = None if numbers is None else np.moveaxis(numbers, axis, 0)[at, ...]
    shape = [start.shape[addresses.points.index(other)] if other in addresses.points else 1 for other in range(rank)]
    return hlo.reshape(start, shape), None if numbers is None else placed(numbers, addresses.points, rank)


def _counted_axis(numbers: np.ndarray | None, shape: hlo.Shape, size: int) -> int | None:
    """The axis along which these indices count through all positions, as those of `torch.gather` do."""
    if numbers is None or (few := arrays.without_repeats(numbers)).size != size or size not in few.shape:
        return None
    axis = few.shape.index(size)
    return axis if shape[axis] == size and (few.ravel() == np.arange(size)).all() else None


def _hits(row: Value, start: int, count: int) -> Value:
    """`[batch, points, count]`: whether a point has this row."""
    return hlo.unsqueeze(row, 2) == hlo.arange(count, row.dtype) + start


def _are_wide(x: Value, row: Value) -> bool:
    return x.dtype in NUMBER and x.shape[2] >= _WIDE and x.numel * row.shape[1] > _FEW_TERMS


def _by_slices(x: Value, row: Value) -> Value | None:
    """For known rows that lie in a few runs, as those of a reflection do."""
    numbers = known(row.handle, depth=40)
    if numbers is None or len(numbers) > 1:
        return None
    runs = np.split(numbers[0], np.flatnonzero(np.diff(numbers[0]) != 1) + 1)
    if len(runs) > _FEW_RUNS:
        return None
    return hlo.concatenate([hlo.slice_axis(x, 1, int(run[0]), len(run)) for run in runs], 1)


def _by_multiplying(x: Value, row: Value) -> Value | None:
    """A product with ones and zeros would spread a NaN or an infinity, and lose -0.0. So those go as codes."""
    if not _are_wide(x, row):
        return None
    wide, numbers = hlo.widen(x) if x.dtype.itemsize == 1 else x, known(x.handle)
    is_plain = not x.dtype.is_floating_point or (
        numbers is not None and np.isfinite(numbers).all() and not np.signbit(numbers[numbers == 0]).any()
    )
    parts = []
    for start, count in pieces(x.shape[1], x.shape[0] * max(x.shape[2], row.shape[1])):
        rows, ones = hlo.slice_axis(wide, 1, start, count), _hits(row, start, count).to(wide.dtype)
        parts.append([_product(ones, each, 2) for each in ([rows] if is_plain else _coded(rows))])
    picked, *codes = (functools.reduce(hlo.add, each) for each in zip(*parts))
    return (_decoded(picked, *codes) if codes else picked).to(x.dtype)


def _coded(x: Value) -> list[Value]:
    """Its finite part, and 0 for a positive number, 1 for a negative one, 2 for -inf, 3 for inf and 4 for NaN."""
    code = functools.partial(hlo.as_value, dtype=x.dtype)
    below = hlo.select(x > -math.inf, hlo.select(1 / x < 0, code(1), 0), 2)
    codes = hlo.select(x < math.inf, below, hlo.select(x == x, code(3), 4))
    return [hlo.select(codes < 2, x, 0), codes]


def _decoded(finite: Value, codes: Value) -> Value:
    x = hlo.select((codes == 1) & (finite == 0), -0.0, finite)
    for code, number in enumerate((-math.inf, math.inf, math.nan), 2):
        x = hlo.select(codes == code, number, x)
    return x


def _product(ones: Value, rows: Value, axis: int) -> Value:
    if ones.shape[0] > 1:
        return hlo.dot_general(ones, rows, ([axis], [1]), ([0], [0]))
    return hlo.unsqueeze(hlo.dot_general(hlo.squeeze(ones, [0]), hlo.squeeze(rows, [0]), ([axis - 1], [0])), 0)


def _by_selecting(x: Value, row: Value) -> Value:
    """The greatest of one element and of many that are least. Unlike a sum, that keeps -0.0."""
    wide, parts = hlo.widen(x) if x.dtype.itemsize == 1 else x, []
    for start, count in pieces(x.shape[1], row.numel * x.shape[2]):
        rows = hlo.unsqueeze(hlo.slice_axis(wide, 1, start, count), 1)
        chosen = hlo.select(hlo.unsqueeze(_hits(row, start, count), 3), rows, hlo.lowest(wide.dtype))
        parts.append(hlo.reduce_max(chosen, [2]))
    return functools.reduce(hlo.maximum, parts).to(x.dtype)


def _gather(pick: Step, operation: Any, x: Value, indices: Value) -> Value | None:
    rows = _Rows(operation, x, indices, tuple(operation.result.type.shape))
    picked = pick(grouped(x, rows.inner), rows.row)
    return None if picked is None else ungrouped(picked, rows.outer, rows.shape)


for _step in (_by_slices, _by_multiplying, _by_selecting):
    rewrite("gather")(functools.partial(_gather, _step))


def _replaced(operation: Any, x: Value, row: Value, updates: Value) -> Value | None:
    """Each row takes the last update that it has."""
    block = operation.regions[0].blocks[0]
    if block.operations[-1].operands[0] != block.arguments[1]:
        return None
    lasts = [
        hlo.reduce_max(hlo.select(_hits(row, *piece), hlo.iota([1, row.shape[1], 1], 1, row.dtype), -1), [1])
        for piece in pieces(x.shape[1], row.numel)
    ]
    last = hlo.concatenate(lasts, 1)
    taken = hlo.gather(updates, [hlo.iota(last.shape, 0, last.dtype), last], [0, 1])
    return hlo.select(hlo.unsqueeze(last >= 0, 2), taken, x)


def _summed(operation: Any, x: Value, row: Value, updates: Value) -> Value | None:
    """By matrix products, which also count the updates that are not finite, and those that are not -0.0."""
    if not (editing.folds_by(operation, "add") and _are_wide(x, row)):
        return None
    updates, parts = hlo.widen(updates), []
    for piece in pieces(x.shape[1], x.shape[0] * max(x.shape[2], row.shape[1])):
        total = functools.partial(_product, _hits(row, *piece).to(updates.dtype), axis=1)
        if not x.dtype.is_floating_point:
            parts.append(total(updates))
            continue
        kinds = ~(updates < math.inf), ~(updates > -math.inf), (updates != 0) | (1 / updates > 0)
        rises, falls, counts = (total(kind.to(updates.dtype)) > 0 for kind in kinds)
        part = hlo.select(counts, total(hlo.select(kinds[0] | kinds[1], 0, updates)), -0.0)
        parts.append(hlo.select(rises, math.inf, part) + hlo.select(falls, -math.inf, hlo.full_like(part, -0.0)))
    return (hlo.widen(x) + hlo.concatenate(parts, 1)).to(x.dtype)


def _combined(operation: Any, x: Value, row: Value, updates: Value) -> Value:
    """For any body. Each value goes with whether there is one."""

    def combine(a: list[Value], b: list[Value]) -> list[Value]:
        (both,) = editing.lifted(operation.regions[0], a[1], b[1])
        return [a[0] | b[0], hlo.select(a[0] & b[0], both, hlo.select(a[0], a[1], b[1]))]

    parts, terms = [], hlo.unsqueeze(updates, 2)
    for start, count in pieces(x.shape[1], updates.numel):
        old, is_hit = hlo.slice_axis(x, 1, start, count), hlo.unsqueeze(_hits(row, start, count), 3)
        if editing.folds_by(operation, "add") and x.dtype in NUMBER:
            new = [hlo.reduce_any(is_hit, [1]), hlo.reduce_sum(hlo.select(is_hit, terms, 0), [1])]
            if x.dtype.is_floating_point:  # a sum starts from 0.0, and so cannot be -0.0
                new[0] = hlo.reduce_any(is_hit & ((terms != 0) | (1 / terms > 0)), [1])
        else:
            new = [hlo.squeeze(each, [1]) for each in halved(hlo.broadcast_together(is_hit, terms), 1, combine)]
        parts.append(combine([hlo.as_value(True, torch.bool), old], new)[1])
    return hlo.concatenate(parts, 1)


def _scatter(write: Step, operation: Any, x: Value, *others: Value) -> Value | None:
    if len(others) != 2:
        return None
    indices, updates = others
    if 0 in updates.shape:
        return x
    rows = _Rows(operation, x, indices, updates.shape)
    written = write(operation, grouped(x, rows.inner), rows.row, grouped(updates, rows.outer))
    return None if written is None else ungrouped(written, rows.inner, x.shape)


for _write in (_replaced, _summed, _combined):
    rewrite("scatter", hlo.DTYPES)(functools.partial(_scatter, _write))
