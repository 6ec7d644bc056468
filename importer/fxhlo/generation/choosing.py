"""From logits to the next token, by the rules of `transformers` and in its order, so that one seed gives one text."""

import math
from collections.abc import Sequence

import torch

from fxhlo.generation.settings import Settings, as_list


class Chooser:
    """For a prompt with this mask, and a text that may grow to `longest` tokens. `source` has the caller's ids."""

    def __init__(self, settings: Settings, mask: torch.Tensor, longest: int, source: list[list[int]]) -> None:
        self._settings, self._prompt, self._longest = settings, mask.shape[1], longest
        self._padding = mask.argmax(1).tolist()
        self._copies = [_ngrams(ids, settings.encoder_no_repeat_ngram_size) for ids in source]

    def __call__(self, logits: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        """It writes to `logits`."""
        settings = self._settings
        scores = self._constrained(self._penalised(logits, text), text.shape[1])
        if not settings.do_sample:
            return scores.argmax(-1)
        scores = _likeliest(scores / settings.temperature, settings)
        scores = scores.log_softmax(-1) if settings.renormalize_logits else scores
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1)

    def _penalised(self, scores: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        settings = self._settings
        penalty, size = settings.repetition_penalty, settings.no_repeat_ngram_size
        words = [word for word in settings.bad_words_ids if not (len(word) == 1 and word[0] in settings.stop_tokens)]
        for row, tokens, padding in zip(scores, text.tolist(), self._padding) if penalty != 1 or size or words else ():
            seen = tokens[padding:]
            row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
            possible = [word for word in words if len(word) <= len(tokens)]
            _forbid(row, [word[-1] for word in (*_ngrams(tokens, size), *possible) if _would_end(tokens, word)])
        for row, tokens, copies in zip(scores, text.tolist(), self._copies) if any(self._copies) else ():
            _forbid(row, [word[-1] for word in copies if _would_end(tokens, word)])
        return scores

    def _constrained(self, scores: torch.Tensor, length: int) -> torch.Tensor:
        settings = self._settings
        if length < settings.least_length(self._prompt):
            _forbid(scores, settings.stop_tokens)
        for at, forced in ((1, settings.forced_bos_token_id), (self._longest - 1, settings.forced_eos_token_id)):
            if length == at and forced is not None:
                scores.fill_(-math.inf)[:, as_list(forced)] = 0
        scores = scores.nan_to_num(0) if settings.remove_invalid_values else scores
        _forbid(scores, settings.suppress_tokens)
        if length == self._prompt + (self._prompt == 1 and settings.forced_bos_token_id is not None):
            _forbid(scores, settings.begin_suppress_tokens)
        return scores


def _ngrams(tokens: list[int], size: int) -> list[list[int]]:
    return [tokens[at : at + size] for at in range(len(tokens) - size + 1)] if size else []


def _would_end(tokens: list[int], word: Sequence[int]) -> bool:
    """Whether the text ends with all of this word but its last token."""
    return len(word) <= len(tokens) + 1 and tokens[len(tokens) - len(word) + 1 :] == list(word[:-1])


def _forbid(scores: torch.Tensor, tokens: Sequence[int]) -> None:
    if known := [token for token in tokens if 0 <= token < scores.shape[-1]]:
        scores[..., known] = -math.inf


def _likeliest(scores: torch.Tensor, settings: Settings) -> torch.Tensor:
    if settings.top_k:
        least = scores.topk(min(settings.top_k, scores.shape[-1])).values[:, -1:]
        scores = scores.masked_fill(scores < least, -math.inf)
    if settings.top_p < 1:
        ascending, order = scores.sort()
        is_tail = ascending.softmax(-1).cumsum(-1) <= 1 - settings.top_p
        is_tail[:, -1] = False
        scores = scores.masked_fill(is_tail.scatter(1, order, is_tail), -math.inf)
    if settings.min_p:
        chances = scores.softmax(-1)
        scores = scores.masked_fill(chances < settings.min_p * chances.amax(-1, keepdim=True), -math.inf)
    return scores
