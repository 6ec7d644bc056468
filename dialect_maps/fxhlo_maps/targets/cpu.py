"""For XLA's CPU back end, where the op that states a computation best is not the one that runs it fastest."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, TensorType, Value, channels, sizes
from fxhlo_maps.rules.nn.convolution import Geometry
from fxhlo_maps.targets.target import Target

_MOST_TAPS = 81  # each is a few ops to compile


def depthwise_convolution(
    x: Value,
    kernel: Value,
    bias: Value | None,
    strides: list[int],
    padding: list[Size],
    dilations: list[int],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: int,
    *,
    out: TensorType,
) -> Any:
    """A sum of shifted products, which covers all channels at once. XLA's own kernel takes them one at a time."""
    geometry, (outputs, inputs, *lengths) = Geometry.of(kernel, strides, padding, dilations, groups), kernel.shape
    if transposed or not (geometry.is_static and sizes.is_static(kernel.shape)) or 0 in (*x.shape, *out.shape):
        return NotImplemented
    if not (inputs == 1 < groups == outputs and math.prod(lengths) <= _MOST_TAPS):
        return NotImplemented
    low, high = zip((0, 0), *geometry.padding, (0, 0))
    padded = hlo.pad(channels.channels_last(hlo.widen(x)), 0, low, high)
    start = hlo.full([outputs], 0, padded.dtype) if bias is None else hlo.widen(bias)
    # XLA would compute the padding, and all that leads to it, again for each tap. It would also drop a starting zero,
    # which is what turns -0 into 0.
    padded, taps, total = hlo.barrier([padded, hlo.move_axis(hlo.widen(kernel), 0, -1), start])
    for tap in itertools.product(*map(range, lengths)):
        shifted, weights = padded, taps
        for axis, (position, stride, gap) in enumerate(zip(tap, geometry.strides, geometry.dilations), 1):
            shifted = hlo.slice_axis(shifted, axis, position * gap, out.shape[axis + 1], stride)
            weights = hlo.slice_axis(weights, axis, position, 1)
        total += shifted * weights
    return channels.channels_first(total).to(out.dtype)


CPU = Target(rules={torch.ops.aten.convolution: depthwise_convolution})
