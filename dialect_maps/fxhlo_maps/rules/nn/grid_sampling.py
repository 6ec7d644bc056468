"""Reading an image or a volume at the points of a grid, its gradients, and affine grids."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn.resizing import cubic

aten = torch.ops.aten

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_OFFSETS = {LINEAR: [0, 1], NEAREST: [0], CUBIC: [-1, 0, 1, 2]}


class Neighbours(NamedTuple):
    """Along one axis, the pixels that each point reads. `slope` is the weight's derivative by the grid.

    All fields broadcast to [*neighbours along each axis, batch, *points].
    """

    position: Value
    inside: Value
    weight: Value
    slope: Value


class Sampler(NamedTuple):
    mode: int
    padding: int
    align_corners: bool

    def neighbours(self, x: Value, grid: Value) -> list[Neighbours]:
        """For each spatial axis. The grid lists them from last to first."""
        rank, offsets = x.rank - 2, _OFFSETS[self.mode]
        found = []
        for axis, size in enumerate(x.shape[2:]):
            points = hlo.select_index(grid, rank + 1, rank - 1 - axis)
            shape = hlo.replaced([1] * (rank + points.rank), axis, len(offsets))
            found.append(self._around(points, hlo.reshape(hlo.constant(offsets, grid.dtype), shape), size, rank))
        return found

    def _around(self, points: Value, offsets: Value, size: Size, rank: int) -> Neighbours:
        rate = hlo.as_value(size - 1 if self.align_corners else size, points.dtype) * 0.5
        points = (points + 1) * rate if self.align_corners else (points + 1) * rate - 0.5
        for_nan = 0 if rank == 2 else size - 1  # eager's two kernels send NaN to opposite ends
        if self.mode == CUBIC:  # pads each neighbour, where the other modes pad the point
            position, _ = self._padded(hlo.floor(points) + offsets, size, for_nan)
            gap = points - hlo.floor(points) - offsets
            weight, slope = cubic(abs(gap)), _cubic_slope(gap)
        else:
            points, direction = self._padded(points, size, for_nan)
            position = (hlo.round_half_even if self.mode == NEAREST else hlo.floor)(points) + offsets
            weight = hlo.full_like(position, 1) if self.mode == NEAREST else 1 - abs(points - position)
            slope = direction * (2 * offsets - 1)
        inside = (position >= 0) & (position < size)
        pixel = hlo.convert(hlo.select(inside, position, 0), torch.int32, in_range=True)
        return Neighbours(pixel, inside, weight, slope * rate)

    def _padded(self, points: Value, size: Size, for_nan: Size) -> tuple[Value, Value]:
        """Where points outside the axis read, and whether that moves with them (1), against them (-1) or not at all."""
        direction = hlo.full_like(points, 1)
        if self.padding == ZEROS:
            return points, direction
        if self.padding == REFLECTION:
            margin, span = (0, sizes.maximum(size - 1, 1)) if self.align_corners else (0.5, size)
            phase = hlo.remainder(abs(points + margin), 2 * span)
            direction = hlo.select((phase > span) ^ (points + margin < 0), -direction, direction)
            points = hlo.minimum(phase, 2 * span - phase) - margin
        direction = hlo.select((points > 0) & (points < size - 1), direction, 0)
        return hlo.select(hlo.is_nan(points), for_nan, hlo.clamp(points, 0, size - 1)), direction


def _cubic_slope(gap: Value, a: float = -0.75) -> Value:
    distance = abs(gap)
    near = (3 * (a + 2) * distance - 2 * (a + 3)) * distance
    far = (3 * a * distance - 10 * a) * distance + 8 * a
    return hlo.sign(gap) * hlo.select(distance < 1, near, far)


def _place(x: Value, around: Sequence[Neighbours]) -> tuple[list[Value], list[int]]:
    """The indices of every neighbour, and the axes of `x` that they index."""
    batch = hlo.iota([x.shape[0], *[1] * len(around)], 0, torch.int32)
    return [batch, *(each.position for each in around)], [0, *range(2, x.rank)]


def _if_inside(around: Sequence[Neighbours], terms: Value) -> Value:
    return hlo.select(functools.reduce(hlo.bitwise_and, [each.inside for each in around]), terms, 0)


def _product(factors: Sequence[Value]) -> Value:
    return functools.reduce(hlo.multiply, factors)


@rule(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback, widen="x grid")
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    around = Sampler(mode, padding, align_corners).neighbours(x, grid)
    pixels = hlo.gather(x, *_place(x, around), at=1)  # with the channels first
    weights = _product([each.weight for each in around])
    # A point that is not finite has NaN weights, which show in an image and not in a volume.
    terms = _if_inside(around, pixels) * weights if x.rank == 4 else _if_inside(around, pixels * weights)
    return hlo.swap_axes(hlo.reduce_sum(terms, range(1, 1 + len(around))), 0, 1)


@rule(
    aten.grid_sampler_2d_backward,
    aten.grid_sampler_3d_backward,
    aten._grid_sampler_2d_cpu_fallback_backward,
    widen="grad x grid",
)
def grid_sample_backward(
    grad: Value, x: Value, grid: Value, mode: int, padding: int, align_corners: bool, *wanted: list[bool]
) -> list[Value]:
    around = Sampler(mode, padding, align_corners).neighbours(x, grid)
    rank, place, weights = len(around), _place(x, around), [each.weight for each in around]
    grad = hlo.reshape(hlo.swap_axes(grad, 0, 1), [x.shape[1], *[1] * rank, *grid.shape[:-1]])
    by_x = hlo.scatter(hlo.full_like(x, 0), *place, _if_inside(around, grad * _product(weights)), 1, hlo.add)
    if mode == NEAREST:
        return [by_x, hlo.full_like(grid, 0)]
    pull = hlo.reduce_sum(_if_inside(around, hlo.gather(x, *place, at=1) * grad), [0])
    by_grid = [
        hlo.reduce_sum(_product([pull, each.slope, *weights[:axis], *weights[axis + 1 :]]), range(rank))
        for axis, each in enumerate(around)
    ]
    return [by_x, hlo.stack(by_grid[::-1], rank + 1)]


@rule(aten.cudnn_grid_sampler, widen="x grid")
def cudnn_grid_sample(x: Value, grid: Value) -> Value:
    return grid_sample(x, grid, LINEAR, ZEROS, True)


@rule(aten.cudnn_grid_sampler_backward, widen="x grid grad")
def cudnn_grid_sample_backward(x: Value, grid: Value, grad: Value) -> list[Value]:
    return grid_sample_backward(grad, x, grid, LINEAR, ZEROS, True)


@rule(aten.affine_grid_generator, widen="theta")
def affine_grid(theta: Value, shape: list[Size], align_corners: bool, *, out: TensorType) -> Value:
    def column(index: int) -> Value:
        return hlo.broadcast_in_dim(hlo.select_index(theta, 2, index), out.shape, [0, len(out.shape) - 1])

    grid = column(len(shape) - 2)
    for index, axis in enumerate(reversed(range(1, len(shape) - 1))):
        size = out.shape[axis]
        span = sizes.maximum(size - 1, 1) if align_corners else size
        centres = (hlo.arange(size) * 2 + (1 - size)).to(theta.dtype) / span
        grid += hlo.broadcast_in_dim(centres, out.shape, [axis]) * column(index)
    return grid
