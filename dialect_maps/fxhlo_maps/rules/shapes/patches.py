"""Moving pixels between space and channels: the shuffles, `unfold` and `fold`."""

from collections.abc import Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn.spatial import add_at, per_axis

aten = torch.ops.aten


def _regrouped(x: Value, parts: Sequence[Size], order: Sequence[int], out: TensorType) -> Value:
    """Split each image into axes of these sizes, reorder them, and join them again."""
    split = hlo.reshape(x, [sizes.product(x.shape[:-3]), *parts])
    return hlo.reshape(hlo.transpose(split, [0, *(axis + 1 for axis in order)]), out.shape)


@rule(aten.pixel_shuffle)
def pixel_shuffle(x: Value, factor: int, *, out: TensorType) -> Value:
    return _regrouped(x, [out.shape[-3], factor, factor, *x.shape[-2:]], [0, 3, 1, 4, 2], out)


@rule(aten.pixel_unshuffle)
def pixel_unshuffle(x: Value, factor: int, *, out: TensorType) -> Value:
    for size in x.shape[-2:]:
        hlo.require(sizes.equal(sizes.modulo(size, factor), 0), f"the image's sides must be multiples of {factor}")
    return _regrouped(x, [x.shape[-3], out.shape[-2], factor, out.shape[-1], factor], [0, 2, 4, 1, 3], out)


@rule(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(x: Value, groups: Size) -> Value:
    grouped = hlo.reshape(x, hlo.replaced(x.shape, 1, groups, sizes.floor_divide(x.shape[1], groups)))
    return hlo.reshape(hlo.swap_axes(grouped, 1, 2), x.shape)


def _patch_positions(size: Size, length: int, dilation: int, padding: int, stride: int) -> Value:
    """For each offset within a patch and each patch, the position in the padded axis."""
    shape = length, hlo.window_count(size, length, stride, (padding, padding), dilation)
    return hlo.iota(shape, 0) * dilation + hlo.iota(shape, 1) * stride


@rule(aten.im2col)
def unfold(
    x: Value, lengths: list[int], dilations: list[int], padding: list[int], strides: list[int], *, out: TensorType
) -> Value:
    settings = [per_axis(setting, 2) for setting in (lengths, dilations, padding, strides)]
    rows, columns = map(_patch_positions, x.shape[-2:], *settings)
    margins = [0] * (x.rank - 2) + settings[2]
    patches = hlo.take(hlo.take(hlo.pad(x, 0, margins, margins), columns, x.rank - 1), rows, x.rank - 2)
    return hlo.reshape(hlo.swap_axes(patches, -3, -2), out.shape)


@rule(aten.col2im, widen="x")
def fold(
    x: Value,
    space: list[Size],
    lengths: list[int],
    dilations: list[int],
    padding: list[int],
    strides: list[int],
    *,
    out: TensorType,
) -> Value:
    settings = [per_axis(setting, 2) for setting in (lengths, dilations, padding, strides)]
    rows, columns = map(_patch_positions, out.shape[-2:], *settings)
    patches = hlo.reshape(x, [*out.shape[:-2], *settings[0], rows.shape[1], columns.shape[1]])
    image = hlo.swap_axes(patches, -3, -2)
    for axis, positions, margin in zip((x.rank - 1, x.rank), (rows, columns), settings[2]):
        padded = add_at(image, positions, axis, out.shape[axis] + 2 * margin)
        image = hlo.slice_axis(padded, axis, margin, out.shape[axis])
    return image
