"""Gather and scatter, in the terms of NumPy's integer indexing.

Indices must lie inside their axes: gather clamps those that do not, and scatter drops them.
"""

from collections.abc import Callable, Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import channels, sizes
from fxhlo_maps.hlo.builder import Region, array_attribute, emit, emit_many, listed
from fxhlo_maps.hlo.dtypes import TensorType
from fxhlo_maps.hlo.sizes import Shape
from fxhlo_maps.hlo.value import Operand, Value

INDEX = torch.int64


def _positions(x: Value, indices: Sequence[Value], axes: Sequence[int], at: int) -> tuple[Value, int, Shape, str]:
    """The index operand, its vector axis, the shape of `x[indices]`, and where the other axes of `x` lie in that."""
    if len({index.dtype for index in indices}) > 1:
        indices = [index.to(INDEX) for index in indices]
    indices = hlo.broadcast_together(*indices)
    points = indices[0].shape
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    windows = listed(axis + len(points) * (axis >= at) for axis in range(len(others)))
    vectors = indices[0] if len(indices) == 1 else hlo.stack(indices, len(points))
    return vectors, len(points), (*others[:at], *points, *others[at:]), windows


def gather(x: Value, indices: Sequence[Value], axes: Sequence[int], at: int = 0) -> Value:
    """Index `axes` of `x` by `indices`, broadcast together. Their axes come after `at` of the remaining ones."""
    if min([at, *axes]) > 1 and channels.stay_last(x):
        return channels.channels_first(gather(channels.channels_last(x), indices, [axis - 1 for axis in axes], at - 1))
    vectors, vector_axis, shape, windows = _positions(x, indices, axes, at)
    if 0 in x.shape or 0 in shape:
        return hlo.full(shape, 0, x.dtype)
    numbers = (
        f"#stablehlo.gather<offset_dims = {windows}, collapsed_slice_dims = {listed(sorted(axes))}, "
        f"start_index_map = {listed(axes)}, index_vector_dim = {vector_axis}>"
    )
    # A size that comes from data may turn out to be 0, and no window may be larger than its axis.
    window = [sizes.minimum(size, 1) if axis in axes else size for axis, size in enumerate(x.shape)]
    result = TensorType(shape, x.dtype)
    if sizes.is_static(window):
        return emit("gather", [x, vectors], result, dimension_numbers=numbers, slice_sizes=array_attribute(window))
    return emit("dynamic_gather", [x, vectors, hlo.size_vector(window)], result, dimension_numbers=numbers)


def scatter(
    x: Value,
    indices: Sequence[Value],
    axes: Sequence[int],
    updates: Operand,
    at: int = 0,
    combine: Callable[[Value, Value], Value] = lambda old, new: new,
) -> Value:
    """Write `updates`, broadcast, to the elements that `gather` would read."""
    vectors, vector_axis, shape, windows = _positions(x, indices, axes, at)
    if 0 in x.shape or 0 in shape:
        return x
    numbers = (
        f"#stablehlo.scatter<update_window_dims = {windows}, inserted_window_dims = {listed(sorted(axes))}, "
        f"scatter_dims_to_operand_dims = {listed(axes)}, index_vector_dim = {vector_axis}>"
    )
    body = Region([TensorType((), x.dtype)] * 2, lambda old, new: [combine(old, new)])
    operands = [x, vectors, hlo.full(shape, updates, x.dtype)]
    return emit_many("scatter", operands, [x.type], [body], scatter_dimension_numbers=numbers)[0]


def take(x: Value, index: Value, axis: int) -> Value:
    """Replace one axis of `x` by the axes of `index`."""
    return gather(x, [index], [axis], at=axis)


def coordinates(index: Value, axis: int) -> list[Value]:
    """For each element of `index`, its own position with its value in place of `axis`."""
    return [index if other == axis else hlo.iota(index.shape, other, index.dtype) for other in range(index.rank)]


def take_along(x: Value, index: Value, axis: int) -> Value:
    """As `torch.gather`."""
    return gather(x, coordinates(index, axis), range(x.rank))
