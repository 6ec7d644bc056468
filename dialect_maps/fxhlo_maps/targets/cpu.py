"""For XLA's CPU back end, where the op that states a computation best is not the one that runs it fastest."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, TensorType, Value, channels, sizes
from fxhlo_maps.hlo.builder import current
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
    geometry = Geometry.of(kernel, strides, padding, dilations, groups)
    is_plain = geometry.is_static and not transposed and current().layout is None
    if not (is_plain and is_depthwise(kernel, groups)) or 0 in (*x.shape, *out.shape):
        return NotImplemented
    return shifted_products(x, kernel, bias, *geometry[:3], out.shape).to(out.dtype)


def is_depthwise(kernel: Value, groups: int) -> bool:
    outputs, inputs, *lengths = kernel.shape
    return sizes.is_static(kernel.shape) and inputs == 1 < groups == outputs and math.prod(lengths) <= _MOST_TAPS


def shifted_products(
    x: Value,
    kernel: Value,
    bias: Value | None,
    strides: Sequence[int],
    padding: Sequence[Sequence[Size]],
    dilations: Sequence[int],
    shape: Sequence[Size],
) -> Value:
    """A sum that covers all channels at once, in float32 at least. XLA's own kernel takes them one at a time."""
    outputs, _, *lengths = kernel.shape
    low, high = zip((0, 0), *padding, (0, 0))
    padded = hlo.pad(channels.channels_last(hlo.widen(x)), 0, low, high)
    start = hlo.full([outputs], 0, padded.dtype) if bias is None else hlo.widen(bias)
    # XLA would compute the padding, and all that leads to it, again for each tap. It would also drop a starting zero,
    # which is what turns -0 into 0.
    padded, taps, total = hlo.barrier([padded, hlo.move_axis(hlo.widen(kernel), 0, -1), start])
    for tap in itertools.product(*map(range, lengths)):
        shifted, weights = padded, taps
        for axis, (position, stride, gap) in enumerate(zip(tap, strides, dilations), 1):
            shifted = hlo.slice_axis(shifted, axis, position * gap, shape[axis + 1], stride)
            weights = hlo.slice_axis(weights, axis, position, 1)
        total += shifted * weights
    return channels.channels_first(total)


CPU = Target(rules={torch.ops.aten.convolution: depthwise_convolution})
