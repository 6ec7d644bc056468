"""New tensors. Their shapes and dtypes are the node's own."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Operand, Scalar, TensorType, Value
from fxhlo_maps.registry import rule

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@rule(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten.empty_permuted)
def zeros(*shape: Any, out: TensorType) -> Value:
    """Uninitialised memory may hold anything, and so it may hold zeros."""
    return hlo.full(out.shape, 0, out.dtype)


@rule(aten.ones, aten.ones_like, aten.new_ones)
def ones(*shape: Any, out: TensorType) -> Value:
    return hlo.full(out.shape, 1, out.dtype)


@rule(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor, prims.fill)
def full(*shape_and_fill: Operand, out: TensorType) -> Value:
    return hlo.full(out.shape, shape_and_fill[-1], out.dtype)


@rule(aten.arange.default)
def arange(end: Scalar, *, out: TensorType) -> Value:
    return arange_from(0, end, out=out)


@rule(aten.arange.start, aten.arange.start_step)
def arange_from(start: Scalar, end: Scalar, step: Scalar = 1, *, out: TensorType) -> Value:
    if hlo.is_number(start, 0) and hlo.is_number(step, 1):
        return hlo.arange(out.shape[0], hlo.widened(out.dtype)).to(out.dtype)
    # Eager works in 64 bits, and rounds once.
    whole = hlo.is_integer(out.dtype) or not any(isinstance(number, float) for number in (start, step))
    dtype = torch.int64 if whole else torch.float64
    return (hlo.arange(out.shape[0], dtype) * hlo.as_value(step, dtype) + hlo.as_value(start, dtype)).to(out.dtype)


@rule(prims.iota)
def iota(length: Scalar, *, start: Scalar, step: Scalar, out: TensorType) -> Value:
    return hlo.arange(length, out.dtype) * step + start
