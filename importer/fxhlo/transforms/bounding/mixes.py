"""The padded forms of ops that mix the elements along an axis. They put something harmless in its padding first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms import editing
from fxhlo.transforms.bounding.padded import (
    Axis,
    Padded,
    alike,
    axis_of,
    bound_of,
    compact_axis,
    is_static,
    paired,
    resized,
    size_of,
    static_axis,
)
from fxhlo.transforms.bounding.tensors import Tensors
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value, sizes
from fxhlo_maps.hlo.builder import current
from fxhlo_maps.hlo.reductions import padding_attribute


def reduce(tensors: Tensors, op: Any, *operands: Padded) -> list[Padded]:
    along, count = list(op.attributes["dimensions"]), len(op.results)
    inputs, identities = alike(operands[:count]), operands[count:]
    masked = [x.masked(along, identity.value) for x, identity in zip(inputs, identities)]
    for handle, x in zip(op.operands, masked):
        # Later ops take the masked form too, so that a compiler need not keep both.
        if handle in tensors.padded and (source := editing.producer(handle)) and source.block == op.block:
            tensors.padded[handle] = x
    return tensors.copy(op, [*masked, *identities], _without(inputs[0].axes, along))


def dot_general(tensors: Tensors, op: Any, a: Padded, b: Padded) -> list[Padded]:
    """Both sides are masked, since 0 times NaN is NaN."""
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    batch = list(numbers.lhs_batching_dimensions), list(numbers.rhs_batching_dimensions)
    summed = list(numbers.lhs_contracting_dimensions), list(numbers.rhs_contracting_dimensions)
    a, b = paired(a, b, [*zip(*batch), *zip(*summed)])
    axes = [a.axes[at] for at in batch[0]] + _without(a.axes, batch[0] + summed[0])
    axes += _without(b.axes, batch[1] + summed[1])
    if 0 in a.value.shape:  # XLA crashes on some empty products
        return [Padded(hlo.full([*map(bound_of, axes)], 0, editing.dtype_of(op.result)), tuple(axes))]
    return tensors.copy(op, [a.masked(summed[0], 0), b.masked(summed[1], 0)], axes)


class _Window(NamedTuple):
    """How windows slide along one axis."""

    extent: Axis
    stride: int
    dilation: int
    low: int
    high: int
    spacing: int = 1  # between the elements of the input

    def slide(self, tensors: Tensors, axis: Axis) -> tuple[Axis, int, int]:
        """The axis of the real windows, the high padding that leaves room for them all, and how many that gives."""
        spread = sizes.plain((size_of(axis) - 1) * self.spacing + 1)
        count = hlo.window_count(spread, size_of(self.extent), self.stride, (self.low, self.high), self.dilation)
        result, room = tensors.axis(count), (bound_of(axis) - 1) * self.spacing + 1 + self.low
        reach = (bound_of(self.extent) - 1) * self.dilation + 1
        needed = (bound_of(result) - 1) * self.stride + reach - room
        # IREE cannot compile a lone window that leaves input unread.
        high = needed if bound_of(result) == 1 else max(self.high, needed)
        return result, high, max((room + high - reach) // self.stride + 1, 0)

    @property
    def reads_padding(self) -> bool:
        return self.high > 0 or not is_static(self.extent)


def _slid(tensors: Tensors, op: Any, operands: Sequence[Padded], axes: list[Axis], windows: dict[int, Any]) -> Any:
    """A copy of the op. For axes of its result, `windows` has a row of its padding, a window and the input's axis."""
    padding, physical = np.array(op.attributes["padding"]).reshape(-1, 2).tolist(), list(axes)
    for at, (row, window, axis) in windows.items():
        axes[at], padding[row][1], count = window.slide(tensors, axis)
        physical[at] = static_axis(count)
    results = tensors.copy(op, operands, physical)
    results[0].value.handle.owner.attributes["padding"] = current().attribute(padding_attribute(padding))
    for at in windows:
        results = [x.with_axis(at, axes[at], resized(x.value, at, bound_of(axes[at]))) for x in results]
    return results


def reduce_window(tensors: Tensors, op: Any, *operands: Padded) -> list[Padded]:
    count = len(op.results)
    inputs, identities, windows = alike(operands[:count]), operands[count:], {}
    lists = (op.attributes[f"window_{name}"] for name in ("dimensions", "strides", "dilations"))
    for at, (extent, stride, dilation, padding) in enumerate(zip(*lists, np.array(op.attributes["padding"]).tolist())):
        if (extent, stride, padding) != (1, 1, [0, 0]):
            inputs = [x.compact(at) for x in inputs]
            windows[at] = at, _Window(static_axis(extent), stride, dilation, *padding), inputs[0].axes[at]
    edges = [at for at, (_, window, _) in windows.items() if window.reads_padding]
    masked = [x.masked(edges, identity.value) for x, identity in zip(inputs, identities)]
    return _slid(tensors, op, [*masked, *identities], list(inputs[0].axes), windows)


def convolution(tensors: Tensors, op: Any, x: Padded, kernel: Padded) -> list[Padded]:
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    batch, features = numbers.input_batch_dimension, numbers.input_feature_dimension
    inputs, outputs = numbers.kernel_input_feature_dimension, numbers.kernel_output_feature_dimension
    groups, batch_groups = (op.attributes[f"{kind}_group_count"].value for kind in ("feature", "batch"))

    def grouped(tensor: Padded, at: int, count: int) -> tuple[Padded, Axis]:
        """Each group has its own padding. Also gives the axis of one group."""
        part = tensors.axis(sizes.floor_divide(tensor.shape[at], count)) if count > 1 else tensor.axes[at]
        return tensor.laid_out(at, axis_of([*static_axis(count), *part])), part

    x, images = grouped(x, batch, batch_groups)
    x, channels = grouped(x, features, groups)
    kernel = grouped(kernel, outputs, groups * batch_groups)[0].laid_out(inputs, channels)
    axes, windows, edges = [images] * x.rank, {}, [features]
    axes[numbers.output_feature_dimension] = kernel.axes[outputs]
    space = zip(numbers.input_spatial_dimensions, numbers.kernel_spatial_dimensions, numbers.output_spatial_dimensions)
    padding = np.array(op.attributes["padding"]).reshape(-1, 2).tolist()
    for row, (ours, theirs, at) in enumerate(space):
        x, kernel = x.compact(ours), kernel.compact(theirs)
        stride, dilation, spacing = (op.attributes[name][row] for name in _SLIDING)
        window = _Window(kernel.axes[theirs], stride, dilation, padding[row][0], padding[row][1], spacing)
        windows[at] = row, window, x.axes[ours]
        edges += [ours] * window.reads_padding
    kernel = kernel.masked([inputs, *numbers.kernel_spatial_dimensions], 0)
    return _slid(tensors, op, [x.masked(edges, 0), kernel], axes, windows)


_SLIDING = "window_strides", "rhs_dilation", "lhs_dilation"


def sort(tensors: Tensors, op: Any, *operands: Padded) -> list[Padded]:
    """The padding sorts last, which also closes up a merged axis."""
    inputs, along = alike(operands), op.attributes["dimension"].value
    is_real, axis = inputs[0].mask([along]), inputs[0].axes[along]
    if is_real is None:
        return tensors.copy(op, inputs, inputs[0].axes)

    def precedes(a: Sequence[Value], b: Sequence[Value]) -> Value:
        (order,) = editing.replayed(op.regions[0], *(each for pair in zip(a[:-1], b[:-1]) for each in pair))
        return a[-1] & (~b[-1] | order)

    results = hlo.sort([*(x.value for x in inputs), is_real], along, precedes)[:-1]
    closed = inputs[0].with_axis(along, compact_axis(size_of(axis), bound_of(axis)), results[0])
    return [Padded(result, closed.axes) for result in results]


def triangular_solve(tensors: Tensors, op: Any, a: Padded, b: Padded) -> list[Padded]:
    """The matrix is padded with the identity."""
    rows, columns = a.rank - 2, a.rank - 1
    solved = rows if editing.flag(op, "left_side") else columns
    a, b = paired(a, b, [*((at, at) for at in range(rows)), (rows, solved)])
    a = a.laid_out(columns, a.axes[rows])
    if not is_static(a.axes[rows]):
        is_diagonal = hlo.iota(a.value.shape, rows) == hlo.iota(a.value.shape, columns)
        a = a.masked([rows, columns], is_diagonal.to(a.value.dtype))
    return tensors.copy(op, [a, b.masked([solved], 0)], b.axes)


def fft(tensors: Tensors, op: Any, x: Padded) -> list[Padded]:
    """The lengths of the op are static, so only its batch has padding."""
    batch = x.rank - len(op.attributes["fft_length"])
    return tensors.copy(op, [x], [*x.axes[:batch], *map(static_axis, op.result.type.shape[batch:])])


def _without(axes: Sequence[Axis], dropped: Sequence[int]) -> list[Axis]:
    return [axis for at, axis in enumerate(axes) if at not in dropped]


FORMS = {form.__name__: form for form in (reduce, dot_general, reduce_window, convolution, sort, triangular_solve, fft)}
