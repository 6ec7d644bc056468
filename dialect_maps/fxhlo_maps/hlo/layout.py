"""Ops that rearrange elements. Each picks its static or its dynamic form, and emits nothing if nothing changes."""

from collections.abc import Iterable, Sequence

from fxhlo_maps import hlo
from fxhlo_maps.hlo import channels, sizes
from fxhlo_maps.hlo.builder import array_attribute, emit
from fxhlo_maps.hlo.dtypes import TensorType
from fxhlo_maps.hlo.sizes import Shape, Size
from fxhlo_maps.hlo.value import Operand, Value


def _shape(shape: Iterable[Size]) -> Shape:
    return tuple(map(sizes.plain, shape))


def replaced(shape: Sequence[Size], axis: int, *new: Size) -> Shape:
    """The shape with `new` in place of one axis."""
    return (*shape[:axis], *map(sizes.plain, new), *shape[axis + 1 :])


def common_size(a: Size, b: Size) -> Size:
    """One of two sizes that must be equal, the static one if there is one."""
    if a != b:
        hlo.require(sizes.equal(a, b), f"sizes {a} and {b} must be equal")
    return b if isinstance(b, int) else a


def _stretches(size: Size, to: Size) -> bool:
    return size == 1 or (size != to and hlo.traced_as_one(size) and not hlo.traced_as_one(to))


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and size != result[axis]:
                if _stretches(result[axis], size):
                    result[axis] = size
                elif not _stretches(size, result[axis]):
                    result[axis] = common_size(result[axis], size)
    return tuple(result)


def broadcast_together(*values: Value) -> list[Value]:
    if all(value.shape == values[0].shape for value in values[1:]):
        return list(values)
    shape = broadcast_shapes(*(value.shape for value in values))
    return [broadcast_to(value, shape) for value in values]


def broadcast_to(x: Value, shape: Sequence[Size]) -> Value:
    return broadcast_in_dim(x, shape, range(len(shape) - x.rank, len(shape)))


def broadcast_in_dim(x: Value, shape: Sequence[Size], axes: Iterable[int]) -> Value:
    """Place the axes of `x` at `axes` of a result of this shape, and repeat it along the others."""
    shape, axes = _shape(shape), list(axes)
    if x.shape == shape and axes == sorted(axes):
        return x
    x = with_shape(
        x, [1 if _stretches(size, shape[axis]) else shape[axis] for size, axis in zip(x.shape, axes, strict=True)]
    )
    if x.shape == shape and axes == sorted(axes):
        return x
    if axes[:2] == [0, 1] and channels.stay_last(x):
        moved = [channels.at_last(axis, len(shape)) for axis in channels.in_last_order(axes)]
        return channels.channels_first(
            broadcast_in_dim(channels.channels_last(x), channels.in_last_order(shape), moved)
        )
    result, placement = TensorType(shape, x.dtype), array_attribute(axes)
    if sizes.is_static(shape):
        spread = emit("broadcast_in_dim", [x], result, broadcast_dimensions=placement)
    else:
        spread = emit("dynamic_broadcast_in_dim", [x, hlo.size_vector(shape)], result, broadcast_dimensions=placement)
    spread.broadcast_from = x, axes
    return spread


def with_shape(x: Value, shape: Sequence[Size]) -> Value:
    """`x` under other expressions for the same sizes. Each call is checked to make them equal."""
    shape = _shape(shape)
    if x.shape == shape:
        return x
    for old, new in zip(x.shape, shape, strict=True):
        common_size(old, new)
    if TensorType(shape, x.dtype).mlir() == x.type.mlir():
        return Value(x.handle, shape, x.dtype)
    return reshape(x, shape)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    result = TensorType(_shape(shape), x.dtype)
    if x.shape == result.shape:
        return x
    if len(shape) > 2 and result.shape[:2] == x.shape[:2] and channels.stay_last(x):
        return channels.channels_first(reshape(channels.channels_last(x), channels.in_last_order(result.shape)))
    if x.reshaped_from is not None:
        return reshape(x.reshaped_from, shape)
    if sizes.is_static(result.shape):
        reshaped = emit("reshape", [x], result)
    else:
        reshaped = emit("dynamic_reshape", [x, hlo.size_vector(shape)], result)
    reshaped.reshaped_from = x
    return reshaped


def flatten(x: Value) -> Value:
    return reshape(x, [x.numel])


def unsqueeze(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def transpose(x: Value, order: Iterable[int]) -> Value:
    order = list(order)
    if order == list(range(x.rank)):
        return x
    if x.transposed_from:
        source, earlier = x.transposed_from
        return transpose(source, [earlier[axis] for axis in order])
    shape = tuple(x.shape[axis] for axis in order)
    if x.broadcast_from and x.broadcast_from[0].rank <= 1:
        source, axes = x.broadcast_from
        return broadcast_in_dim(source, shape, map(order.index, axes))
    if x.broadcast_from and channels.is_asked_last():
        source, axes = x.broadcast_from
        places = [order.index(axis) for axis, size in zip(axes, source.shape) if size != 1]
        if places == sorted(places):
            return broadcast_in_dim(reshape(source, [size for size in source.shape if size != 1]), shape, places)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved) and channels.is_asked_last():
        result = Value(reshape(x, shape).handle, shape, x.dtype)
        result.reshaped_from = x
    else:
        result = emit("transpose", [x], TensorType(shape, x.dtype), permutation=array_attribute(order))
    result.transposed_from = x, order
    return result


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return transpose(x, order)


def swap_axes(x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def reverse(x: Value, axes: Sequence[int]) -> Value:
    if channels.stay_last(x):
        return channels.channels_first(reverse(channels.channels_last(x), [channels.at_last(a, x.rank) for a in axes]))
    return emit("reverse", [x], x.type, dimensions=array_attribute(sorted(axes))) if axes else x


def concatenate(values: Sequence[Value], axis: int) -> Value:
    values = [value for value in values if value.shape[axis] != 0] or values[:1]
    if len(values) == 1:
        return values[0]
    if channels.stay_last(*values):
        moved = channels.at_last(axis, values[0].rank)
        return channels.channels_first(_concatenate(list(map(channels.channels_last, values)), moved))
    return _concatenate(values, axis)


def _concatenate(values: Sequence[Value], axis: int) -> Value:
    shape = replaced(values[0].shape, axis, 1)
    for value in values[1:]:
        shape = tuple(map(common_size, shape, replaced(value.shape, axis, 1)))
    result = TensorType(replaced(shape, axis, sum(value.shape[axis] for value in values)), values[0].dtype)
    return emit("concatenate", values, result, dimension=f"{axis} : i64")


def stack(values: Sequence[Value], axis: int) -> Value:
    return concatenate([unsqueeze(value, axis) for value in values], axis)


def slice_axis(x: Value, axis: int, start: Size | Value, length: Size, step: Size = 1) -> Value:
    """`length` elements along one axis, which must lie inside it. The start may be a 0-d value."""
    if channels.stay_last(x):
        moved = channels.at_last(axis, x.rank)
        return channels.channels_first(slice_axis(channels.channels_last(x), moved, start, length, step))
    start, length, step = map(sizes.plain, (start, length, step))
    shape = replaced(x.shape, axis, length)
    if length == 0:
        return hlo.full(shape, 0, x.dtype)
    if isinstance(start, Value) or hlo.depends_on_data(start, step):
        first = hlo.as_value(start, hlo.INDEX)
        if sizes.is_static(shape) and step == 1:
            starts = [first if other == axis else hlo.as_value(0, hlo.INDEX) for other in range(x.rank)]
            return emit("dynamic_slice", [x, *starts], TensorType(shape, x.dtype), slice_sizes=array_attribute(shape))
        return hlo.take(x, hlo.arange(length) * step + first, axis)
    if shape == x.shape and start == 0 and step == 1:
        return x
    if sizes.is_static([*x.shape, start, length, step]):
        bounds = replaced([0] * x.rank, axis, start), replaced(x.shape, axis, start + (length - 1) * step + 1)
        first_indices, limits, strides = map(array_attribute, (*bounds, replaced([1] * x.rank, axis, step)))
        result = TensorType(shape, x.dtype)
        return emit("slice", [x], result, start_indices=first_indices, limit_indices=limits, strides=strides)
    # The specification has no slice of dynamic size. Once the sizes are known, refinement makes one of these forms.
    if step == 1:
        return pad_axis(x, 0, axis, -start, start + length - x.shape[axis])
    return hlo.take(x, hlo.arange(length) * _foldable(step) + _foldable(start), axis)


def _foldable(size: Size) -> Operand:
    """A size in a form that refinement folds to a constant."""
    return size if isinstance(size, int) else hlo.reshape(hlo.size_vector([size]), [])


def select_index(x: Value, axis: int, index: Size | Value) -> Value:
    """One position along an axis, which is dropped."""
    return squeeze(slice_axis(x, axis, index, 1), [axis])


def update_slice(x: Value, update: Value, axis: int, start: Size | Value) -> Value:
    """`x` with `update` written over it, from `start` along one axis."""
    starts = [hlo.as_value(start if other == axis else 0, hlo.INDEX) for other in range(x.rank)]
    return emit("dynamic_update_slice", [x, update, *starts], x.type)


def pad(
    x: Value, fill: Operand, low: Sequence[Size], high: Sequence[Size], interior: Sequence[Size] | None = None
) -> Value:
    """One amount for each axis. A negative `low` or `high` crops."""
    low, high, interior = _shape(low), _shape(high), _shape(interior or [0] * x.rank)
    if all(amount == 0 for amount in (*low, *high, *interior)):
        return x
    if channels.stay_last(x):
        amounts = map(channels.in_last_order, (low, high, interior))
        return channels.channels_first(pad(channels.channels_last(x), fill, *amounts))
    gaps = [0 if gap == 0 else gap * sizes.maximum(size - 1, 0) for gap, size in zip(interior, x.shape, strict=True)]
    result = TensorType(_shape(map(sum, zip(low, x.shape, gaps, high, strict=True))), x.dtype)
    operands = [x, hlo.as_value(fill, x.dtype)]
    if sizes.is_static((*low, *high, *interior)):
        before, after, between = map(array_attribute, (low, high, interior))
        return emit("pad", operands, result, edge_padding_low=before, edge_padding_high=after, interior_padding=between)
    return emit("dynamic_pad", [*operands, *map(hlo.size_vector, (low, high, interior))], result)


def pad_axis(x: Value, fill: Operand, axis: int, low: Size, high: Size, interior: Size = 0) -> Value:
    return pad(x, fill, *(replaced([0] * x.rank, axis, amount) for amount in (low, high, interior)))
