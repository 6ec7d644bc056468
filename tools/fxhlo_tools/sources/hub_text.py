"""Text for a model of `transformers`, with places for other media, and the inputs that are no medium."""

import re
from collections.abc import Mapping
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


def places(maker: Maker, counts: Mapping[str, int]) -> list[tuple[int, int]]:
    """The ids that each row starts with, and the kind of each."""
    row = []
    for medium, count in counts.items():
        opening, closing = (placeholder(maker, medium, names) for names in (_OPENING, _CLOSING))
        edges = [[(each, 0)] if each is not None and each < _vocabulary(maker) else [] for each in (opening, closing)]
        row += edges[0] + [(placeholder(maker, medium) or 0, _KINDS[medium])] * count + edges[1]
    return row


def text(maker: Maker, sizes: Sizes, counts: Mapping[str, int]) -> Keywords:
    batch, length, start = sizes["batch"], sizes["length"], places(maker, counts)
    if length < len(start):
        raise UsageError(f"the length must be at least {len(start)}, the tokens that its {' and '.join(counts)} takes")
    inputs = {"input_ids": ids(maker, batch, length), "attention_mask": padding_mask(batch, length)}
    if start:
        kinds = torch.zeros(batch, length, dtype=torch.int64)
        inputs["input_ids"][:, : len(start)], kinds[:, : len(start)] = torch.tensor(start).T
        inputs["attention_mask"][:, : len(start)] = 1
        inputs |= {"mm_token_type_ids": kinds, "token_type_ids": (kinds == _KINDS["image"]).long()}
    return inputs


def _vocabulary(maker: Maker, is_decoders: bool = False) -> int:
    config = maker.configs[0].get_text_config(decoder=is_decoders or None)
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


def other(maker: Maker, name: str, sizes: Sizes) -> Any:
    """An input that is no medium, by the conventions of its name, or None."""
    batch, length = sizes["batch"], sizes["length"]
    history = maker.setting("context_length", default=length) + max(maker.setting("lags_sequence", default=[0]))
    series = maker.setting("num_input_channels", "input_size")
    past = (batch, history, *[series] * bool(series and (series > 1 or not maker.setting("lags_sequence"))))
    future = maker.setting("prediction_length", default=length)
    if name.endswith("bbox"):  # left, top, right, bottom
        return maker.integers(0, 100, batch, length, 2, 2).sort(dim=2).values.flatten(2)
    if name == "global_attention_mask":
        return (torch.arange(length) == 0).long().repeat(batch, 1)
    if name.endswith("input_ids"):
        return maker.integers(1, min(_vocabulary(maker), 30), batch, 8)
    if name.endswith("attention_mask"):
        return torch.ones(batch, length if name == "attention_mask" else 8, dtype=torch.int64)
    if name in ("past_values", "future_values"):
        return maker.normal(batch, history if name == "past_values" else future, *past[2:])
    if name.endswith("observed_mask"):
        return torch.ones(past, dtype=maker.dtype)
    if name.endswith("time_features"):
        return maker.normal(batch, future if "future" in name else history, maker.setting("num_time_features"))
    if name == "past_values_padding":
        return torch.zeros(past, dtype=torch.int64)
    if name == "static_categorical_features" and (count := maker.setting("num_static_categorical_features")):
        return torch.zeros(batch, count, dtype=torch.int64)
    if name == "static_real_features" and (count := maker.setting("num_static_real_features")):
        return maker.normal(batch, count)
    if name in ("freq", "timesteps"):
        return torch.zeros(batch, 1 if name == "freq" else length, dtype=torch.int64)
    if name == "task_inputs":
        return maker.integers(1, 30, batch, maker.setting("task_seq_len"))
    if re.fullmatch(r"\w*(embeds|states|feats|_features|latents|actions|rewards|_to_go|_pos|inputs)", name):
        return maker.normal(batch, length, maker.width(name))
    return None
