"""Convolutions for which XLA has only a slow kernel: depthwise ones, and those in three dimensions."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms import editing
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value, channels
from fxhlo_maps.targets import cpu

_FEWEST_RESULTS = 2**12
_MOST_PHASES, _MOST_PLANES = 64, 32  # each is a convolution to compile


def convolution(op: Any, x: Value, kernel: Value) -> Value | None:
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    settings = "window_strides", "lhs_dilation", "rhs_dilation", "padding"
    if not all(name in op.attributes for name in settings) or "window_reversal" in op.attributes:
        return None
    if op.attributes["batch_group_count"].value != 1 or not x.dtype.is_floating_point or x.dtype != kernel.dtype:
        return None
    strides, spacings, dilations = (list(op.attributes[name]) for name in settings[:3])
    padding, groups = np.array(op.attributes["padding"]).tolist(), op.attributes["feature_group_count"].value
    x = hlo.transpose(
        x, [numbers.input_batch_dimension, numbers.input_feature_dimension, *numbers.input_spatial_dimensions]
    )
    features = [numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension]
    kernel = hlo.transpose(kernel, [*features, *numbers.kernel_spatial_dimensions])
    order = [numbers.output_batch_dimension, numbers.output_feature_dimension, *numbers.output_spatial_dimensions]
    shape = [op.result.type.shape[axis] for axis in order]
    if math.prod(shape) < _FEWEST_RESULTS or 0 in kernel.shape:
        return None
    if cpu.is_depthwise(kernel, groups):
        spread = hlo.pad(
            channels.channels_last(x), 0, [0] * x.rank, [0] * x.rank, [0, *(gap - 1 for gap in spacings), 0]
        )
        total = cpu.shifted_products(channels.channels_first(spread), kernel, None, strides, padding, dilations, shape)
    elif x.rank == 5 and {*strides, *dilations} == {1} and 1 < math.prod(spacings) <= _MOST_PHASES:
        total = _by_phases(x, kernel, spacings, [low for low, _ in padding], groups, shape)
    elif x.rank == 5 and {*spacings} == {1} and kernel.shape[2] <= _MOST_PLANES:
        total = _by_planes(x, kernel, strides, padding, dilations, groups)
    else:
        return None
    return hlo.transpose(total, np.argsort(order).tolist()).to(editing.dtype_of(op.result))


def _by_planes(
    x: Value, kernel: Value, strides: list[int], padding: Sequence[Any], dilations: list[int], groups: int
) -> Value:
    """A sum of convolutions in two dimensions, one for each plane of the kernel. The input's planes are their batch."""
    x, planes = hlo.pad_axis(channels.channels_last(x), 0, 1, *padding[0]), []
    depth = hlo.window_count(x.shape[1], kernel.shape[2], strides[0], (0, 0), dilations[0])
    for plane in range(kernel.shape[2]):
        images = hlo.slice_axis(x, 1, plane * dilations[0], depth, strides[0])
        images = channels.channels_first(hlo.reshape(images, [x.shape[0] * depth, *x.shape[2:]]))
        taps, dtype = hlo.select_index(kernel, 2, plane), hlo.widened(x.dtype)
        planes.append(hlo.convolution(images, taps, strides[1:], padding[1:], dilations[1:], None, groups, dtype))
    total = channels.channels_last(functools.reduce(hlo.add, planes))
    return channels.channels_first(hlo.reshape(total, [x.shape[0], depth, *total.shape[1:]]))


def _by_phases(
    x: Value, kernel: Value, spacings: Sequence[int], lows: Sequence[int], groups: int, shape: Sequence[int]
) -> Value:
    """Every result at the same position modulo the spacing meets the same taps, so it is a plain convolution."""
    counts, dtype = [-(-size // gap) for size, gap in zip(shape[2:], spacings)], hlo.widened(x.dtype)
    phases, ones = [], [1] * len(counts)
    for phase in itertools.product(*map(range, spacings)):
        taps, padding = kernel, []
        for axis, (position, gap, low, count) in enumerate(zip(phase, spacings, lows, counts), 2):
            first = (low - position) % gap
            taps = hlo.slice_axis(taps, axis, first, len(range(first, kernel.shape[axis], gap)), gap)
            before = (low - position - first) // gap
            padding.append((before, count + taps.shape[axis] - 1 - x.shape[axis] - before))
        if 0 in taps.shape:
            phases.append(hlo.full([shape[0], *counts, shape[1]], 0, dtype))
        else:
            phases.append(channels.channels_last(_by_planes(x, taps, ones, padding, ones, groups)))
    rank = len(counts)
    woven = hlo.reshape(hlo.stack(phases, rank + 1), [shape[0], *counts, *spacings, shape[1]])
    woven = hlo.transpose(woven, [0, *(at for axis in range(1, rank + 1) for at in (axis, axis + rank)), 2 * rank + 1])
    woven = hlo.reshape(woven, [shape[0], *(count * gap for count, gap in zip(counts, spacings)), shape[1]])
    for axis, size in enumerate(shape[2:], 1):
        woven = hlo.slice_axis(woven, axis, 0, size)
    return channels.channels_first(woven)
