"""A generation config, under the names that `transformers` uses. What is not implemented is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from fxhlo_maps.errors import InputError, UnsupportedError

# They choose how eager computes, or concern only ways of decoding that are refused below, and change no token.
_WITHOUT_EFFECT = {
    *"use_cache cache_config max_cache_len compile_config disable_compile continuous_batching_config".split(),
    *"prefill_chunk_size low_memory early_stopping length_penalty diversity_penalty num_beam_groups".split(),
    *"num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold".split(),
    *"assistant_lookbehind target_lookbehind max_matching_ngram_size assistant_ensemble_weight".split(),
    *"alignment_heads max_initial_timestamp_index prev_sot_token_id is_multilingual".split(),
}
# The values, other than None, for which each of these does nothing.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys("num_beams num_return_sequences guidance_scale encoder_repetition_penalty".split(), (1,)),
    "penalty_alpha": (0,),
    **dict.fromkeys("use_mtp token_healing is_assistant return_dict_in_generate".split(), (False,)),
    **dict.fromkeys("output_attentions output_hidden_states output_scores output_logits".split(), (False,)),
    **dict.fromkeys("return_timestamps return_token_timestamps return_segments".split(), (False,)),
    **dict.fromkeys("condition_on_prev_tokens force_unique_generate_call".split(), (False,)),
    **dict.fromkeys("max_time stop_strings sequence_bias exponential_decay_length_penalty".split(), ()),
    **dict.fromkeys("watermarking_config dola_layers constraints force_words_ids speculation_type".split(), ()),
    **dict.fromkeys("prompt_lookup_num_tokens assistant_early_exit".split(), ()),
    **dict.fromkeys("no_speech_threshold logprob_threshold compression_ratio_threshold".split(), ()),
    "cache_implementation": ("dynamic", "static", "hybrid", "sliding_window", "hybrid_chunked", "offloaded"),
}
_NOT_IMPLEMENTED_FOR_SAMPLING = {"top_h": (), "typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,)}
_COUNTS = {"max_length": 1, "max_new_tokens": 1, "min_length": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0}


@dataclass(frozen=True)
class Settings:
    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | Sequence[int] = ()
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | Sequence[int] | None = None
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    remove_invalid_values: bool = False
    renormalize_logits: bool = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = 50
    top_p: float = 1.0
    min_p: float | None = None
    # Whisper's
    language: str | Sequence[str] | None = None
    task: str | None = None
    lang_to_id: Mapping[str, int] | None = None
    task_to_id: Mapping[str, int] | None = None
    no_timestamps_token_id: int | None = None
    forced_decoder_ids: Sequence[Sequence[int | None]] | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """The model's config with the caller's changes. As in eager, a config may hold entries that nothing reads."""
        given = {name: _plain(value) for name, value in given.items()}
        if (other := given.pop("generation_config", None)) is not None:
            config = {**config, **{name: value for name, value in other.to_dict().items() if value is not None}}
        known = {each.name for each in fields(cls)}
        refused = _NOT_IMPLEMENTED | _NOT_IMPLEMENTED_FOR_SAMPLING
        for name in sorted(given.keys() - known - _WITHOUT_EFFECT - refused.keys()):
            if given[name] is not None and given[name] != []:  # such as no `logits_processor`
                raise UnsupportedError(f"generate does not implement {name}")
        values = {name: value for name, value in {**config, **given}.items() if value is not None}
        for name, idle in (refused if values.get("do_sample") else _NOT_IMPLEMENTED).items():
            if name in values and values[name] not in idle:
                way = "" if name in given else f", which the model's config sets; pass {name}={(*idle, None)[0]!r}"
                raise UnsupportedError(f"generate does not implement {name}={values[name]!r}{way}")
        no_top_k: dict[str, Any] = {"top_k": None} if "top_k" in given else {}
        return cls(**no_top_k | {name: value for name, value in values.items() if name in known})

    def __post_init__(self) -> None:
        for name, least in (_COUNTS | {"top_k": 0, "encoder_no_repeat_ngram_size": 0}).items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= least):
                raise InputError(f"{name} must be an int of at least {least}, not {value!r}")
        if not all(isinstance(word, list | tuple) and word for word in self.bad_words_ids):
            raise InputError(f"bad_words_ids must be a list of lists of ids, not {self.bad_words_ids!r}")
        for forced in (self.forced_bos_token_id, self.forced_eos_token_id):
            if forced is not None and set(as_list(forced)) <= set(self.suppress_tokens):
                raise InputError(f"the token {forced} is both forced and in suppress_tokens")
        if not self.repetition_penalty > 0:
            raise InputError(f"repetition_penalty must be positive, not {self.repetition_penalty!r}")
        if self.do_sample and not self.temperature > 0:
            raise InputError(f"temperature must be positive, not {self.temperature!r}; do_sample=False is greedy")
        for name in ("top_p", "min_p") if self.do_sample else ():
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise InputError(f"{name} must be from 0 to 1, not {getattr(self, name)!r}")

    @property
    def stop_tokens(self) -> list[int]:
        return as_list(self.eos_token_id)

    @property
    def filler(self) -> int | None:
        """What follows a row's stop token."""
        return next(iter(self.stop_tokens), None) if self.pad_token_id is None else self.pad_token_id

    def least_length(self, prompt: int) -> int:
        return self.min_length if self.min_new_tokens is None else prompt + self.min_new_tokens


def _plain(value: Any) -> Any:
    """A tensor, an array or a NumPy scalar as Python's numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_list(tokens: int | Sequence[int]) -> list[int]:
    return [tokens] if isinstance(tokens, int) else [*map(int, tokens)]
