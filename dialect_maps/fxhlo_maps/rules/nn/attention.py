"""Scaled dot-product attention, in each of the forms that torch's kernels take."""

import math
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Scalar, TensorType, Value, sizes
from fxhlo_maps.registry import rule

aten = torch.ops.aten


def by_head(a: Value, b: Value, contracted: int) -> Value:
    """Multiply along axis -1 or -2 of `b`. Heads of `a` that share one of `b` are stacked, so `b` is not copied."""
    shape = a.shape
    shared = min(a.rank, b.rank) >= 3 and a.shape[-3] not in (1, b.shape[-3])
    if shared:
        a = hlo.reshape(
            a, [*shape[:-3], b.shape[-3], sizes.floor_divide(shape[-3], b.shape[-3]) * shape[-2], shape[-1]]
        )
    batch = hlo.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (hlo.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    axes = range(len(batch))
    product = hlo.dot_general(a, b, ([a.rank - 1], [b.rank + contracted]), (axes, axes), hlo.widened(a.dtype), "matmul")
    return hlo.reshape(product, [*batch[:-1], *shape[-3:-1], product.shape[-1]]) if shared else product


def _distinct_heads(x: Value, query: Value) -> Value:
    """Models copy each head of keys and values for every query head that shares it. `by_head` needs no copies."""
    copies = x.reshaped_from
    if copies is None or copies.broadcast_from is None or (query.rank, x.rank, copies.rank) != (4, 4, 5):
        return x
    batch, heads, _, length, width = copies.shape
    source, axes = copies.broadcast_from
    is_repeat = axes == sorted(axes) and source.shape == (batch, heads, 1, length, width)
    if is_repeat and x.shape == (batch, query.shape[1], length, width):
        return hlo.squeeze(source, [2])
    return x


def scaled(x: Value, scale: Scalar | None, width: hlo.Size) -> Value:
    if scale is None:
        return x * (max(width, 1) ** -0.5 if isinstance(width, int) else hlo.rsqrt(hlo.as_value(width, x.dtype)))
    return x if hlo.is_number(scale, 1) else x * scale


def masked_scores(query: Value, key: Value, mask: Value | None, is_causal: bool, scale: Scalar | None) -> Value:
    scores = scaled(by_head(query, key, -1), scale, query.shape[-1])
    if mask is not None:
        scores = hlo.select(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    if is_causal:
        scores = hlo.select(hlo.iota(scores.shape[-2:], 0) >= hlo.iota(scores.shape[-2:], 1), scores, -math.inf)
    return scores


def _attend(
    query: Value, key: Value, value: Value, mask: Value | None, is_causal: bool, scale: Scalar | None
) -> tuple[Value, Value]:
    """The result, and the logarithm of each row's total weight. A row that is masked whole gives zeros for both."""
    key, value = _distinct_heads(key, query), _distinct_heads(value, query)
    scores, width = masked_scores(query, key, mask, is_causal, scale), query.shape[-1]
    last = [scores.rank - 1]
    peak = hlo.reduce_max(scores, last, keepdim=True)
    peak = hlo.select(peak == -math.inf, 0, peak)
    weights = hlo.exp(scores - peak)
    total = hlo.reduce_sum(weights, last, keepdim=True)
    total = hlo.select(total == 0, 1, total)
    # The fused kernels, which take only such shapes, round the weights to half precision. The plain path does not.
    dtype = value.dtype if query.rank == 4 and value.shape[-1] == width else weights.dtype
    result = by_head(weights.to(dtype), value.to(dtype), -2) / total
    return result.to(query.dtype), hlo.squeeze(peak + hlo.log(total), last)


@rule(aten.scaled_dot_product_attention)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: Scalar | None,
    enable_gqa: bool,
) -> Value:
    return NotImplemented if dropout else _attend(query, key, value, mask, is_causal, scale)[0]


def _kernel_results(result: Value, log_total: Value, dropout: float, out: list[Any]) -> list[Any]:
    """A kernel's further results serve only its own dropout, which we cannot reproduce."""
    if dropout:
        raise UnsupportedError("a fused attention kernel with dropout; trace with sdpa_kernel(SDPBackend.MATH)")
    stored = out[1].shape
    log_total = hlo.pad_axis(log_total, 0, 2, 0, stored[2] - log_total.shape[2])  # some kernels round the length up
    rest = [hlo.full(kind.shape, 0, kind.dtype) if isinstance(kind, TensorType) else kind for kind in out[2:]]
    return [result, hlo.reshape(log_total, stored).to(out[1].dtype), *rest]


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def cpu_kernel(
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: Scalar | None,
    out: list[Any],
) -> list[Any]:
    return _kernel_results(*_attend(query, key, value, attn_mask, is_causal, scale), dropout, out)


@rule(aten._scaled_dot_product_flash_attention.default)
def flash_kernel(
    query: Value, key: Value, value: Value, dropout: float, is_causal: bool, *, scale: Scalar | None, out: list[Any]
) -> list[Any]:
    if is_causal:
        hlo.require(sizes.equal(query.shape[-2], key.shape[-2]), "this kernel's causal mask needs equal lengths")
    return _kernel_results(*_attend(query, key, value, None, is_causal, scale), dropout, out)


@rule(aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention)
def biased_kernel(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    wants_log_total: bool,
    dropout: float,
    is_causal: bool,
    *,
    scale: Scalar | None,
    out: list[Any],
) -> list[Any]:
    return _kernel_results(*_attend(query, key, value, bias, is_causal, scale), dropout, out)
