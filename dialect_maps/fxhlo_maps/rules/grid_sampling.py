"""Reading an image or a volume at the points of a grid, its gradients, and affine grids."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.resizing import cubic

aten = torch.ops.aten

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


class Neighbour(NamedTuple):
    """Along one axis, one of the pixels that each point reads. `slope` is the weight's derivative by the grid."""

    position: Value
    inside: Value
    weight: Value
    slope: Value


class Sampler(NamedTuple):
    mode: int
    padding: int
    align_corners: bool

    def corners(self, x: Value, grid: Value) -> Iterator[tuple[Neighbour, ...]]:
        """Every choice of one neighbour along each axis. The grid lists the axes from last to first."""
        points = [hlo.select_index(grid, grid.rank - 1, x.rank - 1 - axis) for axis in range(2, x.rank)]
        return itertools.product(*map(self._neighbours, points, x.shape[2:]))

    def _neighbours(self, points: Value, size: Size) -> list[Neighbour]:
        rate = hlo.as_value(size - 1 if self.align_corners else size, points.dtype) * 0.5
        points = (points + 1) * rate if self.align_corners else (points + 1) * rate - 0.5

        def neighbour(position: Value, weight: Value, slope: Value) -> Neighbour:
            inside = (position >= 0) & (position < size)
            return Neighbour(hlo.select(inside, position, 0).to(torch.int32), inside, weight, slope)

        if self.mode == CUBIC:  # pads each neighbour, where the other modes pad the point
            left = hlo.floor(points)
            gaps = {offset: points - left - offset for offset in (-1, 0, 1, 2)}
            return [
                neighbour(self._padded(left + offset, size)[0], cubic(abs(gap)), _cubic_slope(gap) * rate)
                for offset, gap in gaps.items()
            ]
        points, direction = self._padded(points, size)
        if self.mode == NEAREST:
            return [neighbour(hlo.round_half_even(points), hlo.full_like(points, 1), hlo.full_like(points, 0))]
        left, slope = hlo.floor(points), direction * rate
        return [neighbour(left, 1 - (points - left), -slope), neighbour(left + 1, points - left, slope)]

    def _padded(self, points: Value, size: Size) -> tuple[Value, Value]:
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
        # Eager's two kernels send NaN to opposite ends.
        for_nan = 0 if points.rank == 3 else size - 1
        return hlo.select(hlo.is_nan(points), for_nan, hlo.clamp(points, 0, size - 1)), direction


def _cubic_slope(gap: Value, a: float = -0.75) -> Value:
    distance = abs(gap)
    near = (3 * (a + 2) * distance - 2 * (a + 3)) * distance
    far = (3 * a * distance - 10 * a) * distance + 8 * a
    return hlo.sign(gap) * hlo.select(distance < 1, near, far)


def _place(x: Value, corner: Sequence[Neighbour]) -> tuple[list[Value], list[int]]:
    """The indices of a corner, and the axes of `x` that they index."""
    batch = hlo.iota(corner[0].position.shape, 0, torch.int32)
    return [batch, *(each.position for each in corner)], [0, *range(2, x.rank)]


def _if_inside(corner: Sequence[Neighbour], terms: Value) -> Value:
    """The terms have the channels as their first axis."""
    return hlo.select(functools.reduce(hlo.bitwise_and, [each.inside for each in corner]), terms, 0)


def _product(factors: Sequence[Value]) -> Value:
    return functools.reduce(hlo.multiply, factors)


@rule(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback, widen="x grid")
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    terms = []
    for corner in Sampler(mode, padding, align_corners).corners(x, grid):
        pixels, weight = hlo.gather(x, *_place(x, corner), at=1), _product([each.weight for each in corner])
        # A point that is not finite has NaN weights, which show in an image and not in a volume.
        terms.append(_if_inside(corner, pixels) * weight if x.rank == 4 else _if_inside(corner, pixels * weight))
    return hlo.swap_axes(functools.reduce(hlo.add, terms), 0, 1)


@rule(
    aten.grid_sampler_2d_backward,
    aten.grid_sampler_3d_backward,
    aten._grid_sampler_2d_cpu_fallback_backward,
    widen="grad x grid",
)
def grid_sample_backward(
    grad: Value, x: Value, grid: Value, mode: int, padding: int, align_corners: bool, *wanted: list[bool]
) -> list[Value]:
    grad = hlo.swap_axes(grad, 0, 1)
    by_x = hlo.full_like(x, 0)
    by_grid = [hlo.full(grid.shape[:-1], 0, grid.dtype)] * (x.rank - 2)
    for corner in Sampler(mode, padding, align_corners).corners(x, grid):
        weights = [each.weight for each in corner]
        by_x = hlo.scatter(by_x, *_place(x, corner), _if_inside(corner, grad * _product(weights)), 1, hlo.add)
        if mode != NEAREST:
            pull = hlo.reduce_sum(_if_inside(corner, hlo.gather(x, *_place(x, corner), at=1) * grad), [0])
            for axis, each in enumerate(corner):
                by_grid[axis] += _product([pull, each.slope, *weights[:axis], *weights[axis + 1 :]])
    return [by_x, hlo.stack(by_grid[::-1], grid.rank - 1)]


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
