"""torchvision's deformable convolution: each tap of the kernel reads the image at an offset of its own."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxhlo_maps.decompositions.table import decomposition
from fxhlo_maps.hlo import widened


class _Corner(NamedTuple):
    """One of the four pixels around each point. All are [images, groups of offsets, 1, points]."""

    place: Tensor
    is_inside: Tensor
    weight: Tensor
    slopes: tuple[Tensor, Tensor]  # of the weight, along y and x

    def read(self, pixels: Tensor) -> Tensor:
        return torch.where(self.is_inside, pixels.gather(3, self.place.expand(-1, -1, pixels.shape[2], -1)), 0)


class _Taps:
    """The points are the kernel's taps, each at every position of the result."""

    def __init__(self, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, *settings: Any) -> None:
        *steps, self.groups, self.offset_groups, has_mask = settings
        self.dtype, self.sizes, self.taps = widened(x.dtype), x.shape[2:], weight.shape[2] * weight.shape[3]
        self.pixels = self.by_offsets(x)
        self.kernel = weight.to(self.dtype).flatten(1).unflatten(0, (self.groups, -1))
        self.mask = mask.to(self.dtype).unflatten(1, (self.offset_groups, 1, -1)).flatten(3) if has_mask else 1
        offset = offset.to(self.dtype).unflatten(1, (self.offset_groups, 1, *weight.shape[2:], 2))
        self.coordinates = []
        for axis in range(2):
            stride, padding, dilation = steps[axis::2]
            positions = torch.arange(offset.shape[6 + axis]).unsqueeze(1 - axis) * stride - padding
            taps = torch.arange(weight.shape[2 + axis]).unsqueeze(1 - axis)[..., None, None] * dilation
            self.coordinates.append((offset.select(5, axis) + (positions + taps)).flatten(3))

    def by_offsets(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).unflatten(1, (self.offset_groups, -1)).flatten(3)

    def corners(self) -> Iterator[_Corner]:
        (y, x), (height, width) = self.coordinates, self.sizes
        for down, right in itertools.product((0, 1), repeat=2):
            row, column = y.floor() + down, x.floor() + right
            a, b = (y - y.floor() if down else 1 - (y - y.floor())), (x - x.floor() if right else 1 - (x - x.floor()))
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            place = torch.where(is_inside, row.long() * width + column.long(), 0)
            yield _Corner(place, is_inside, a * b, (b if down else -b, a if right else -a))

    def samples(self) -> Tensor:
        return _total(corner.weight * corner.read(self.pixels) for corner in self.corners())

    def columns(self, samples: Tensor) -> Tensor:
        """As [images, groups, channels and taps, positions]."""
        masked = (samples * self.mask).flatten(1, 2).unflatten(2, (self.taps, -1))
        return masked.flatten(1, 2).unflatten(1, (self.groups, -1))


def _total(terms: Iterator[Tensor]) -> Tensor:
    return sum(terms, next(terms))


@decomposition("torchvision.deform_conv2d.default")
def convolve(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    taps = _Taps(x, weight, offset, mask, *settings)
    result = torch.einsum("goi,ngip->ngop", taps.kernel, taps.columns(taps.samples())).flatten(1, 2) + bias[:, None]
    return result.unflatten(2, offset.shape[2:]).to(x.dtype)


@decomposition("torchvision._deform_conv2d_backward.default")
def convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any
) -> list[Tensor]:
    taps = _Taps(x, weight, offset, mask, *settings)
    samples, grouped = taps.samples(), grad.to(taps.dtype).flatten(2).unflatten(1, (taps.groups, -1))
    of_weight = torch.einsum("ngop,ngip->goi", grouped, taps.columns(samples))
    of_columns = torch.einsum("goi,ngop->ngip", taps.kernel, grouped).reshape(samples.shape)
    of_mask = (of_columns * samples).sum(2) if settings[-1] else torch.zeros_like(mask)
    of_samples, of_pixels = of_columns * taps.mask, torch.zeros_like(taps.pixels)
    for corner in taps.corners():
        shares = torch.where(corner.is_inside, corner.weight * of_samples, 0)
        of_pixels = of_pixels.scatter_add(3, corner.place.expand_as(shares), shares)
    slopes = (_total(each.slopes[axis] * each.read(taps.pixels) for each in taps.corners()) for axis in range(2))
    of_offset = torch.stack([(of_samples * slope).sum(2).unflatten(2, (taps.taps, -1)) for slope in slopes], 3)
    found = of_pixels, of_weight, of_offset, of_mask, grouped.sum((0, 3))
    return [each.reshape(like.shape).to(like.dtype) for each, like in zip(found, (x, weight, offset, mask, bias))]
