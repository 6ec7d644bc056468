"""Ops that name one of eager's own kernels, as the general ops that mean the same."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxhlo_maps.decompositions.table import decomposition
from fxhlo_maps.errors import UnsupportedError

aten, prims = torch.ops.aten, torch.ops.prims


@decomposition(aten._slow_conv2d_forward, aten.slow_conv3d_forward, aten.slow_conv_dilated2d, aten.slow_conv_dilated3d)
@decomposition(aten.thnn_conv2d, aten.slow_conv3d)
def convolution(
    x: Tensor, weight: Tensor, size: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1
) -> Tensor:
    return (torch.conv2d if weight.dim() == 4 else torch.conv3d)(x, weight, bias, stride, padding, dilation)


@decomposition(aten.slow_conv_transpose2d, aten.slow_conv_transpose3d)
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    size: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
) -> Tensor:
    convolve = torch.conv_transpose2d if weight.dim() == 4 else torch.conv_transpose3d
    return convolve(x, weight, bias, stride, padding, output_padding, 1, dilation)


@decomposition(aten.conv_tbc)
def time_first_convolution(x: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    return torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, 1, pad).permute(2, 0, 1)


@decomposition(aten._add_relu)
def add_relu(x: Tensor, y: Any, alpha: Any = 1) -> Tensor:
    return torch.add(x, y, alpha=alpha).relu()


@decomposition(aten._aminmax)
def smallest_and_largest(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return tuple(torch.aminmax(x, dim=dim, keepdim=keepdim))


@decomposition(aten._stack)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.stack(tensors, dim)


@decomposition(aten._is_all_true)
def all_true(x: Tensor) -> Tensor:
    return x.all()


@decomposition(aten._is_any_true)
def any_true(x: Tensor) -> Tensor:
    return x.any()


@decomposition(aten.polygamma_)
def polygamma_in_place(x: Tensor, order: int) -> Tensor:
    """Its arguments are not in the order of `polygamma`'s."""
    return x.copy_(torch.polygamma(order, x))


@decomposition(aten.bilinear)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Eager goes through `_trilinear`, whose fake kernel fixes dynamic sizes."""
    product = torch.einsum("...oj,...j->...o", torch.einsum("...i,oij->...oj", a, weight), b)
    return product if bias is None else product + bias


@decomposition(aten._trilinear)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """`axes` lists those that each of the three operands lacks, and then those to sum over."""
    rank = a.dim() + len(axes[0])
    *lacking, summed = ({axis % rank for axis in listed} for listed in axes[:4])
    own = [[axis for axis in range(rank) if axis not in each] for each in lacking]
    kept = [axis for axis in range(rank) if axis not in summed]
    product = torch.einsum(
        a, own[0], b, own[1], c, own[2], [axis for axis in kept if any(axis in each for each in own)]
    )
    return product[tuple(slice(None) if any(axis in each for each in own) else None for axis in kept)]


@decomposition(aten._compute_linear_combination)
def linear_combination(x: Tensor, coefficients: Tensor) -> Tensor:
    return (coefficients.to(x.dtype)[(..., *[None] * (x.dim() - 1))] * x).sum(1)


@decomposition(aten._weight_norm)
def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Any:
    """A vector has no other axes to take the norm over, and torch's decomposition reads no axes as all of them."""
    return direction / direction.abs() * length if direction.dim() == 1 and dim == 0 else NotImplemented


@decomposition(aten._weight_norm_interface)
def weight_norm_kernel(direction: Tensor, length: Tensor, dim: int = 0) -> Any:
    if direction.dim() == 1:
        raise UnsupportedError("torch traces the norms of a vector with the wrong shape: use torch._weight_norm")
    return NotImplemented


@decomposition(aten._weight_norm_interface_backward)
def weight_norm_backward(grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> Any:
    others = [axis for axis in range(grad.dim()) if axis != dim % grad.dim()]
    products = grad.to(norms.dtype) * direction
    along = (products.sum(others, keepdim=True) if others else products) / norms
    return (length / norms * (grad - direction * along / norms)).to(grad.dtype), along.to(length.dtype)


if hasattr(aten, "linalg__powsum"):  # older versions of torch lack it

    @decomposition(aten.linalg__powsum)
    def sum_of_powers(
        x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Tensor:
        return x.to(dtype or x.dtype).abs().pow(order).sum(dim, keepdim)
