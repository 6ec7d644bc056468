"""Matrix products. Half-precision operands stay as they are, and their sums are kept in float32."""

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Scalar, TensorType, Value, sizes
from fxhlo_maps.registry import rule

aten = torch.ops.aten


def wide_product(a: Value, b: Value) -> Value:
    """`a @ b`, not yet rounded to half precision."""
    dtype = hlo.widened(a.dtype)
    if a.rank == 1 or b.rank == 1:
        return hlo.dot_general(a, b, ([a.rank - 1], [max(b.rank - 2, 0)]), dtype=dtype)
    return hlo.matmul(a, b, dtype)


@rule(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(a: Value, b: Value) -> Value:
    return wide_product(a, b).to(a.dtype)


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def add_product(bias: Value, a: Value, b: Value, *, beta: Scalar, alpha: Scalar, out: TensorType) -> Value:
    total = wide_product(a, b)
    is_blas = a.dtype in (torch.float32, torch.float64) or (a.dtype.is_complex and b.rank == 2)
    if hlo.is_number(alpha, 0) and a.rank == 2 and is_blas:
        total = hlo.full_like(total, 0)  # eager's BLAS skips the product, and so discards NaN
    elif not hlo.is_number(alpha, 1):
        total *= hlo.as_value(alpha, total.dtype)
    if not hlo.is_number(beta, 0):  # a beta of 0 also discards NaN
        bias = bias.to(total.dtype)
        total += bias if hlo.is_number(beta, 1) else bias * hlo.as_value(beta, total.dtype)
    return total.to(out.dtype)


@rule(aten.linear)
def linear(x: Value, weight: Value, bias: Value | None, *, out: TensorType) -> Value:
    """As one plain matrix product, the form for which back ends have their fastest kernels."""
    rows = hlo.reshape(x, [sizes.product(x.shape[:-1]), x.shape[-1]])
    total = hlo.reshape(wide_product(rows, hlo.transpose(weight, reversed(range(weight.rank)))), out.shape)
    return hlo.reshape(total if bias is None else total + bias.to(total.dtype), out.shape).to(out.dtype)
