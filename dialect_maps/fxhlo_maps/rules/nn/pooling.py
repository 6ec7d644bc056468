"""Pooling over windows of one size, its gradients, and unpooling."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Shape, Size, TensorType, Value, sizes
from fxhlo_maps.hlo.reductions import Combine
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.indexing.scattering import write
from fxhlo_maps.rules.nn.spatial import cropped, flat_positions, last_axes, per_axis, spatial_rule

aten = torch.ops.aten


def no_position() -> hlo.Scalar:
    return hlo.highest(hlo.INDEX)


class Window(NamedTuple):
    """The `count` windows along an axis of `size` elements. `ceil_mode` has had its say in the count."""

    size: Size
    count: Size  # type: ignore[assignment]  # hides tuple.count
    length: int
    stride: int
    padding: int
    dilation: int

    @property
    def overhang(self) -> Size:
        """How far the last window reaches past the end of the axis."""
        span = self.dilation * (self.length - 1) + 1
        return sizes.plain((self.count - 1) * self.stride + span - self.padding - self.size)

    def starts(self) -> Value:
        return hlo.arange(self.count) * self.stride - self.padding


def _windows(rank: int, wide: Shape, narrow: Shape, lengths: Any, strides: Any, *more: Any) -> list[Window]:
    settings = [per_axis(setting, rank) for setting in (lengths, strides or lengths, *more)]
    if not all(map(sizes.is_static, settings)):
        raise UnsupportedError("the windows of a pooling cannot be dynamic: use adaptive pooling")
    return [Window(*fields) for fields in zip(wide[-rank:], narrow[-rank:], *settings)]


def _pooled(
    values: Sequence[Value], identities: Sequence[Any], combine: Combine, windows: list[Window], ceil_mode: bool
) -> list[Value]:
    def far_padding(window: Window) -> Size:
        if sizes.is_symbolic(window.overhang):
            return window.padding + (window.stride - 1) * ceil_mode  # may give a spare window, which is cropped
        return max(window.overhang, window.padding)

    every = [Window(1, 1, 1, 1, 0, 1)] * (values[0].rank - len(windows)) + windows
    _, _, lengths, strides, _, dilations = zip(*every)
    padding = [(window.padding, far_padding(window)) for window in every]
    results = hlo.reduce_window(values, identities, combine, lengths, strides, padding, dilations)
    return [cropped(result, [window.count for window in windows]) for result in results] if ceil_mode else results


def better(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
    """Of two (value, position) pairs, the one that eager's scan keeps: the last NaN, or else the first maximum."""
    (x, at_x), (y, at_y) = a, b
    first = (x > y) | ((x == y) & (at_x < at_y)) | (hlo.is_nan(x) & ((y == y) | (at_x > at_y)))
    return [hlo.select(first, x, y), hlo.select(first, at_x, at_y)]


@spatial_rule("max_pool{}d")
def max_pool(
    rank: int, x: Value, lengths: Any, strides: Any, padding: Any, dilations: Any, ceil_mode: bool, *, out: TensorType
) -> Value:
    windows = _windows(rank, x.shape, out.shape, lengths, strides, padding, dilations)
    return _pooled([x], [hlo.lowest(x.dtype)], lambda a, b: [hlo.maximum(*a, *b)], windows, ceil_mode)[0]


@spatial_rule("max_pool{}d_with_indices")
def max_pool_with_indices(
    rank: int, x: Value, lengths: Any, strides: Any, padding: Any, dilations: Any, ceil_mode: bool, *, out: Any
) -> list[Value]:
    """The maxima get a reduction of their own, so that the dearer one vanishes where nothing reads the positions."""
    maxima = max_pool(rank, x, lengths, strides, padding, dilations, ceil_mode, out=out[0])
    windows = _windows(rank, x.shape, out[0].shape, lengths, strides, padding, dilations)
    _, positions = _pooled(
        [x, flat_positions(x, rank)], [hlo.lowest(x.dtype), no_position()], better, windows, ceil_mode
    )
    if any(window.dilation > 1 for window in windows):
        positions = hlo.select(positions == no_position(), _first_positions(windows), positions)
    return [maxima, positions]


def _first_positions(windows: list[Window]) -> Value:
    """A dilated window can step over the whole axis. Eager then reports where it would have begun to read."""
    flat = hlo.as_value(0, hlo.INDEX)
    for window in windows:
        starts = window.starts()
        wrapped = hlo.remainder(starts + window.padding * window.dilation, window.dilation)
        flat = hlo.unsqueeze(flat * window.size, flat.rank) + hlo.select(starts < 0, wrapped, starts)
    return flat


def _sum(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
    return [a[0] + b[0]]


def _divisors(windows: list[Window], count_padding: bool, override: int | None) -> hlo.Operand:
    if override:
        return override
    inside = [sizes.known(window.overhang <= window.padding) for window in windows]
    if all(inside) and (count_padding or not any(window.padding for window in windows)):
        return sizes.product(window.length for window in windows)

    def covered(window: Window) -> Value:
        margin, starts = window.padding * count_padding, window.starts()
        return hlo.minimum(starts + window.length, window.size + margin) - hlo.maximum(starts, -margin)

    return outer_product([covered(window) for window in windows])


def outer_product(vectors: Sequence[Value]) -> Value:
    return functools.reduce(lambda product, vector: hlo.unsqueeze(product, product.rank) * vector, vectors)


@spatial_rule("avg_pool{}d", widen="x")
def avg_pool(
    rank: int,
    x: Value,
    lengths: Any,
    strides: Any,
    padding: Any,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
    *,
    out: TensorType,
) -> Value:
    windows = _windows(rank, x.shape, out.shape, lengths, strides, padding, [1])
    (totals,) = _pooled([x], [0], _sum, windows, ceil_mode)
    return totals / hlo.as_value(_divisors(windows, count_padding, divisor), x.dtype)


@spatial_rule("avg_pool{}d_backward", ranks=(2, 3), widen="grad")
def avg_pool_backward(
    rank: int,
    grad: Value,
    x: Value,
    lengths: Any,
    strides: Any,
    padding: Any,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Value:
    """Put each share at its window's start, and let every element sum the shares of the windows that cover it."""
    windows = _windows(rank, x.shape, grad.shape, lengths, strides, padding, [1])
    shares = grad / hlo.as_value(_divisors(windows, count_padding, divisor), grad.dtype)
    for axis, window in zip(last_axes(x, rank), windows):
        reach = window.length - 1
        shares = hlo.pad_axis(shares, 0, axis, reach - window.padding, reach - window.overhang, window.stride - 1)
    return hlo.reduce_window([shares], [0], _sum, [1] * (x.rank - rank) + [window.length for window in windows])[0]


def placed(rank: int, values: Value, positions: Value, shape: Shape, reduce: str | None = None) -> Value:
    """Zeros of this shape, with each value written to its position within its own plane."""
    planes = sizes.product(shape[:-rank])
    values, positions = (hlo.reshape(x, [planes, sizes.product(x.shape[-rank:])]) for x in (values, positions))
    zeros = hlo.full([planes, sizes.product(shape[-rank:])], 0, values.dtype)
    return hlo.reshape(write(zeros, hlo.coordinates(positions, 1), [0, 1], 0, values, reduce), shape)


@spatial_rule("max_pool{}d_with_indices_backward", ranks=(2, 3), widen="grad")
@spatial_rule("adaptive_max_pool{}d_backward", "fractional_max_pool{}d_backward", ranks=(2, 3), widen="grad")
def max_pool_backward(rank: int, grad: Value, x: Value, *settings_then_positions: Any) -> Value:
    return placed(rank, grad, settings_then_positions[-1], x.shape, "sum")


@rule(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(x: Value, positions: Value, space: list[Size], *windows: Any, out: TensorType) -> Value:
    hlo.check(lambda: (positions >= 0) & (positions < sizes.product(space)), "an index to unpool is out of range")
    return placed(len(space), x, positions, out.shape)
