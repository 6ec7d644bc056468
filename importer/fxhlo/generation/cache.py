"""A model's cache as buffers of fixed shapes, and the `transformers` cache through which a model uses them."""

from typing import Any

import numpy as np
import torch
from transformers import cache_utils as hf

from fxhlo_maps.errors import UnsupportedError

_ATTENTION = (hf.DynamicLayer, hf.DynamicSlidingWindowLayer)
_HYBRID = (hf.LinearAttentionAndFullAttentionLayer, hf.LinearAttentionAndSlidingWindowAttentionLayer)
_COMPRESSED = (hf.DynamicCompressedLayer, hf.DynamicSlidingWindowCompressedLayer)
_RECURRENT_STATES = ("conv_states", "recurrent_states")


class Buffers(torch.nn.Module):
    """Tensors that are in no state_dict."""

    def add_zeros(self, name: str, shape: Any, like: torch.Tensor) -> None:
        self.register_buffer(name, zeros(shape, like.dtype).to(like.device), persistent=False)


def zeros(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    """They take no memory until they are written to, since NumPy asks the system for zeroed pages."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return (
        torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(shape) if size else torch.zeros(shape, dtype=dtype)
    )


class Layers(torch.nn.ModuleList):
    """Room for `length` tokens of `batch` rows in each layer of `example`, a cache that eager has filled.

    A layer with a sliding window keeps every token too, and the model's mask hides those outside the window.
    """

    def __init__(self, example: Any, batch: int, length: int) -> None:
        if type(example) is not hf.DynamicCache:
            raise UnsupportedError(f"the model keeps a {type(example).__name__}, which a generator cannot carry")
        super().__init__(_buffers_for(layer, batch, length) for layer in example.layers)
        self.kinds = [type(layer) for layer in example.layers]
        self.states = [getattr(layer, "number_of_states", 0) for layer in example.layers]

    @property
    def is_recurrent(self) -> bool:
        return any(self.states)

    @property
    def has_attention(self) -> bool:
        return any(kind in _ATTENTION + _HYBRID + _COMPRESSED for kind in self.kinds)

    def as_cache(self, seen: int, length: int) -> Any:
        """For one call of the model, after `seen` tokens. It sees the first `length` places of each buffer."""
        layers = []
        for buffers, kind, states in zip(self, self.kinds, self.states):
            layer = _STAND_INS[kind](number_of_states=states)
            if isinstance(layer, _Attention):
                layer.start(buffers, seen, length, kind.is_sliding)
            if isinstance(layer, _Recurrent):
                layer.resume(buffers, seen)
            layers.append(layer)
        return _holding(layers)

    def keep_recurrent_state(self, cache: Any, is_token: torch.Tensor) -> None:
        """After a call on one token. A row in which that was padding stays as it was."""
        for buffers, layer in zip(self, cache.layers):
            for name, new in _recurrent_states(layer).items():
                old = getattr(buffers, name)
                old.copy_(torch.where(is_token.view(-1, *[1] * (old.dim() - 1)), new, old))

    def as_full_cache(self) -> Any:
        """For cross-attention, which reads all that was stored and adds nothing."""
        layers = [hf.DynamicLayer() for _ in self]
        for buffers, layer in zip(self, layers):
            if hasattr(buffers, "keys"):
                layer.keys, layer.values, layer.is_initialized = buffers.keys, buffers.values, True
        return _holding(layers)

    def fill(self, cache: Any) -> None:
        for buffers, layer in zip(self, cache.layers):
            if hasattr(buffers, "keys"):
                buffers.keys.copy_(layer.keys)
                buffers.values.copy_(layer.values)


def _holding(layers: list[Any]) -> Any:
    cache = hf.DynamicCache()  # some models ask for this very class
    cache.layers, cache.layer_class_to_replicate = layers, None
    return cache


def _buffers_for(layer: Any, batch: int, length: int) -> Buffers:
    if type(layer) not in _STAND_INS:
        raise UnsupportedError(f"the model's cache has a {type(layer).__name__}, which a generator cannot carry")
    buffers = Buffers()
    for name in ("keys", "values"):
        if (like := getattr(layer, name, None)) is not None:
            buffers.add_zeros(name, (batch, *like.shape[1:-2], length, like.shape[-1]), like)
    for name, like in _recurrent_states(layer).items():
        buffers.add_zeros(name, (batch, *like.shape[1:]), like)
    for name, like in getattr(layer, "compressed_states", {}).items():
        buffers.add_zeros(f"compressed_{name}", (batch, length, like.shape[-1]), like)
    for name, like in getattr(layer, "compression_tails", {}).items():
        buffers.add_zeros(f"tail_{name}", (batch, *like.shape[1:]), like)
    return buffers


def _recurrent_states(layer: Any) -> dict[str, torch.Tensor]:
    tables = {kind: getattr(layer, kind, {}) for kind in _RECURRENT_STATES}
    return {f"{kind}_{at}": x for kind, table in tables.items() for at, x in table.items() if x is not None}


class _Attention(hf.CacheLayerMixin):
    """Writes in place. Unlike `StaticLayer`, it counts in a number, as eager's does."""

    is_compileable = True

    def start(self, buffers: Buffers, seen: int, length: int, is_sliding: bool) -> None:
        self.keys, self.values = getattr(buffers, "keys", None), getattr(buffers, "values", None)
        self.seen, self.length, self.is_sliding, self.is_initialized = seen, length, is_sliding, True

    def lazy_initialization(self, *states: Any, **more: Any) -> None:
        raise UnsupportedError("the model writes to a part of its cache that it left empty in eager")

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        for buffer, new in ((self.keys, keys), (self.values, values)):
            write(buffer, -2, self.seen, new)
        self.seen = self.seen + keys.shape[-2]
        return first(self.keys, -2, self.length), first(self.values, -2, self.length)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length, 0

    def get_seq_length(self) -> int:
        return 0 if self.keys is None else self.seen  # as in eager, for a layer that the model does not use

    def get_max_length(self) -> int:
        return self.length


class _Compressed(_Attention, hf.StaticCompressedLayer):
    """Sparse attention also keeps an index of its keys, with an entry for each group of tokens."""

    def __init__(self, **settings: Any) -> None:
        hf.StaticCompressedLayer.__init__(self, max_cache_len=0)

    def start(self, buffers: Buffers, seen: int, length: int, is_sliding: bool) -> None:
        super().start(buffers, seen, length, is_sliding)
        for name, buffer in buffers.named_buffers():
            kind, _, key = name.partition("_")
            {"compressed": self.compressed_states, "tail": self.compression_tails}.get(kind, {})[key] = buffer


class _Recurrent(hf.LinearAttentionLayer):
    """Works on copies, as if zeros were a previous state."""

    def resume(self, buffers: Buffers, seen: int) -> None:
        self.seen = seen
        for at in range(self.number_of_states):
            self.has_previous_state[at] = True
            if (state := getattr(buffers, f"conv_states_{at}", None)) is not None:
                self.conv_states[at], self.conv_kernel_size[at] = state.clone(), state.shape[-1]
                self.is_conv_states_initialized[at], self.dtype, self.device = True, state.dtype, state.device
            if (state := getattr(buffers, f"recurrent_states_{at}", None)) is not None:
                self.recurrent_states[at], self.is_recurrent_states_initialized[at] = state.clone(), True

    def get_seq_length(self) -> int:
        return self.seen


class _Hybrid(_Attention, _Recurrent):
    def __init__(self, **settings: Any) -> None:
        _Attention.__init__(self)
        _Recurrent.__init__(self, **settings)


_STAND_INS = {
    **dict.fromkeys(_ATTENTION, _Attention),
    **dict.fromkeys(_HYBRID, _Hybrid),
    **dict.fromkeys(_COMPRESSED, _Compressed),
    hf.LinearAttentionLayer: _Recurrent,
    hf.DummyLayer: hf.DummyLayer,
}


def write(buffer: torch.Tensor, axis: int, start: int, new: torch.Tensor) -> None:
    torch._check(start + new.shape[axis] <= buffer.shape[axis])
    buffer.narrow(axis, start, new.shape[axis]).copy_(new)


def first(buffer: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    is_whole = isinstance(length, int) and length == buffer.shape[axis]
    return buffer if is_whole else buffer.narrow(axis, 0, length)
