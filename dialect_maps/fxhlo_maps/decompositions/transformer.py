"""The fused kernels that torch's transformer layers and language-model loss call."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxhlo_maps.decompositions.table import decomposition

aten = torch.ops.aten

_KEY_PADDING = 1  # the type of a mask that is [batch, keys]. The others broadcast as they are.


@decomposition(aten._masked_softmax)
def masked_softmax(x: Tensor, mask: Tensor, dim: int | None = None, mask_type: int | None = None) -> Tensor:
    if mask_type == _KEY_PADDING and (mask.dim(), x.dim()) == (2, 4):
        mask = mask[:, None, None, :]
    return x.masked_fill(mask, -math.inf).softmax(-1 if dim is None else dim)


@decomposition(aten._masked_softmax_backward)
def masked_softmax_backward(grad: Tensor, result: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    total = (grad * result).masked_fill(mask, 0).sum(-1 if dim is None else dim, keepdim=True)
    return (result * (grad - total)).masked_fill(mask, 0)


@decomposition(aten._native_multi_head_attention)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = (q / math.sqrt(width // heads)) @ k.mT
    weights = scores.softmax(-1) if mask is None else masked_softmax(scores, mask.bool(), -1, mask_type)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, None if not need_weights else weights.mean(1) if average_weights else weights


@decomposition(aten._transformer_encoder_layer_fwd)
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    attention, (use_gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        in_weight, in_bias, out_weight, out_bias = attention
        return multi_head_attention(
            y, y, y, width, heads, in_weight, in_bias, out_weight, out_bias, mask, False, True, mask_type
        )[0]

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(y, *dense[:2])), *dense[2:])

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], *norm, eps))
        else:
            x = F.layer_norm(x + block(x), [width], *norm, eps)
    return x


def _widened(*tensors: Any) -> list[Any]:
    return [x.float() if x is not None and x.is_floating_point() and x.itemsize < 4 else x for x in tensors]


@decomposition("torch_nn._linear_cross_entropy_batch_chunked_no_reduction.default")
def linear_cross_entropy_of_each(*arguments: Any) -> Tensor:
    """In one piece: chunks only save eager memory."""
    x, weight, target, bias, class_weights = _widened(*arguments[:5])
    losses = F.cross_entropy(
        F.linear(x, weight, bias), target, class_weights, ignore_index=arguments[5], reduction="none"
    )
    return losses.to(arguments[0].dtype)


@decomposition("torch_nn._linear_cross_entropy_batch_chunked.default")
def linear_cross_entropy(*arguments: Any) -> list[Tensor]:
    """The loss, and the gradients of the input, the weight and the bias. One that is not wanted is empty."""
    x, weight, target, bias, class_weights = _widened(*arguments[:5])
    (reduction, ignored, smoothing), wanted = arguments[5:8], arguments[-3:]
    if smoothing:
        return NotImplemented
    logits = F.linear(x, weight, bias)
    loss = F.cross_entropy(logits, target, class_weights, ignore_index=ignored, reduction=reduction)
    shares = target
    if not target.is_floating_point():
        shares = ((target[:, None] == torch.arange(weight.shape[0])) & (target[:, None] != ignored)).to(x.dtype)
    shares = shares if class_weights is None else shares * class_weights
    if reduction == "mean":
        total = x.shape[0] if target.is_floating_point() else shares.sum()
        shares = torch.where(shares == 0, 0, shares / total)
    slopes = logits.softmax(1) * shares.sum(1, keepdim=True) - shares
    gradients = slopes @ weight, slopes.T @ x, slopes.sum(0)
    kept = [each if keep else each.new_empty([0] * each.dim()) for each, keep in zip(gradients, wanted)]
    return [each.to(arguments[0].dtype) for each in (loss, *kept)]
