"""The padded forms of ops that work element by element, or only move elements.

Each takes what is known of the module's values, the op, and its operands.
"""

import functools
from typing import Any

import torch
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms import editing
from fxhlo.transforms.bounding.padded import (
    Axis,
    Padded,
    alike,
    bound_of,
    indices,
    is_static,
    paired,
    positions,
    ratio,
    resized,
    scalar,
    shared_axis,
    size_of,
    static_axis,
)
from fxhlo.transforms.bounding.reshaping import reshaped
from fxhlo.transforms.bounding.tensors import Tensors
from fxhlo.transforms.elementwise import ELEMENTWISE
from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Size, Value, sizes


def elementwise(tensors: Tensors, op: Any, *operands: Padded) -> Padded:
    shaped = alike([x for x in operands if x.rank])
    replacements = iter(shaped)
    (result,) = tensors.copy(op, [next(replacements) if x.rank else x for x in operands], shaped[0].axes)
    return Padded(result.value, result.axes, frozenset.intersection(*(x.uniform for x in shaped)))


def division(tensors: Tensors, op: Any, x: Padded, y: Padded) -> Padded:
    """A processor traps on an integer division by zero, in the padding too."""
    divisor = editing.constant_values(op.operands[1])
    if hlo.is_integer(y.value.dtype) and (divisor is None or (divisor <= 0).any()):
        x, y = alike([x, y])
        y = y.masked(range(y.rank), 1)
    return elementwise(tensors, op, x, y)


def bitcast_convert(tensors: Tensors, op: Any, x: Padded) -> list[Padded]:
    shape = op.result.type.shape
    if len(shape) < x.rank:
        x = x.laid_out(x.rank - 1, static_axis(editing.dtype_of(op.result).itemsize // x.value.dtype.itemsize))
    return tensors.copy(op, [x], (*x.axes, *map(static_axis, shape[x.rank :]))[: len(shape)])


def optimization_barrier(tensors: Tensors, op: Any, *operands: Padded) -> list[Padded]:
    return tensors.copy(op, operands, *(x.axes for x in operands))


def get_dimension_size(tensors: Tensors, op: Any, x: Padded) -> Padded:
    return Padded(scalar(tensors.sizes(op.result)[0]), ())


def _result_axes(tensors: Tensors, op: Any) -> list[Axis]:
    is_dynamic = op.name.startswith("stablehlo.dynamic")
    return [
        *map(tensors.axis, tensors.sizes(op.operands[len(op.operands) - 1]) if is_dynamic else op.result.type.shape)
    ]


def iota(tensors: Tensors, op: Any, _: Padded) -> Padded:
    axes, along = tuple(_result_axes(tensors, op)), op.attributes["iota_dimension"].value
    value = hlo.iota([*map(bound_of, axes)], along, editing.dtype_of(op.result))
    return Padded(value, axes, frozenset(range(len(axes))) - {along})


def broadcast_in_dim(tensors: Tensors, op: Any, x: Padded, *_: Padded) -> Padded:
    axes, placement = _result_axes(tensors, op), list(op.attributes["broadcast_dimensions"])
    kept = {to: at for at, to in enumerate(placement) if x.axes[at]}
    for to, at in kept.items():
        axes[to] = x.axes[at]
    uniform = frozenset(to for to in range(len(axes)) if to not in kept or kept[to] in x.uniform)
    return Padded(hlo.broadcast_in_dim(x.value, [*map(bound_of, axes)], placement), tuple(axes), uniform)


def reshape(tensors: Tensors, op: Any, x: Padded, *_: Padded) -> Padded:
    return reshaped(x, _result_axes(tensors, op))


def transpose(tensors: Tensors, op: Any, x: Padded) -> Padded:
    order = list(op.attributes["permutation"])
    (result,) = tensors.copy(op, [x], [x.axes[at] for at in order])
    return Padded(result.value, result.axes, frozenset(map(order.index, x.uniform)))


def reverse(tensors: Tensors, op: Any, x: Padded) -> Padded:
    for at in op.attributes["dimensions"]:
        if is_static(axis := x.axes[at]):
            x = x.with_axis(at, axis, hlo.reverse(x.value, [at]))
        else:
            x = x.taken(at, axis, functools.partial(hlo.subtract, scalar(size_of(axis) - 1)))
    return x


def concatenate(tensors: Tensors, op: Any, *operands: Padded) -> Padded:
    along = op.attributes["dimension"].value
    shared = {at: shared_axis(*((x, at) for x in operands)) for at in range(operands[0].rank) if at != along}
    parts = [x.like([shared.get(at, axis) for at, axis in enumerate(x.axes)]).compact(along) for x in operands]
    joined, end = hlo.concatenate([x.value for x in parts], along), 0
    for part in parts:
        if not isinstance(end, int):  # it closes up to the real end of the one before
            joined = hlo.update_slice(joined, part.value, along, scalar(end, hlo.INDEX))
        end = sizes.plain(end + part.shape[along])
    axis = tensors.axis(end)
    return parts[0].with_axis(along, axis, resized(joined, along, bound_of(axis)))


def pad(tensors: Tensors, op: Any, x: Padded, fill: Padded, *amounts: Padded) -> Padded:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    lists = map(tensors.sizes, list(op.operands)[2:]) if amounts else (op.attributes[name] for name in names)
    for at, (low, high, gap) in enumerate(zip(*lists)):
        if not low == high == gap == 0:
            x = _pad_axis(tensors, x, fill.value, at, low, high, gap)
    return x


def _pad_axis(tensors: Tensors, x: Padded, fill: Value, at: int, low: Size, high: Size, gap: Size) -> Padded:
    size, span = x.shape[at], tensors.extents.span
    spread = size if gap == 0 else sizes.plain(size + gap * sizes.maximum(size - 1, 0))
    axis = tensors.axis(low + spread + high)
    if sizes.is_static((low, gap)):
        x = x.compact(at, least=1 - low)
        value = (x.masked([at], fill) if span(high).high > 0 else x).value
        if gap or low > 0:
            value = hlo.pad_axis(value, fill, at, max(low, 0), 0, gap)
        skipped = min(max(-low, 0), value.shape[at])
        value = hlo.slice_axis(value, at, skipped, min(value.shape[at] - skipped, bound_of(axis)))
        return x.with_axis(at, axis, hlo.pad_axis(value, fill, at, 0, bound_of(axis) - value.shape[at]))
    offset, step = indices(axis) - scalar(low), scalar(gap + 1)
    x = x.taken(at, axis, lambda _: offset if gap == 0 else offset / step)
    if gap == 0 and span(low).high <= 0 and span(high).high <= 0:
        return x
    is_inside = (offset >= 0) & (offset < scalar(spread))
    is_inside = is_inside if gap == 0 else is_inside & (hlo.remainder(offset, step) == 0)
    return x.with_axis(at, axis, hlo.select(hlo.broadcast_in_dim(is_inside, x.value.shape, [at]), x.value, fill))


def _clamped(start: Padded, last: Size) -> Value:
    """As the op itself does, but at the real end."""
    return hlo.clamp(start.value.to(hlo.INDEX), 0, scalar(last, hlo.INDEX))


def dynamic_slice(tensors: Tensors, op: Any, x: Padded, *starts: Padded) -> list[Padded]:
    lengths = list(op.attributes["slice_sizes"])
    for at, length in enumerate(lengths):
        x = x.compact(at, least=length)
    firsts = [Padded(_clamped(start, size - length), ()) for start, size, length in zip(starts, x.shape, lengths)]
    return tensors.copy(op, [x, *firsts], [*map(static_axis, lengths)])


def dynamic_update_slice(tensors: Tensors, op: Any, x: Padded, update: Padded, *starts: Padded) -> list[Padded]:
    """The update's padding must leave `x` as it was. Only a window is read for that, so a cache is not copied."""
    firsts, shifts = [], {}
    for at, start in enumerate(starts):
        size, length = x.shape[at], update.shape[at]
        if ratio(size, length) == 1:
            x, update = paired(x, update, [(at, at)])
            firsts.append(scalar(0, hlo.INDEX))
            continue
        update = update.compact(at)
        x = x.compact(at, least=length if isinstance(length, int) else 0)
        room, first = x.value.shape[at], _clamped(start, size - length)
        window = min(update.value.shape[at], room)
        update = update.with_axis(at, update.axes[at], resized(update.value, at, window))
        firsts.append(hlo.minimum(first, room - window))
        if not isinstance(length, int):
            shifts[at] = hlo.arange(window) - (first - firsts[-1])
    new = update.value
    if shifts:
        old, masks = x.value, []
        for at, first in enumerate(firsts):
            old = old if old.shape[at] == new.shape[at] else hlo.slice_axis(old, at, first, new.shape[at])
        for at, index in shifts.items():
            new, is_written = hlo.take(new, index, at), (index >= 0) & (index < update.shape[at])
            masks.append(hlo.broadcast_in_dim(is_written, new.shape, [at]))
        new = hlo.select(functools.reduce(hlo.bitwise_and, masks), new, old)
    return tensors.copy(op, [x, *(Padded(each, ()) for each in (new, *firsts))], x.axes)


def _components(index: Padded, vector_axis: int) -> tuple[list[Value], tuple[Axis, ...]]:
    """One tensor for each axis that is indexed, and the axes that they share."""
    value = index.value if index.value.dtype == torch.int32 else index.value.to(hlo.INDEX)
    if vector_axis == index.rank:
        return [value], index.axes
    parts = [hlo.select_index(value, vector_axis, at) for at in range(value.shape[vector_axis])]
    return parts, (*index.axes[:vector_axis], *index.axes[vector_axis + 1 :])


def gather(tensors: Tensors, op: Any, x: Padded, index: Padded, *_: Padded) -> Padded:
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    indexed, windows = list(numbers.start_index_map), list(numbers.offset_dims)
    if sorted(indexed) != list(numbers.collapsed_slice_dims):
        raise UnsupportedError("it gathers windows")
    parts, points = _components(index, numbers.index_vector_dim)
    for number, at in enumerate(indexed):
        if not is_static(x.axes[at]):  # the op clamps an index to its axis, whose end is now the real one
            inside = hlo.maximum(hlo.minimum(parts[number], scalar(x.shape[at] - 1, parts[number].dtype)), 0)
            parts[number] = positions(x.axes[at], inside)
    others = [axis for at, axis in enumerate(x.axes) if at not in indexed]
    leading = sum(at == to for at, to in enumerate(windows))
    return Padded(hlo.gather(x.value, parts, indexed, leading), (*others[:leading], *points, *others[leading:]))


def scatter(tensors: Tensors, op: Any, x: Padded, index: Padded, updates: Padded) -> list[Padded]:
    """The updates in the padding go past the end, where the op drops them."""
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    indexed, windows = list(numbers.scattered_dims_to_operand_dims), list(numbers.update_window_dims)
    if sorted(indexed) != list(numbers.inserted_window_dims):
        raise UnsupportedError("it scatters windows")
    for at in indexed:
        x = x.compact(at)
    points = [at for at in range(index.rank) if at != numbers.index_vector_dim]
    x, updates = paired(x, updates, zip((at for at in range(x.rank) if at not in indexed), windows))
    index, updates = paired(index, updates, zip(points, (at for at in range(updates.rank) if at not in windows)))
    if not all(is_static(index.axes[at]) for at in points):
        wide = index.value if index.value.dtype == torch.int32 else index.value.to(hlo.INDEX)
        index = Padded(wide, index.axes).masked(points, max(x.value.shape[at] for at in indexed))
    return tensors.copy(op, [x, index, updates], x.axes)


FORMS = {
    **{name.removeprefix("stablehlo."): elementwise for name in ELEMENTWISE},
    **dict.fromkeys(("divide", "remainder"), division),
    **dict.fromkeys(("broadcast_in_dim", "dynamic_broadcast_in_dim"), broadcast_in_dim),
    **dict.fromkeys(("reshape", "dynamic_reshape"), reshape),
    **dict.fromkeys(("pad", "dynamic_pad"), pad),
    **dict.fromkeys(("gather", "dynamic_gather"), gather),
    "dynamic_iota": iota,
    "bitcast_convert": bitcast_convert,
    "optimization_barrier": optimization_barrier,
    "get_dimension_size": get_dimension_size,
    "transpose": transpose,
    "reverse": reverse,
    "concatenate": concatenate,
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update_slice,
    "scatter": scatter,
}
