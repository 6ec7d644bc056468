"""Matrix products. Half-precision operands stay as they are, and their sums are kept in float32."""

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Scalar, TensorType, Value, sizes
from fxhlo_maps.registry import rule

aten = torch.ops.aten

_FEWEST_BLAS_TERMS = 400


def wide_product(a: Value, b: Value) -> Value:
    """`a @ b`, not yet rounded to half precision."""
    dtype = hlo.widened(a.dtype)
    if a.rank == 1 or b.rank == 1:
        return hlo.dot_general(a, b, ([a.rank - 1], [max(b.rank - 2, 0)]), dtype=dtype, setting="matmul")
    return hlo.matmul(a, b, dtype, "matmul")


@rule(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(a: Value, b: Value) -> Value:
    return wide_product(a, b).to(a.dtype)


def _uses_blas(a: Value, b: Value) -> sizes.Condition:
    """Eager on the CPU has loops of its own for the other dtypes, and for a batch of small matrices."""
    if not (a.dtype in (torch.float32, torch.float64) or (a.dtype.is_complex and b.rank > 1)):
        return False
    return a.rank == 2 or sizes.product([a.shape[1], *b.shape[1:]]) >= _FEWEST_BLAS_TERMS


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def add_product(bias: Value, a: Value, b: Value, *, beta: Scalar, alpha: Scalar, out: TensorType) -> Value:
    total = wide_product(a, b)
    if hlo.is_number(alpha, 0):  # BLAS skips the product, and so discards NaN
        total = hlo.select(hlo.as_value(_uses_blas(a, b), torch.bool), 0, total * 0)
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
