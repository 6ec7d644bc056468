"""Every mode of `interpolate`, and their gradients. One axis is resized at a time.

Coordinates are rounded as eager's CPU kernels round them, since an error in the last place can pick another pixel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Shape, Size, TensorType, Value, sizes
from fxhlo_maps.rules.nn.spatial import Taps, add_at, per_axis, rule_with


class Stretch(NamedTuple):
    """An axis of `size` pixels, resized to `count`. The caller's `factor`, if any, overrides their ratio."""

    axis: int
    size: Size
    count: Size  # type: ignore[assignment]  # hides tuple.count
    factor: float | None
    align_corners: bool

    @property
    def keeps_size(self) -> sizes.Condition:
        return sizes.equal(self.size, self.count)

    @property
    def ratio(self) -> tuple[Size, Size]:
        if not self.align_corners:
            return self.size, self.count
        return (self.size - 1) * sizes.minimum(self.count - 1, 1), sizes.maximum(self.count - 1, 1)

    def step(self, dtype: torch.dtype, ignores_factor: sizes.Condition = False) -> Value:
        """The distance between neighbouring results, in input pixels."""
        if self.factor and ignores_factor is False:
            return hlo.as_value(1 / self.factor, dtype)
        above, below = self.ratio
        if sizes.is_static((above, below)):
            step = hlo.as_value(above / below, dtype)
        else:  # in float64, because XLA may multiply by a rounded reciprocal
            step = (hlo.as_value(above, torch.float64) / below).to(dtype)
        if not self.factor or ignores_factor is True:
            return step
        return hlo.select(hlo.as_value(ignores_factor, torch.bool), step, 1 / self.factor)


def _stretches(source: Shape, result: Shape, factors: Sequence[Any], align_corners: bool = False) -> Iterator[Stretch]:
    """Last axis first. Some overloads take a list of factors, and the others one argument for each."""
    factors = per_axis(factors[0] if isinstance(factors[0], list | tuple) else factors, len(source) - 2)
    for axis in reversed(range(2, len(source))):
        factor = factors[axis - 2]
        counts = factor is not None and factor > 0 and not align_corners
        yield Stretch(axis, source[axis], result[axis], factor if counts else None, align_corners)


def _pixel(coordinate: Value) -> Value:
    return hlo.convert(coordinate, hlo.INDEX, in_range=True)


def _nearest(stretch: Stretch, exact: bool, dtype: torch.dtype, shortcuts: sizes.Condition) -> Value:
    """With `shortcuts`, an axis that keeps or doubles its size does so evenly, whatever the factor."""
    even = False if exact else shortcuts & (stretch.keeps_size | sizes.equal(2 * stretch.size, stretch.count))
    centres = hlo.arange(stretch.count, dtype) + 0.5 if exact else hlo.arange(stretch.count, dtype)
    positions = _pixel((centres * stretch.step(dtype, sizes.plain(even))).to(torch.float32))
    return hlo.minimum(positions, stretch.size - 1)


def resize_nearest(exact: bool, x: Value, counts: Any, *factors: Any, out: TensorType) -> Value:
    # Eager has a kernel of its own for small images.
    small = x.rank == 4 and sizes.plain(sum(out.shape[2:]) <= 128)
    dtype = torch.float64 if x.dtype == torch.float64 and small is not True else torch.float32
    for stretch in _stretches(x.shape, out.shape, factors):
        axis, size, count, factor, _ = stretch
        times = sizes.floor_divide(count, size)
        if times in (1, 2, 4, 8, 16, 32) and times * size == count and factor in (None, times):
            repeated = hlo.broadcast_to(hlo.unsqueeze(x, axis + 1), hlo.replaced(x.shape, axis, size, times))
            x = hlo.reshape(repeated, hlo.replaced(x.shape, axis, count))
        else:
            x = hlo.take(x, _nearest(stretch, exact, dtype, small), axis)
    return x


def resize_nearest_backward(exact: bool, grad: Value, counts: Any, shape: Any, *factors: Any, out: TensorType) -> Value:
    for stretch in _stretches(out.shape, grad.shape, factors):
        grad = add_at(grad, _nearest(stretch, exact, torch.float32, True), stretch.axis, stretch.size)
    return grad


def _triangle(distance: Value) -> Value:
    return hlo.maximum(1 - distance, 0)


def cubic(distance: Value, a: float = -0.75) -> Value:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return hlo.select(distance < 1, near, hlo.select(distance >= 2, 0, far))


def _lanczos(distance: Value) -> Value:
    angle = distance * math.pi
    windowed = 3 * hlo.sin(angle) * hlo.sin(angle / 3) / (angle * angle)
    return hlo.select(distance == 0, 1, hlo.select(distance < 3, windowed, 0))


class Filter(NamedTuple):
    """The weight of a pixel at some distance, which is 0 from `radius` on."""

    weight: Callable[[Value], Value]
    radius: int
    antialias: bool = False

    def taps(self, stretch: Stretch, dtype: torch.dtype) -> Taps:
        return self._widened_taps(stretch, dtype) if self.antialias else self._fixed_taps(stretch, dtype)

    def _fixed_taps(self, stretch: Stretch, dtype: torch.dtype) -> Taps:
        """The pixels on either side, with the border repeated. Linear modes copy an axis that keeps its size."""
        copies = self.radius == 1 and stretch.keeps_size
        order = hlo.iota([stretch.count, 1], 0, hlo.widened(dtype))
        step = stretch.step(order.dtype, copies)
        source = step * order if stretch.align_corners else step * (order + 0.5) - 0.5
        source = hlo.maximum(source, 0) if self.radius == 1 else source
        left = hlo.minimum(hlo.floor(source), stretch.size - 1)
        fraction = hlo.clamp(source - left, 0, 1)
        if self.radius == 1:
            fraction = fraction.to(dtype).to(order.dtype)
        offsets = hlo.constant(np.arange(1 - self.radius, 1 + self.radius), hlo.INDEX)
        weights = self.weight(abs(offsets.to(order.dtype) - fraction)).to(dtype)
        offsets = offsets if copies is False else hlo.select(hlo.as_value(copies, torch.bool), 0, offsets)
        return Taps(hlo.clamp(_pixel(left) + offsets, 0, stretch.size - 1), weights)

    def _widened_taps(self, stretch: Stretch, dtype: torch.dtype) -> Taps:
        """To shrink without aliasing, the filter widens with the step. It stops at the border, and sums to 1."""
        order = hlo.iota([stretch.count, 1], 0, hlo.widened(dtype))
        step = stretch.step(order.dtype)
        centres, widening = step * (order + 0.5), hlo.maximum(step, 1)
        starts = hlo.maximum(_pixel(centres - widening * self.radius + 0.5), 0)
        ends = hlo.minimum(_pixel(centres + widening * self.radius + 0.5), stretch.size)
        above, below = stretch.ratio
        reach = (
            math.ceil(self.radius / stretch.factor) if stretch.factor else sizes.ceil_divide(self.radius * above, below)
        )
        positions = starts + hlo.arange(sizes.minimum(2 * sizes.maximum(reach, self.radius) + 1, stretch.size))
        used = positions < ends
        weights = hlo.select(used, self.weight(abs((positions.to(order.dtype) - centres + 0.5) / widening)), 0)
        total = hlo.reduce_sum(weights, [1], keepdim=True)
        return Taps(hlo.minimum(positions, stretch.size - 1), weights / hlo.select(total == 0, 1, total), used)


def _read_bytes(taps: Taps, x: Value, axis: int) -> Value:
    """Eager resizes uint8 in fixed point, with as many bits as let the largest weight fit int16."""
    assert taps.weights is not None
    weights, used = taps.weights, taps.used
    if used is None:  # taps that repeat the border are added up before they are rounded
        same = hlo.unsqueeze(taps.positions, 2) == hlo.unsqueeze(taps.positions, 1)
        later = hlo.iota(same.shape, 2) > hlo.iota(same.shape, 1)
        weights = hlo.reduce_sum(hlo.select(same & ~later, hlo.unsqueeze(weights, 1), 0), [2])
        used = ~hlo.reduce_any(same & later, [2])
    fits = hlo.reduce_max(weights, [0, 1]) * hlo.constant(2.0 ** np.arange(1, 23), weights.dtype) + 0.5 < 2**15
    bits = hlo.reduce_sum(fits.to(torch.int32), [0])
    one = hlo.shift_left(1, bits)
    fixed = hlo.round_half_away(weights * one.to(weights.dtype))
    total = Taps(taps.positions, fixed, used).read(x.to(torch.int32), axis)
    return hlo.clamp((total + one / 2) >> bits, 0, 255).to(torch.uint8)


def resize(kind: Filter, x: Value, counts: Any, align_corners: bool, *factors: Any, out: TensorType) -> Value:
    is_bytes = x.dtype == torch.uint8
    for stretch in _stretches(x.shape, out.shape, factors, align_corners):
        skips = (kind.antialias or is_bytes) and stretch.keeps_size
        if skips is True:
            continue
        if is_bytes:
            resized = _read_bytes(kind.taps(stretch, torch.float64), x, stretch.axis)
        else:
            resized = kind.taps(stretch, out.dtype).read(x, stretch.axis)
        if skips is not False:
            kept = hlo.pad_axis(x, 0, stretch.axis, 0, stretch.count - stretch.size)
            resized = hlo.select(hlo.as_value(skips, torch.bool), kept, resized)
        x = resized
    return x


def resize_backward(
    kind: Filter, grad: Value, counts: Any, shape: Any, align_corners: bool, *factors: Any, out: TensorType
) -> Value:
    if grad.shape == out.shape and not kind.antialias:
        return grad
    for stretch in _stretches(out.shape, grad.shape, factors, align_corners):
        grad = kind.taps(stretch, grad.dtype).spread(grad, stretch.axis, stretch.size)
    return grad


_FILTERS = {
    "upsample_linear1d": Filter(_triangle, 1),
    "upsample_bilinear2d": Filter(_triangle, 1),
    "upsample_trilinear3d": Filter(_triangle, 1),
    "upsample_bicubic2d": Filter(cubic, 2),
    "_upsample_bilinear2d_aa": Filter(_triangle, 1, antialias=True),
    "_upsample_bicubic2d_aa": Filter(lambda distance: cubic(distance, -0.5), 2, antialias=True),
    "_upsample_lanczos2d_aa": Filter(_lanczos, 3, antialias=True),
}

for _name, _filter in _FILTERS.items():
    if hasattr(torch.ops.aten, _name):  # older releases have no Lanczos filter
        rule_with(_filter, resize, _name, widen="x")
        rule_with(_filter, resize_backward, f"{_name}_backward", widen="grad")

for _rank in (1, 2, 3):
    for _name, _exact in ((f"upsample_nearest{_rank}d", False), (f"_upsample_nearest_exact{_rank}d", True)):
        rule_with(_exact, resize_nearest, _name)
        rule_with(_exact, resize_nearest_backward, f"{_name}_backward", widen="grad")
