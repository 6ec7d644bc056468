"""Matrix products over a whole batch, or whose result has another dtype than their operands."""

import torch

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Scalar, Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.linalg.matmul import add_product, wide_product

aten = torch.ops.aten


@rule(aten.addbmm)
def add_batch_of_products(bias: Value, a: Value, b: Value, *, beta: Scalar, alpha: Scalar, out: TensorType) -> Value:
    inner = sizes.product(b.shape[:2])
    rows, columns = hlo.reshape(hlo.swap_axes(a, 0, 1), [a.shape[1], inner]), hlo.reshape(b, [inner, b.shape[2]])
    return add_product(bias, rows, columns, beta=beta, alpha=alpha, out=out)


@rule(aten._int_mm)
def integer_product(a: Value, b: Value) -> Value:
    if a.dtype != b.dtype:
        a, b = a.to(torch.int32), b.to(torch.int32)
    return hlo.matmul(a, b, torch.int32)


@rule(aten.mm.dtype, aten.bmm.dtype)
def product_as(a: Value, b: Value, dtype: torch.dtype) -> Value:
    return wide_product(a, b).to(dtype)


@rule(aten._weight_int8pack_mm)
def product_with_bytes(x: Value, weight: Value, scales: Value) -> Value:
    total = hlo.matmul(x, hlo.swap_axes(weight, 0, 1).to(x.dtype), hlo.widened(x.dtype))
    return (total * hlo.widen(scales)).to(x.dtype)


def _unpacked_nibbles(weight: Value, width: Size) -> Value:
    """As [inputs, outputs]. Torch packs blocks of outputs, in the order that suits this processor's vectors."""
    capability = torch.backends.cpu.get_cpu_capability()
    block, flat, parts = 64 if capability == "AVX512" else 32, hlo.flatten(weight), []
    whole, rest = divmod(weight.shape[0], block)
    for start, count, size in ((0, whole, block), (whole * block, int(rest > 0), rest)):
        if count:
            pairs = hlo.slice_axis(flat, 0, start * width // 2, count * size * width // 2)
            pairs = hlo.reshape(pairs, [count, width, size // 2])
            is_split = size == block and capability in ("AVX2", "AVX512")  # otherwise neighbours share a byte
            nibbles = hlo.stack([pairs & 15, pairs >> 4], 2 if is_split else 3)
            parts.append(hlo.reshape(hlo.swap_axes(nibbles, 0, 1), [width, count * size]))
    return hlo.concatenate(parts, 1)


@rule(aten._weight_int4pack_mm_for_cpu, widen="x scales_and_zeros")
def product_with_nibbles(x: Value, weight: Value, group: int, scales_and_zeros: Value) -> Value:
    width, outputs = x.shape[1], weight.shape[0]
    levels = hlo.reshape(_unpacked_nibbles(weight, width), [width // group, group, outputs]).to(x.dtype)
    scales, zeros = (hlo.unsqueeze(hlo.select_index(scales_and_zeros, 2, at), 1) for at in range(2))
    return hlo.matmul(x, hlo.reshape((levels - 8) * scales + zeros, [width, outputs]), x.dtype)


@rule(aten._scaled_mm, widen="a b bias")
def scaled_product(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    bias: Value | None,
    result_scale: Value | None,
    dtype: torch.dtype | None,
    fast_accumulation: bool,
    *,
    out: TensorType,
) -> Value:
    by_row = a_scale.shape == (a.shape[0], 1) and b_scale.shape == (1, b.shape[1])
    if result_scale is not None or not (by_row or a_scale.numel == b_scale.numel == 1):
        raise UnsupportedError("only one scale for each operand, or for each row and each column, is supported")
    total = hlo.matmul(a.to(torch.float32), b.to(torch.float32), torch.float32) * a_scale * b_scale
    return (total if bias is None else total + bias).to(out.dtype)
