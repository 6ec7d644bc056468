"""torchvision's ops on boxes. They are registered by name, since they exist only once it is imported.

A region is a row of five numbers: its image, and its corners x1, y1, x2, y2.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Shape, Size, TensorType, Value
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.indexing.gathering import checked, count_true, counted, true_positions
from fxhlo_maps.rules.reductions.sorting import sort

_PIXEL = [0, 2, 3]  # the axes of an image batch that a point indexes. Its channels come last.


@rule("torchvision.nms.default", widen="boxes")
def suppress(boxes: Value, scores: Value, threshold: float, *, out: TensorType) -> Value:
    """From the best box down, each that is still kept drops the later ones that it overlaps."""
    order, count = sort(scores, 0, descending=True)[1], scores.shape[0]
    x1, y1, x2, y2 = columns = [hlo.take(hlo.select_index(boxes, 1, at), order, 0) for at in range(4)]
    areas = (x2 - x1) * (y2 - y1)
    # Eager compares in float64, which is the same as comparing with the threshold rounded down.
    limit = hlo.numpy_dtype(boxes.dtype).type(threshold)
    limit = float(limit if float(limit) <= threshold else np.nextafter(limit, type(limit)(-np.inf)))

    def drop_overlaps(index: Value, kept: Value) -> list[Value]:
        left, top, right, bottom, area, is_kept = (hlo.take(each, index, 0) for each in (*columns, areas, kept))
        width = hlo.maximum(hlo.minimum(x2, right) - hlo.maximum(x1, left), 0)
        shared = width * hlo.maximum(hlo.minimum(y2, bottom) - hlo.maximum(y1, top), 0)
        return [kept & ~(is_kept & (hlo.arange(count) > index) & (shared / (area + areas - shared) > limit))]

    (kept,) = hlo.for_loop(count, drop_overlaps, [hlo.full([count], True, torch.bool)])
    return hlo.take(order, true_positions(kept, counted(count_true(kept), out.shape[0])), 0)


def _columns(regions: Value, images: Size) -> tuple[Value, list[Value]]:
    """Each of shape [regions, 1, 1]."""
    image, *corners = (hlo.reshape(hlo.select_index(regions, 1, at), [regions.shape[0], 1, 1]) for at in range(5))
    return checked(image.to(hlo.INDEX), images), corners


def _cells(counts: Shape, dtype: torch.dtype) -> list[Value]:
    height, width = counts
    return [hlo.iota([1, height, 1], 1, dtype), hlo.iota([1, 1, width], 2, dtype)]


def _over_grid(rows: Value, columns: Value, step: Callable[..., list[Value]], start: list[Value]) -> list[Value]:
    """`step(row, column, *carried)` for each point of the largest of these grids."""
    height, width = (hlo.maximum(hlo.reduce_max(x.to(hlo.INDEX), range(x.rank)), 1) for x in (rows, columns))
    return hlo.for_loop(
        height * width, lambda at, *carried: step(at / width, hlo.remainder(at, width), *carried), start
    )


class _Axis(NamedTuple):
    """How the cells of each region are sampled along one axis of the image."""

    starts: Value
    length: Value  # of a cell
    samples: Value  # in a cell
    size: Size

    def neighbours(self, sample: Value) -> tuple[Value, list[tuple[Value, Value]]]:
        """Whether there is such a sample inside the image, and the two pixels around it with their weights."""
        sample, last = sample.to(self.starts.dtype), hlo.as_value(self.size - 1, self.starts.dtype)
        at = self.starts + (sample + 0.5) * self.length / self.samples
        counts = (sample < self.samples) & ~((at < -1) | (at > last + 1))
        low = hlo.floor(at := hlo.clamp(at, 0, last))
        return counts, [(low.to(hlo.INDEX), 1 - (at - low)), (hlo.minimum(low + 1, last).to(hlo.INDEX), at - low)]


class _Alignment:
    def __init__(self, regions: Value, shape: Shape, scale: float, cells: Shape, ratio: int, aligned: bool) -> None:
        self.image, corners = _columns(regions, shape[0])
        x1, y1, x2, y2 = (each * scale - (0.5 if aligned else 0) for each in corners)
        self.axes = []
        for start, end, cell, count, size in zip((y1, x1), (y2, x2), _cells(cells, regions.dtype), cells, shape[2:]):
            length = (end - start if aligned else hlo.maximum(end - start, 1)) / count
            samples = hlo.full_like(length, ratio) if ratio > 0 else hlo.ceil(length)
            self.axes.append(_Axis(start + cell * length, length, samples, size))
        self.count = hlo.unsqueeze(hlo.maximum(self.axes[0].samples * self.axes[1].samples, 1), 3)

    def accumulate(self, add: Callable[[Value, list[Value], Callable[[Value], Value]], Value], start: Value) -> Value:
        """`add(total, pixels, weighted)` for each of the four neighbours of each sample."""

        def neighbours(row: Value, column: Value) -> Iterator[tuple[list[Value], Callable[[Value], Value]]]:
            (has_row, rows), (has_column, columns) = self.axes[0].neighbours(row), self.axes[1].neighbours(column)
            counts = hlo.unsqueeze(has_row & has_column, 3)
            for y, a in rows:
                for x, b in columns:
                    yield [self.image, y, x], lambda v, w=a * b: hlo.select(counts, hlo.unsqueeze(w, 3) * v, 0)  # type: ignore[misc]

        def step(row: Value, column: Value, total: Value) -> list[Value]:
            for pixels, weighted in neighbours(row, column):
                total = add(total, pixels, weighted)
            return [total]

        return _over_grid(self.axes[0].samples, self.axes[1].samples, step, [start])[0]


@rule("torchvision.roi_align.default", widen="x regions")
def align(x: Value, regions: Value, scale: float, height: Size, width: Size, ratio: int, aligned: bool) -> Value:
    alignment = _Alignment(regions, x.shape, scale, (height, width), ratio, aligned)
    zeros = hlo.full([regions.shape[0], height, width, x.shape[1]], 0, x.dtype)
    total = alignment.accumulate(lambda total, pixels, weighted: total + weighted(hlo.gather(x, pixels, _PIXEL)), zeros)
    return hlo.move_axis(total / alignment.count, 3, 1)


@rule("torchvision._roi_align_backward.default", widen="grad regions")
def align_backward(grad: Value, regions: Value, scale: float, *settings: Any, out: TensorType) -> Value:
    alignment = _Alignment(regions, out.shape, scale, settings[:2], *settings[-2:])
    shares = hlo.move_axis(grad, 1, 3) / alignment.count
    return alignment.accumulate(
        lambda total, pixels, weighted: hlo.scatter(total, pixels, _PIXEL, weighted(shares), combine=hlo.add),
        hlo.full(out.shape, 0, grad.dtype),
    )


@rule("torchvision.roi_pool.default", widen="x regions")
def pool(x: Value, regions: Value, scale: float, height: Size, width: Size) -> list[Value]:
    """Each cell's maximum and where in its image that lies, or 0 and -1 for a cell outside the image."""
    image, corners = _columns(regions, x.shape[0])
    x1, y1, x2, y2 = (hlo.round_half_away(each * scale) for each in corners)

    def edges(start: Value, end: Value, cell: Value, count: Size, size: Size) -> list[Value]:
        length = hlo.maximum(end - start + 1, 1) / count
        bounds = hlo.floor(cell * length), hlo.ceil((cell + 1) * length)
        return [hlo.clamp((start + each).to(hlo.INDEX), 0, size) for each in bounds]

    cells = _cells((height, width), regions.dtype)
    (top, bottom), (left, right) = map(edges, (y1, x1), (y2, x2), cells, (height, width), x.shape[2:])

    def compare(row: Value, column: Value, best: Value, where: Value) -> list[Value]:
        row, column = top + row, left + column
        found = hlo.gather(x, [image, row, column], _PIXEL)
        is_better = hlo.unsqueeze((row < bottom) & (column < right), 3) & (found > best)
        place = hlo.unsqueeze(row * x.shape[3] + column, 3).to(torch.int32)
        return [hlo.select(is_better, found, best), hlo.select(is_better, place, where)]

    shape = [regions.shape[0], height, width, x.shape[1]]
    is_empty = hlo.broadcast_to(hlo.unsqueeze((bottom <= top) | (right <= left), 3), shape)
    least = hlo.select(is_empty, 0, hlo.as_value(torch.finfo(torch.float32).min, x.dtype))
    results = _over_grid(bottom - top, right - left, compare, [least, hlo.full(shape, -1, torch.int32)])
    return [hlo.move_axis(each, 3, 1) for each in results]


@rule("torchvision._roi_pool_backward.default", widen="grad")
def pool_backward(grad: Value, regions: Value, where: Value, *settings: Any, out: TensorType) -> Value:
    images, channels, height, width = out.shape
    places = [hlo.unsqueeze(_columns(regions, images)[0], 3), hlo.iota(grad.shape, 1), hlo.maximum(where, 0)]
    zeros = hlo.full([images, channels, height * width], 0, grad.dtype)
    return hlo.reshape(
        hlo.scatter(zeros, places, [0, 1, 2], hlo.select(where < 0, 0, grad), combine=hlo.add), out.shape
    )
