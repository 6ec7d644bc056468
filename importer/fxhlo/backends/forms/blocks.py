"""Computes a large matrix that is only folded, such as attention's scores, a block of rows at a time.

So memory is linear in the length. It works on the ops themselves, and so serves gradients and attention that a model
spells out. Where a mask hides the last columns of a whole block, as a causal one does, they are left out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxhlo.backends.forms.block_axes import Roles, axis_of
from fxhlo.backends.forms.block_plans import Plan, elements, identity_of, is_large_product
from fxhlo.transforms import editing
from fxhlo.transforms.editing import producer
from fxhlo.transforms.modules import operations_in
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.hlo.builder import current

_ELEMENTS, _FEWEST_ROWS, _MOST_ROWS = 2**23, 64, 256  # of a block
_WIDTHS = 8  # a block takes so many eighths of the columns, and each width is compiled


def split_into_blocks(module: Any) -> None:
    with editing.editing(module):
        for product in [*filter(is_large_product, operations_in(module.operation, "stablehlo.dot_general"))]:
            while (plan := Plan(product)).folds:
                height = min(max(int(_ELEMENTS * plan.rows // elements(product.result)), _FEWEST_ROWS), _MOST_ROWS)
                if plan.rows < 2 * height:
                    break
                _replace(plan, 1 << height.bit_length() - 1)


def _replace(plan: Plan, height: int) -> None:
    """The loop takes the place of the last fold, and what needs the earlier ones moves after it."""
    *_, last = plan.folds
    earlier = [op for op in plan.dependent if op.is_before_in_block(last)]
    with editing.before(last):
        results = _loop(plan, height)
    for op in earlier:
        op.move_before(last)
    for op, result in zip(plan.folds, results):
        editing.replace(op, [result.handle])


def _loop(plan: Plan, height: int) -> list[Value]:
    count, rest = divmod(plan.rows, height)
    masks, is_finite = list(plan.masks()), _all_finite(plan)

    def step(start: Value, length: int, totals: Sequence[Value], may_skip: bool) -> list[Value]:
        def folded(columns: int) -> list[Value]:
            return _Block(plan, start, length, columns).folds()

        if may_skip:
            whole = _Block(plan, start, length, plan.columns)
            needed = functools.reduce(hlo.minimum, [whole.columns_kept(*mask) for mask in masks])
            widths = sorted({-(-plan.columns * share // _WIDTHS) for share in range(1, _WIDTHS + 1)})
            parts = _narrowest(hlo.select(is_finite, needed, plan.columns), widths, folded, whole.types())
            if any(axis_of(roles[-1], "column") is not None for roles in plan.folds.values()):
                # The softmax of a row that is hidden whole is NaN in every column.
                parts = hlo.cond(
                    _has_nan(parts), lambda: folded(plan.columns), functools.partial(list, parts), whole.types()
                )
        else:
            parts = folded(plan.columns)
        return [_joined(plan, roles[-1], x, part, start) for roles, x, part in zip(plan.folds.values(), totals, parts)]

    zeros = [hlo.full_like(editing.value(op.result), 0) for op in plan.folds]
    totals = hlo.for_loop(count, lambda index, *totals: step(index * height, height, totals, bool(masks)), zeros)
    return step(hlo.as_value(count * height, hlo.INDEX), rest, totals, False) if rest else totals


def _narrowest(needed: Value, widths: Sequence[int], folded: Callable[[int], list[Value]], types: Any) -> list[Value]:
    if len(widths) == 1:
        return folded(widths[0])
    narrow, wide = (
        functools.partial(_narrowest, needed, half, folded, types)
        for half in (widths[: len(widths) // 2], widths[len(widths) // 2 :])
    )
    return hlo.cond(needed <= widths[len(widths) // 2 - 1], narrow, wide, types)


def _has_nan(parts: Sequence[Value]) -> Value:
    return functools.reduce(hlo.bitwise_or, [hlo.reduce_any(hlo.is_nan(x), range(x.rank)) for x in parts])


def _all_finite(plan: Plan) -> Value:
    """Whether no column that is left out could have made a NaN, as 0 times an infinity does."""
    pending, seen = [pair for op, roles in plan.folds.items() for pair in zip(op.operands, roles)], set()
    truth = hlo.as_value(True, torch.bool)
    while pending:
        handle, roles = pair = pending.pop()
        if pair in seen or editing.constant_values(handle) is not None:
            continue
        seen.add(pair)
        if (recipe := plan.recipe(handle, roles)) is not None:
            pending += zip(producer(handle).operands, recipe)
        elif (x := editing.value(handle)).dtype.is_floating_point:
            truth &= hlo.reduce_all(hlo.is_finite(x), range(x.rank))
    return truth


def _joined(plan: Plan, roles: Roles, total: Value, part: Value, start: Value) -> Value:
    if (axis := axis_of(roles, "row")) is None:
        return total + part
    repeats = total.shape[axis] // plan.rows
    apart, part = (
        hlo.reshape(x, hlo.replaced(x.shape, axis, repeats, x.shape[axis] // repeats)) for x in (total, part)
    )
    return hlo.reshape(hlo.update_slice(apart, part, axis + 1, start), total.shape)


class _Block:
    """`length` rows from `start` on, and the first so many `columns`."""

    def __init__(self, plan: Plan, start: Value, length: int, columns: int) -> None:
        self._plan, self._start, self._length, self._columns = plan, start, length, columns
        self._made: dict[tuple[Any, Roles], Value] = {}

    def folds(self) -> list[Value]:
        """Those that keep the columns get them all, with their identity for the ones left out."""
        parts, missing = [], self._plan.columns - self._columns
        for op, roles in self._plan.folds.items():
            part, axis = self.cut(op.result, roles[-1]), axis_of(roles[-1], "column")
            parts.append(
                hlo.pad_axis(part, identity_of(op), axis, 0, missing) if axis is not None and missing else part
            )
        return parts

    def types(self) -> list[TensorType]:
        folds = self._plan.folds.items()
        return [TensorType(self._shape(op.result, roles[-1]), editing.dtype_of(op.result)) for op, roles in folds]

    def columns_kept(self, mask: Any, roles: Roles, keeps: bool) -> Value:
        """How many columns reach to the last element that this mask keeps."""
        while (source := producer(mask)) and source.name == "stablehlo.broadcast_in_dim":  # each head has the same
            (inner,) = self._plan.recipe(mask, roles) or [frozenset()]
            if axis_of(inner, "column") is None:
                break
            mask, roles = source.operands[0], inner
        kept = self.cut(mask, roles)
        ends = hlo.iota(kept.shape, axis_of(roles, "column") or 0, torch.int32) + 1
        return hlo.reduce_max(hlo.select(kept if keeps else ~kept, ends, 0), range(kept.rank))

    def cut(self, handle: Any, roles: Roles) -> Value:
        if (handle, roles) not in self._made:
            self._made[handle, roles] = self._cut(handle, roles)
        return self._made[handle, roles]

    def _shape(self, handle: Any, roles: Roles) -> tuple[int, ...]:
        shape = list(handle.type.shape)
        for axis, role in roles:
            shape[axis] = shape[axis] // self._plan.rows * self._length if role == "row" else self._columns
        return tuple(shape)

    def _cut(self, handle: Any, roles: Roles) -> Value:
        source, shape, row = producer(handle), self._shape(handle, roles), axis_of(roles, "row")
        if (recipe := self._plan.recipe(handle, roles)) is not None:
            (copy,) = editing.copy_of(source, [*map(self.cut, source.operands, recipe)])
            copy.handle.set_type(current().type(TensorType(shape, copy.dtype)))
            return editing.value(copy.handle)
        x = editing.value(handle)
        if roles and source is not None and source.name == "stablehlo.iota" and hlo.is_integer(x.dtype):
            along = source.attributes["iota_dimension"].value
            if along != row:
                return hlo.iota(shape, along, x.dtype)
            if x.shape[along] == self._plan.rows:
                return hlo.iota(shape, along, x.dtype) + self._start.to(x.dtype)
        if (column := axis_of(roles, "column")) is not None:
            x = hlo.slice_axis(x, column, 0, self._columns)
        if row is not None:
            apart = hlo.reshape(x, hlo.replaced(x.shape, row, x.shape[row] // self._plan.rows, self._plan.rows))
            x = hlo.reshape(hlo.slice_axis(apart, row + 1, self._start, self._length), shape)
        return x
