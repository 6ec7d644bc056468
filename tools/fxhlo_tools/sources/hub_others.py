"""The inputs of a `transformers` model that are neither text, images nor sound, by the conventions of their names."""

import re
from collections.abc import Callable
from typing import Any

import torch

from fxhlo_tools.sources import hub_text
from fxhlo_tools.sources.examples import Maker, Sizes

_FEATURES = r"\w*(embeds|states|feats|_features|latents|actions|rewards|_to_go|_pos|inputs|_values)"
_PROMPT = 8  # the length of any further text


def example(maker: Maker, name: str, sizes: Sizes, channels_first: bool) -> Any:
    """None for a name that says nothing."""
    batch, length = sizes["batch"], sizes["length"]
    lags = maker.setting("lags_sequence")
    past = maker.setting("context_length", default=length) + max(lags or [0])
    future = maker.setting("prediction_length", default=length)
    count = maker.setting("num_input_channels", "input_size", default=0)
    series = [count] * (count > bool(lags))  # beside lags, a single series has no axis

    def static(setting: str, make: Callable[..., torch.Tensor]) -> torch.Tensor | None:
        return make(batch, maker.setting(setting)) if maker.setting(setting) else None

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int64)

    def features() -> torch.Tensor:
        width = maker.setting("d_model") if name == "inputs" else None
        values = maker.normal(batch, length, width or maker.width(name))
        return values.mT.contiguous() if channels_first else values

    recipes: dict[str, Callable[[], Any]] = {
        r"\w*bbox": lambda: maker.integers(0, 100, batch, length, 2, 2).sort(dim=2).values.flatten(2),
        r"global_attention_mask": lambda: (torch.arange(length) == 0).long().repeat(batch, 1),
        r"attention_mask": lambda: zeros(batch, length) + 1,
        r"\w+_input_ids": lambda: hub_text.ids(maker, batch, _PROMPT),
        r"\w+_attention_mask": lambda: zeros(batch, _PROMPT) + 1,
        r"task_inputs": lambda: hub_text.ids(maker, batch, maker.setting("task_seq_len")),
        r"lang_ids": lambda: zeros(batch),
        r"question_type_ids": lambda: zeros(batch, 1),
        r"marks|num_options": lambda: zeros(batch, 1) + 2,
        r"classes_structure": lambda: zeros(batch) + 1,
        r"timesteps": lambda: torch.arange(length).repeat(batch, 1),
        r"freq": lambda: zeros(batch, 1),
        r"past_values": lambda: maker.normal(batch, past, *series),
        r"past_values_padding": lambda: zeros(batch, past, *series),
        r"past_observed_mask": lambda: torch.ones(batch, past, *series, dtype=maker.dtype),
        r"past_time_features": lambda: maker.normal(batch, past, maker.setting("num_time_features")),
        r"future_time_features": lambda: maker.normal(batch, future, maker.setting("num_time_features")),
        r"future_values": lambda: maker.normal(batch, future, *series) if lags else None,
        r"static_categorical_features": lambda: static("num_static_categorical_features", zeros),
        r"static_real_features": lambda: static("num_static_real_features", maker.normal),
        _FEATURES: features,
    }
    return next((make() for pattern, make in recipes.items() if re.fullmatch(pattern, name)), None)
