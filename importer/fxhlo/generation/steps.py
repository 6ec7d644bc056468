"""A `transformers` model as a module whose methods are the entry points, and whose buffers are the cache."""

import inspect
from typing import Any

import torch
from transformers import cache_utils as hf

from fxhlo.generation.cache import Buffers, Layers, first, write
from fxhlo_maps.errors import UnsupportedError


class Decoder(torch.nn.Module):
    """`example` is what eager's `generate` has returned for some prompt. Only the types of its cache are used."""

    def __init__(self, model: Any, example: Any, batch: int, max_length: int) -> None:
        super().__init__()
        # It has the model's parts as its own, so that the weights keep their names.
        self.__dict__.update(owner=model, _parameters=model._parameters, _buffers=model._buffers)
        self._non_persistent_buffers_set = model._non_persistent_buffers_set
        self._modules.update(model._modules)
        self.batch, self.max_length = batch, max_length
        # Some models take the length of their keys for the position, or use no mask for a single token.
        self.hides_free_room = False
        self.parameters_taken = set(inspect.signature(model.forward).parameters)
        like = torch.zeros((), dtype=torch.int64, device=model.device)
        self.cache = Buffers()
        self.cache.add_zeros("mask", (batch, max_length), like)  # 1 for a token, -1 for padding, 0 for free room
        self.cache.layers = Layers(getattr(example, "self_attention_cache", example), batch, max_length)

    @torch.no_grad()
    def prefill(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """Add these tokens to the cache, and give the logits for the next."""
        cache, count = self.cache, input_ids.shape[1]
        length = (cache.mask[0] != 0).sum()
        torch._assert_async(length + count <= self.max_length, f"the cache is full: max_length={self.max_length}")
        seen = length.item()
        torch._check(seen >= 0)
        positions = ((cache.mask > 0).sum(1, keepdim=True) + attention_mask.cumsum(1) - 1) * attention_mask
        write(cache.mask, 1, seen, 2 * attention_mask - 1)
        visible = seen + count if self.hides_free_room else self.max_length
        lent = cache.layers.as_cache(seen, visible)
        mask = first(cache.mask, 1, visible).clamp(min=0) if cache.layers.has_attention else None
        logits = self._logits(input_ids, mask, positions, lent)
        cache.layers.keep_recurrent_state(lent, attention_mask[:, -1] != 0)
        return logits

    def decode(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.prefill(input_ids, torch.ones_like(input_ids))

    def _logits(self, input_ids: torch.Tensor, mask: Any, positions: torch.Tensor, cache: Any) -> torch.Tensor:
        optional = {"attention_mask": mask, "position_ids": positions}
        return self._call(optional, input_ids=input_ids, cache=cache).logits[:, -1].float()

    def _call(self, optional: dict[str, Any], **given: Any) -> Any:
        taken = {name: x for name, x in (optional | {"logits_to_keep": 1}).items() if name in self.parameters_taken}
        return self.owner(**given, **taken, use_cache=True, return_dict=True)


class EncoderDecoder(Decoder):
    """`encoded` is the encoder's output for some input. A text may have up to `source_length` tokens."""

    def __init__(self, model: Any, example: Any, batch: int, max_length: int, encoded: Any, source_length: int) -> None:
        if type(example) is not hf.EncoderDecoderCache:
            raise UnsupportedError(f"the model keeps a {type(example).__name__}, which a generator cannot carry")
        super().__init__(model, example, batch, max_length)
        self.encoded_kind, states = type(encoded), encoded[0]
        self.cache.add_zeros("encoded", (batch, source_length, states.shape[-1]), states)
        self.cache.cross = Layers(example.cross_attention_cache, batch, source_length)

    def _store(self, encoded: torch.Tensor) -> None:
        """The keys and values of cross-attention come from a first step of the decoder, of which nothing else stays."""
        self.cache.encoded.copy_(encoded)
        cache = hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache())
        self._decoded(self.cache.mask.new_zeros(self.batch, 1), None, cache)
        self.cache.cross.fill(cache.cross_attention_cache)

    def _logits(self, input_ids: torch.Tensor, mask: Any, positions: torch.Tensor, cache: Any) -> torch.Tensor:
        return self._decoded(input_ids, mask, hf.EncoderDecoderCache(cache, self.cache.cross.as_full_cache()))

    def _decoded(self, input_ids: torch.Tensor, mask: Any, cache: Any) -> torch.Tensor:
        optional = {"attention_mask": getattr(self.cache, "source_mask", None), "decoder_attention_mask": mask}
        encoded = self.encoded_kind(last_hidden_state=self.cache.encoded)
        outputs = self._call(optional, decoder_input_ids=input_ids, encoder_outputs=encoded, cache=cache)
        return outputs.logits[:, -1].float()


class FromText(EncoderDecoder):
    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self.cache.add_zeros("source_mask", self.cache.encoded.shape[:2], self.cache.mask)

    @torch.no_grad()
    def encode(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> None:
        encoded = self.owner.get_encoder()(input_ids=input_ids, attention_mask=attention_mask, return_dict=True)[0]
        room = self.cache.encoded.shape[1] - input_ids.shape[1]
        torch._check(room >= 0)
        self.cache.source_mask.copy_(torch.nn.functional.pad(attention_mask, (0, room)))
        self._store(torch.nn.functional.pad(encoded, (0, 0, 0, room)))


class FromSpeech(EncoderDecoder):
    @torch.no_grad()
    def encode(self, input_features: torch.Tensor) -> None:
        self._store(self.owner.get_encoder()(input_features=input_features, return_dict=True)[0])
