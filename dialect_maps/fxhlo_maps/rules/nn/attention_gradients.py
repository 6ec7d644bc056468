"""Gradients of the fused attention kernels. As there, the weights are computed again from each row's stored total."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Scalar, Size, TensorType, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn.attention import by_head, masked_scores, scaled

aten = torch.ops.aten


def _over_queries(a: Value, b: Value, heads: Size) -> Value:
    """The transpose of `a` times `b`, also summed over the query heads that share each of the key's `heads`."""
    rows = sizes.floor_divide(a.shape[1], heads) * a.shape[2]
    a, b = (hlo.reshape(x, [x.shape[0], heads, rows, x.shape[3]]) for x in (a, b))
    return hlo.dot_general(a, b, ([2], [2]), ([0, 1], [0, 1]), hlo.widened(a.dtype), "matmul")


def _gradients(
    grad: Value,
    inputs: tuple[Value, Value, Value],
    mask: Value | None,
    result: Value,
    log_total: Value,
    dropout: float,
    is_causal: bool,
    scale: Scalar | None,
) -> list[Value]:
    """By the query, the key and the value, and in float32 at least by the scores."""
    if dropout:
        raise UnsupportedError("a fused attention kernel with dropout; trace with sdpa_kernel(SDPBackend.MATH)")
    query, key, value = inputs
    dtype, heads, width = query.dtype, key.shape[1], query.shape[3]
    log_total = hlo.reshape(hlo.slice_axis(log_total, 2, 0, query.shape[2]), [*query.shape[:3], 1])
    weights = hlo.exp(masked_scores(query, key, mask, is_causal, scale) - log_total.to(hlo.widened(dtype)))
    average = hlo.reduce_sum(hlo.widen(grad) * hlo.widen(result), [3], keepdim=True)
    by_scores = weights * (by_head(grad, value, -1) - average)
    by_query = scaled(by_head(by_scores.to(dtype), key, -2), scale, width)
    by_key = scaled(_over_queries(by_scores.to(dtype), query, heads), scale, width)
    by_value = _over_queries(weights.to(dtype), grad, value.shape[1])
    return [by_query.to(dtype), by_key.to(dtype), by_value.to(dtype), by_scores]


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def cpu_kernel_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    log_total: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: Scalar | None,
) -> list[Value]:
    return _gradients(grad, (query, key, value), attn_mask, result, log_total, dropout, is_causal, scale)[:3]


@rule(aten._scaled_dot_product_flash_attention_backward)
def flash_kernel_backward(
    grad: Value, query: Value, key: Value, value: Value, result: Value, log_total: Value, *rest: Any, scale: Any
) -> list[Value]:
    *_packing, dropout, is_causal, _seed, _offset = rest
    if is_causal:
        hlo.require(sizes.equal(query.shape[-2], key.shape[-2]), "this kernel's causal mask needs equal lengths")
    return _gradients(grad, (query, key, value), None, result, log_total, dropout, is_causal, scale)[:3]


@rule(aten._scaled_dot_product_cudnn_attention_backward)
def cudnn_kernel_backward(
    grad: Value, query: Value, key: Value, value: Value, result: Value, log_total: Value, *rest: Any, scale: Any
) -> list[Value]:
    _seed, _offset, bias, *_packing, dropout, is_causal = rest
    return _gradients(grad, (query, key, value), bias, result, log_total, dropout, is_causal, scale)[:3]


@rule(aten._scaled_dot_product_efficient_attention_backward)
def efficient_kernel_backward(
    grad: Value, query: Value, key: Value, value: Value, *rest: Any, scale: Any, out: list[TensorType | None]
) -> list[Value | None]:
    bias, result, log_total, _seed, _offset, dropout, _wanted, is_causal = rest
    *by_inputs, by_scores = _gradients(grad, (query, key, value), bias, result, log_total, dropout, is_causal, scale)
    if out[3] is None:
        return [*by_inputs, None]
    repeated = [axis for axis, size in enumerate(out[3].shape) if size == 1]
    return [*by_inputs, hlo.reduce_sum(by_scores, repeated, keepdim=True).to(out[3].dtype)]
