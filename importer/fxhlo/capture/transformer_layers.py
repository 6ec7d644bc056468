"""Has a trace of torch's transformer layers give what their fast paths give.

Eager takes those where no gradient is needed, and a trace never does. With a mask they give other values: an encoder
zeroes its padded rows, any number but 0 in a mask hides a key, and a query with no key left gives NaN. The ordinary
path is traced and corrected, so that the layers' modules and ops stay in the graph for options to name.
"""

import contextlib
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.patching import intercepted


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for kind, corrected in _CORRECTED.items():
            undo.enter_context(intercepted(kind, "forward", functools.partial(_forward, corrected)))
        yield


def _forward(corrected: Callable[..., Any], forward: types.FunctionType, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(forward).bind(*args, **kwargs).arguments
    if all(mask is None for name, mask in given.items() if name.endswith("mask")):
        return forward(*args, **kwargs)
    try:
        return internals.stopping_at_fast_path(forward)(*args, **kwargs)
    except internals.FastPath:
        pass
    return corrected(forward, given)


def _encoder(forward: Callable[..., Tensor], given: dict[str, Any]) -> Tensor:
    encoder, mask = given["self"], given["src_key_padding_mask"].bool()
    # Eager takes only each sequence's length from the mask.
    padded = torch.arange(mask.shape[1], device=mask.device) >= (~mask).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):  # then one that pads anywhere but at the end takes the ordinary path
        padded = padded & (padded == mask).all()
    else:
        mask = padded

    def zeroed(x: Tensor) -> Tensor:
        return x.masked_fill(padded[..., None], 0)

    given |= {"src": zeroed(given["src"]), "src_key_padding_mask": mask}
    if encoder.norm is None:
        return zeroed(forward(**given))
    with encoder.norm.register_forward_pre_hook(lambda _, inputs: zeroed(*inputs), prepend=True):
        return forward(**given)


def _layer(forward: Callable[..., Tensor], given: dict[str, Any]) -> Tensor:
    masks = {name: given[name].bool() for name in ("src_mask", "src_key_padding_mask") if given.get(name) is not None}
    without_keys = _without_keys(given["self"].self_attn, masks.get("src_mask"), masks.get("src_key_padding_mask"))
    return forward(**given | masks).masked_fill(without_keys, math.nan)


def _attention(forward: Callable[..., Any], given: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    result, weights = forward(**given)
    without_keys = _without_keys(given["self"], given.get("attn_mask"), given.get("key_padding_mask"))
    return result.masked_fill(without_keys, math.nan), weights


def _without_keys(attention: nn.MultiheadAttention, mask: Any, padding: Any) -> Tensor:
    """The queries for which some head sees no key, in a shape that broadcasts to [batch, queries, features]."""
    if mask is None:
        return padding.all(-1)[:, None, None]
    hidden = mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (-1, attention.num_heads))
    hidden = hidden if padding is None else hidden | padding[:, None, None]
    return hidden.all(-1, keepdim=True).any(1)


_CORRECTED: dict[type, Callable[..., Any]] = {
    nn.TransformerEncoder: _encoder,
    nn.TransformerEncoderLayer: _layer,
    nn.MultiheadAttention: _attention,
}
