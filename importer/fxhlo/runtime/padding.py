"""Between a call's exact shapes and those of a bounded module."""

from collections.abc import Sequence

import torch

from fxhlo.signature import Slot


def padded(slot: Slot, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.shape == slot.padded_shape or slot.padded_shape is None:
        return tensor
    whole = tensor.new_zeros(slot.padded_shape)
    whole[tuple(map(slice, tensor.shape))] = tensor.detach()
    return whole


def cropped(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A copy, which lies in memory as eager's result does and does not keep the padding alive."""
    if tensor.shape == tuple(shape):
        return tensor
    return tensor[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)
