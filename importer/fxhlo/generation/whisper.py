"""What Whisper's `generate` does around the loop, for up to 30 seconds of sound and without timestamps."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch

from fxhlo.generation.settings import Settings
from fxhlo_maps.errors import InputError, UnsupportedError

_DEFAULT_LENGTH = 20


def features(given: torch.Tensor, frames: int) -> torch.Tensor:
    if given.shape[-1] > frames:
        raise UnsupportedError(f"input_features has {given.shape[-1]} frames, and generate implements up to {frames}")
    return torch.nn.functional.pad(given, (0, frames - given.shape[-1]))


def prompt(settings: Settings, rows: int, logits_after: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The start token, the language, which the model detects if none is given, the task, and "no timestamps"."""
    start, forced, task = settings.decoder_start_token_id, [], settings.task
    if settings.language is None and task is None:
        pairs = settings.forced_decoder_ids or []
        if [at for at, _ in pairs] != [*range(1, len(pairs) + 1)]:
            raise UnsupportedError(f"generate does not implement forced_decoder_ids={pairs}")
        forced = [token for _, token in pairs]
    languages, rest = [next(iter(forced), None)] * rows, forced[1:]
    if settings.language is not None:
        names = [settings.language] * rows if isinstance(settings.language, str) else settings.language
        if len(names) != rows:
            raise InputError(f"language lists {len(names)} languages for {rows} rows")
        languages, task = [_language(settings, name) for name in names], task or "transcribe"
    elif settings.lang_to_id and languages[0] is None:
        known = torch.tensor(sorted(settings.lang_to_id.values()))
        languages = known[logits_after(torch.full((rows, 1), start))[:, known].argmax(-1)].tolist()
    if task is not None:
        if task not in (tasks := settings.task_to_id or {}):
            raise InputError(f"the model has no task {task!r}; it has {', '.join(tasks) or 'none to choose'}")
        rest = [tasks[task]]
    last = [settings.no_timestamps_token_id] * (settings.no_timestamps_token_id not in forced[-1:])
    return torch.tensor(
        [[each for each in (start, language, *rest, *last) if each is not None] for language in languages]
    )


def _language(settings: Settings, name: str) -> int:
    """By its token, its code or, if `transformers` is installed, its name in English."""
    known, code = settings.lang_to_id or {}, name.lower().strip("<|>")
    if known and f"<|{code}|>" not in known:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        code = TO_LANGUAGE_CODE.get(code, code)
    if f"<|{code}|>" not in known:
        raise InputError(f"the model has no language {name!r}; it has {', '.join(known) or 'none to choose'}")
    return known[f"<|{code}|>"]


def adjusted(settings: Settings, prompt: int, positions: int) -> Settings:
    """Its `max_length` leaves out the prompt."""
    if settings.max_new_tokens is None:
        return replace(settings, max_length=min((settings.max_length or _DEFAULT_LENGTH) + prompt, positions))
    if prompt + settings.max_new_tokens > positions:
        raise InputError(f"{prompt} tokens of prompt and max_new_tokens exceed the model's {positions} positions")
    return settings


def transcripts(new: torch.Tensor, settings: Settings) -> torch.Tensor:
    """Without the stop tokens, and padded to the longest."""
    rows = []
    for tokens in new.tolist():
        rows.append(tokens[: next((at for at, x in enumerate(tokens) if x in settings.stop_tokens), len(tokens))])
        stamps = [token > (settings.no_timestamps_token_id or token) for token in rows[-1]]
        if any(map(all, itertools.pairwise(stamps))):
            raise UnsupportedError("the model has closed a segment with timestamps, which generate does not implement")
    longest = max(map(len, rows))
    return torch.tensor([row + [settings.filler] * (longest - len(row)) for row in rows], dtype=torch.int64)
