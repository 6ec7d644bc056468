"""New tensors. Their shapes and dtypes are the node's own."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import number_type
from fxhlo_maps.hlo import Operand, Scalar, Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.control.domains import checked_scalar

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@rule(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten.empty_permuted)
@rule(aten._efficientzerotensor, prims.empty, prims.empty_strided, prims.empty_permuted)
def zeros(*shape: Any, out: TensorType) -> Value:
    """Uninitialised memory may hold anything, and so it may hold zeros."""
    return hlo.full(out.shape, 0, out.dtype)


@rule(aten.ones, aten.ones_like, aten.new_ones)
def ones(*shape: Any, out: TensorType) -> Value:
    return hlo.full(out.shape, 1, out.dtype)


@rule(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor, prims.fill)
@rule(prims.full, prims.full_like, prims.scalar_tensor)
def full(*shape_and_fill: Operand, out: TensorType) -> Value:
    """Eager casts a tensor unchecked, and likewise the number for a single float."""
    fill = shape_and_fill[-1]
    is_checked = not isinstance(fill, Value) and (
        hlo.is_integer(out.dtype) or sizes.known(sizes.product(out.shape) > 1)
    )
    return hlo.full(out.shape, checked_scalar(fill, out.dtype) if is_checked else fill, out.dtype)


@rule(aten.arange.default)
def arange(end: Scalar, *, out: TensorType) -> Value:
    return arange_from(0, end, out=out)


@rule(aten.arange.start, aten.arange.start_step, aten.range)
def arange_from(start: Scalar, end: Scalar, step: Scalar = 1, *, out: TensorType) -> Value:
    if hlo.is_number(start, 0) and hlo.is_number(step, 1):
        return hlo.arange(out.shape[0], hlo.widened(out.dtype)).to(out.dtype)
    # Eager works in 64 bits, and rounds once.
    whole = hlo.is_integer(out.dtype) or not any(number_type(number) is float for number in (start, step))
    dtype = torch.int64 if whole else torch.float64
    return (hlo.arange(out.shape[0], dtype) * hlo.as_value(step, dtype) + hlo.as_value(start, dtype)).to(out.dtype)


@rule(prims.iota)
def iota(length: Scalar, *, start: Scalar, step: Scalar, out: TensorType) -> Value:
    return hlo.arange(length, out.dtype) * step + start


@rule(aten.linspace)
def evenly_spaced(start: Operand, end: Operand, steps: Size, *, out: TensorType) -> Value:
    dtype = torch.float64 if hlo.is_integer(out.dtype) else hlo.widened(out.dtype)
    first, last = (checked_scalar(number, out.dtype).to(dtype) for number in (start, end))
    return _spaced(first, last, steps).to(out.dtype)


@rule(aten.logspace)
def spaced_powers(start: Operand, end: Operand, steps: Size, base: float, *, out: TensorType) -> Value:
    dtype = torch.complex128 if out.dtype.is_complex else torch.float64
    first, last = (hlo.as_value(number, out.dtype).to(dtype) for number in (start, end))
    return hlo.power(base, _spaced(first, last, steps)).to(out.dtype)


def _spaced(start: Value, end: Value, steps: Size) -> Value:
    """Each half counts from its own end, as in eager, so that both ends are exact."""
    index = hlo.arange(steps)
    step = (end - start) / hlo.as_value(sizes.maximum(steps - 1, 1), start.dtype)
    rising, falling = start + step * index.to(start.dtype), end - step * (steps - 1 - index).to(start.dtype)
    return hlo.select(index < sizes.maximum(sizes.floor_divide(steps, 2), 1), rising, falling)


@rule(aten.eye)
def identity_matrix(*shape: Size, out: TensorType) -> Value:
    return (hlo.iota(out.shape, 0) == hlo.iota(out.shape, 1)).to(out.dtype)
