"""Convolutions and their gradients. Half-precision operands stay as they are, and their sums are kept in float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Shape, Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn.spatial import along, cropped, per_axis

aten = torch.ops.aten


class Geometry(NamedTuple):
    """A plain convolution from a `wide` tensor to a `narrow` one. Any two of these and the kernel give the third."""

    strides: list[int]
    padding: list[tuple[Size, Size]]
    dilations: list[int]
    groups: int

    @classmethod
    def of(
        cls, kernel: Value, strides: list[int], padding: list[Size] | str, dilations: list[int], groups: int
    ) -> "Geometry":
        rank = kernel.rank - 2
        strides, dilations = per_axis(strides, rank), per_axis(dilations, rank)
        if isinstance(padding, str):
            totals = [gap * (size - 1) if padding == "same" else 0 for size, gap in zip(kernel.shape[2:], dilations)]
            sides = [(sizes.floor_divide(total, 2), sizes.ceil_divide(total, 2)) for total in totals]
        else:
            sides = [(amount, amount) for amount in per_axis(padding, rank)]
        return cls(strides, sides, dilations, groups)

    @property
    def is_static(self) -> bool:
        return sizes.is_static([*self.strides, *self.dilations, self.groups])

    def narrow(self, wide: Value, kernel: Value, shape: Shape) -> Value:
        if 0 in (*wide.shape, *kernel.shape):
            return _zeros(shape, wide)
        if not self.is_static:
            return self._narrow_from_patches(wide, kernel, shape)
        dtype = hlo.widened(wide.dtype)
        return hlo.convolution(wide, kernel, self.strides, self.padding, self.dilations, None, self.groups, dtype)

    def _narrow_from_patches(self, wide: Value, kernel: Value, shape: Shape) -> Value:
        """The op's attributes cannot depend on the call, as `groups=x.shape[1]` does. A product of patches can."""
        outputs, inputs, *lengths = kernel.shape
        for axis, stride, sides, gap in zip(range(2, wide.rank), self.strides, self.padding, self.dilations):
            positions = hlo.unsqueeze(hlo.arange(shape[axis]) * stride, 1) + hlo.arange(kernel.shape[axis]) * gap
            wide = hlo.take(hlo.pad_axis(wide, 0, 2 * axis - 2, *sides), positions, 2 * axis - 2)
        patches = hlo.reshape(wide, [shape[0], self.groups, inputs, *wide.shape[2:]])
        kernel = hlo.reshape(kernel, [self.groups, sizes.floor_divide(outputs, self.groups), inputs, *lengths])
        summed = list(range(2, kernel.rank)), list(range(2, patches.rank, 2))
        total = hlo.dot_general(kernel, patches, summed, ([0], [1]), hlo.widened(wide.dtype), "conv")
        return hlo.reshape(hlo.move_axis(total, 2, 0), shape)

    def _refuse_if_dynamic(self, what: str) -> None:
        if not self.is_static:
            raise UnsupportedError(f"the strides, dilations and groups of {what} cannot be dynamic")

    def wide(self, narrow: Value, kernel: Value, shape: Shape) -> Value:
        self._refuse_if_dynamic("a transposed convolution or a convolution's gradient")
        if 0 in (*narrow.shape, *kernel.shape):
            return _zeros(shape, narrow)
        padding = []
        for axis, (stride, (low, _), gap) in enumerate(zip(self.strides, self.padding, self.dilations), 2):
            before = gap * (kernel.shape[axis] - 1) - low
            after = shape[axis] + low - 1 - (narrow.shape[axis] - 1) * stride
            padding.append((before, _static_or(after, before + max(stride, gap) - 1)))
        kernel, steps = _transposed(kernel, self.groups), [1] * len(padding)
        dtype = hlo.widened(narrow.dtype)
        total = hlo.convolution(narrow, kernel, steps, padding, self.dilations, self.strides, self.groups, dtype)
        return cropped(total, shape[2:])

    def kernel(self, wide: Value, narrow: Value, shape: Shape) -> Value:
        """Sums over the batch, so batch and channels change places, and so do strides and dilations."""
        self._refuse_if_dynamic("a convolution's gradient")
        if 0 in (*wide.shape, *narrow.shape):
            return _zeros(shape, wide)
        padding = []
        for axis, (stride, (low, high), gap) in enumerate(zip(self.strides, self.padding, self.dilations), 2):
            reach = (narrow.shape[axis] - 1) * stride + (shape[axis] - 1) * gap + 1
            padding.append((low, _static_or(reach - low - wide.shape[axis], high)))
        wide, narrow, dtype = hlo.swap_axes(wide, 0, 1), hlo.swap_axes(narrow, 0, 1), hlo.widened(wide.dtype)
        total = hlo.convolution(wide, narrow, self.dilations, padding, self.strides, None, 1, dtype, self.groups)
        return cropped(hlo.swap_axes(total, 0, 1), shape[2:])


def _zeros(shape: Shape, operand: Value) -> Value:
    return hlo.full(shape, 0, hlo.widened(operand.dtype))


def _static_or(exact: Size, enough: Size) -> Size:
    """Padding is an attribute of the op, so where it depends on the call we pad enough and crop the result."""
    return enough if sizes.is_symbolic(sizes.plain(exact)) else exact


def _transposed(kernel: Value, groups: int) -> Value:
    """Mirror the kernel, and exchange inputs with outputs inside each group."""
    outputs, inputs, *space = kernel.shape
    kernel, share = hlo.reverse(kernel, range(2, kernel.rank)), sizes.floor_divide(outputs, groups)
    if groups == 1:
        return hlo.swap_axes(kernel, 0, 1)
    grouped = hlo.reshape(kernel, [groups, share, inputs, *space])
    return hlo.reshape(
        grouped if 1 in (share, inputs) else hlo.swap_axes(grouped, 1, 2), [groups * inputs, share, *space]
    )


@rule(aten.convolution, aten._convolution)
def convolution(
    x: Value,
    kernel: Value,
    bias: Value | None,
    strides: list[int],
    padding: list[Size] | str,
    dilations: list[int],
    transposed: bool,
    output_padding: Sequence[Size],  # already counted in the result's shape
    groups: int,
    *kernel_choice: Any,
    out: TensorType,
) -> Value:
    if 0 in out.shape:
        return hlo.full(out.shape, 0, out.dtype)
    geometry = Geometry.of(kernel, strides, padding, dilations, groups)
    batched = x.rank == kernel.rank
    x, shape = (x, out.shape) if batched else (hlo.unsqueeze(x, 0), (1, *out.shape))
    total = (geometry.wide if transposed else geometry.narrow)(x, kernel, shape)
    if bias is not None:
        total += along(bias.to(total.dtype), total, 1)
    return (total if batched else hlo.squeeze(total, [0])).to(out.dtype)


@rule(aten.conv1d, aten.conv2d, aten.conv3d, aten._convolution_mode)
def plain_convolution(
    x: Value,
    kernel: Value,
    bias: Value | None,
    strides: list[int],
    padding: list[Size] | str,
    dilations: list[int],
    groups: int,
    *,
    out: TensorType,
) -> Value:
    return convolution(x, kernel, bias, strides, padding, dilations, False, (), groups, out=out)


@rule(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def transposed_convolution(
    x: Value,
    kernel: Value,
    bias: Value | None,
    strides: list[int],
    padding: list[Size],
    output_padding: list[Size],
    groups: int,
    dilations: list[int],
    *,
    out: TensorType,
) -> Value:
    return convolution(x, kernel, bias, strides, padding, dilations, True, output_padding, groups, out=out)


@rule(aten.convolution_backward)
def convolution_backward(
    grad: Value,
    x: Value,
    kernel: Value,
    bias_shape: list[Size] | None,
    strides: list[int],
    padding: list[Size],
    dilations: list[int],
    transposed: bool,
    output_padding: list[Size],
    groups: int,
    wanted: list[bool],
) -> list[Value | None]:
    geometry = Geometry.of(kernel, strides, padding, dilations, groups)
    wide, narrow = (grad, x) if transposed else (x, grad)
    gradients = (
        lambda: cropped((geometry.narrow if transposed else geometry.wide)(grad, kernel, x.shape), x.shape[2:]),
        lambda: geometry.kernel(wide, narrow, kernel.shape),
        lambda: hlo.reduce_sum(hlo.widen(grad), [0, *range(2, grad.rank)]),
    )
    return [gradient().to(grad.dtype) if needed else None for gradient, needed in zip(gradients, wanted)]
