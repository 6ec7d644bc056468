"""Text for a model of `transformers`, with places for other media."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fxhlo_tools.errors import UsageError
from fxhlo_tools.sources.examples import Keywords, Maker, Sizes, padding_mask

# What `mm_token_type_ids` holds for each medium, and the settings that name its tokens
_KINDS = {"image": 1, "video": 2, "audio": 3}
_PLACEHOLDERS = ("{}_token_id", "{}_token_index", "{}_patch_id")
_OPENING = ("{}_start_token_id", "vision_start_token_id")
_CLOSING = ("{}_end_token_id", "vision_end_token_id")


def placeholder(maker: Maker, medium: str, names: tuple[str, ...] = _PLACEHOLDERS) -> int | None:
    """The id that holds a place in the text for a piece of this medium, as in LLaVA."""
    found = maker.setting(*(name.format(medium) for name in names if medium != "audio" or "{}" in name))
    return found if isinstance(found, int) else None


def lacks_placeholder(maker: Maker, medium: str) -> bool:
    """As when a vocabulary was shrunk, and the ids of its special tokens were not."""
    return (placeholder(maker, medium) or 0) >= _vocabulary(maker)


def places(maker: Maker, counts: Mapping[str, int]) -> list[tuple[int, int]]:
    """The ids that each row starts with, and the kind of each."""
    row = []
    for medium, count in counts.items():
        opening, closing = (placeholder(maker, medium, names) for names in (_OPENING, _CLOSING))
        if opening is not None and closing is None:  # the model still counts a token there
            closing = _vocabulary(maker) // 2
        edges = [[(each, 0)] if each is not None and each < _vocabulary(maker) else [] for each in (opening, closing)]
        row += edges[0] + [(placeholder(maker, medium) or 0, _KINDS[medium])] * count + edges[1]
    return row


@dataclass(frozen=True)
class Text:
    """With `codebooks`, each place holds that many ids, as where they stand for sound."""

    maker: Maker
    codebooks: int = 0
    in_rows: bool = False  # whether each codebook has a row of its own, or the last axis

    def encoders(self, sizes: Sizes, counts: Mapping[str, int]) -> Keywords:
        """`counts` has the places that each medium takes at the start of a row."""
        batch, length, start = sizes["batch"], sizes["length"], places(self.maker, counts)
        if length < len(start):
            raise UsageError(f"the length must be at least {len(start)}, the places of its {' and '.join(counts)}")
        has_decoder = "decoder_input_ids" in self.maker.accepted
        tokens = ids(self.maker, *((batch, length) if has_decoder else self._shape(batch, length)))
        inputs = {"input_ids": tokens, "attention_mask": padding_mask(batch, length)}
        if start:
            kinds = torch.zeros(batch, length, dtype=torch.int64)
            tokens[:, : len(start)], kinds[:, : len(start)] = torch.tensor(start).T
            inputs["attention_mask"][:, : len(start)] = 1
            inputs |= {"mm_token_type_ids": kinds, "audio_embed_sizes": (kinds == _KINDS["audio"]).sum(1)}
            for name in ("token_type_ids", "image_embeds_position_mask"):
                inputs[name] = (kinds == _KINDS["image"]).long()
        return inputs

    def decoders(self, batch: int, length: int) -> torch.Tensor:
        return ids(self.maker, *self._shape(batch, length), is_decoders=True)

    def _shape(self, batch: int, length: int) -> tuple[int, ...]:
        return (
            (batch * self.codebooks, length)
            if self.in_rows
            else (batch, length, self.codebooks)[: 2 + bool(self.codebooks)]
        )


def forms(maker: Maker) -> list[Text]:
    decoder = text_config(maker, is_decoders=True)
    if not (count := maker.setting("num_codebooks") or maker.setting("num_channels", within=[decoder])):
        return [Text(maker)]
    # Text may come beside the codebooks.
    return [Text(maker), Text(maker, count, in_rows=True), Text(maker, count), Text(maker, count + 1)]


def text_config(maker: Maker, is_decoders: bool = False) -> Any:
    whole = maker.configs[0]
    return (
        whole.get_text_config(decoder=True)
        if is_decoders
        else getattr(whole, "text_encoder", None) or whole.get_text_config()
    )


def _vocabulary(maker: Maker, is_decoders: bool = False) -> int:
    config = text_config(maker, is_decoders)
    names = ("tgt_vocab_size",) * is_decoders + ("vocab_size", "src_vocab_size")
    return maker.setting(*names, within=[config, *maker.configs], default=256)


def ids(maker: Maker, *shape: int, is_decoders: bool = False) -> torch.Tensor:
    # Special tokens, which change what some models do, gather at the two ends of a vocabulary.
    count = _vocabulary(maker, is_decoders)
    drawn = maker.integers(count // 10, count - count // 10, *shape)
    names = [name for part in maker.configs for name in vars(part) if re.search("token_(id|index)$|_patch_id", name)]
    special = {each for name in names for part in maker.configs if isinstance(each := vars(part).get(name), int)}
    plain = next((each for each in range(count // 10, count) if each not in special), 0)
    return drawn.masked_fill(torch.isin(drawn, torch.tensor(sorted(special), dtype=torch.int64)), plain)
