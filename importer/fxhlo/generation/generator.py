"""`Generator`: the entry points of a language model, and the loop that drives them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxhlo import archive
from fxhlo.backends.protocol import HOST, Backend
from fxhlo.bundle import Bundle
from fxhlo.generation import whisper
from fxhlo.generation.choosing import Chooser
from fxhlo.generation.layout import Layout, filled
from fxhlo.generation.settings import Settings
from fxhlo.lowering import Lowered
from fxhlo_maps.errors import ArchiveError, InputError, UnsupportedError

_DEFAULT_NEW_TOKENS = 20
_KINDS = ("decoder", "encoder-decoder", "whisper")


class Generator(Bundle):
    """A bundle of `prefill`, `decode` and perhaps `encode`, with the cache as state. Made by `export_generator`."""

    def __init__(
        self,
        entry_points: Mapping[str, Sequence[Lowered]],
        backend: Backend,
        description: Mapping[str, Any],
        attachments: Mapping[str, bytes],
    ) -> None:
        super().__init__(entry_points, backend)
        try:
            self.layout = Layout(**{each.name: description[each.name] for each in dataclasses.fields(Layout)})
            self.kind, self.positions = _KINDS[_KINDS.index(description["kind"])], description["positions"]
            self.generation_config = dict(description["config"])
        except (LookupError, TypeError, ValueError) as error:
            raise ArchiveError(f"the manifest's generation section is malformed: {error}") from error
        self.attachments = dict(attachments)  # files that are saved with it, by name
        self._is_compiled = False

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        *,
        attention_mask: torch.Tensor | None = None,
        decoder_input_ids: torch.Tensor | None = None,
        streamer: Any = None,
        **changes: Any,
    ) -> torch.Tensor:
        """What the model's own `generate` gives. Each call starts from an empty cache.

        `inputs` also goes by `input_ids`, or for Whisper `input_features`. `changes` are to the generation config.
        A `streamer`, such as `transformers.TextStreamer`, gets the prompt and then each token.
        """
        name = "input_features" if self.kind == "whisper" else "input_ids"
        if name in changes and inputs is not None:
            raise TypeError(f"generate got both inputs and {name}")
        inputs = changes.pop(name, inputs)
        settings = self._settings(changes)
        if decoder_input_ids is not None and self.kind != "encoder-decoder":
            raise UnsupportedError("generate implements decoder_input_ids only for an encoder-decoder on text")
        with self._store.lock:
            if self.kind == "whisper":
                text = self._transcribe(self._rows(name, inputs, 3), settings, streamer)
            else:
                text = self._write(self._ids(name, inputs), attention_mask, decoder_input_ids, settings, streamer)
        return text.to(inputs.device)

    def _settings(self, changes: dict[str, Any]) -> Settings:
        if self.kind == "whisper":  # there the caller's temperature alone decides
            if isinstance(changes.get("temperature"), list | tuple):
                raise UnsupportedError("generate does not implement a series of temperatures to fall back on")
            is_warm = bool(changes.get("temperature"))
            changes = changes | {"do_sample": is_warm}
        elif given := changes.keys() & {"language", "task"}:
            raise UnsupportedError(f"generate implements {min(given)} only for Whisper")
        return Settings.of(self.generation_config, changes)

    def _write(self, ids: torch.Tensor, mask: Any, prefix: Any, settings: Settings, streamer: Any) -> torch.Tensor:
        mask = self._mask(ids, mask, settings)
        if self.kind == "decoder":
            self._check_room(ids.shape[1], settings)
            self._start()
            return self._continued(ids, mask, settings, streamer, ids.tolist())
        start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
        if not isinstance(start, int):
            raise InputError(f"decoder_start_token_id must be an int, not {start!r}")
        prompt = torch.full((len(ids), 1), start)
        if prefix is not None:
            if len(prefix := self._ids("decoder_input_ids", prefix)) != len(ids):
                raise InputError(f"decoder_input_ids has {len(prefix)} rows, and input_ids has {len(ids)}")
            prompt = prefix if (prefix[:, 0] == start).any() else torch.cat([prompt, prefix], 1)
        if ids.shape[1] > (longest := self._store.slots["cache.source_mask"].sizes[1]):
            raise InputError(f"input_ids has {ids.shape[1]} tokens, and the generator has max_source_length={longest}")
        self._check_room(prompt.shape[1], settings)
        self._start()
        is_fixed = self["encode"].signature.inputs[0].sizes[1] == longest
        self._call("encode", *(filled(x, longest) if is_fixed else x for x in (ids, mask)))
        return self._continued(prompt, torch.ones_like(prompt), settings, streamer, ids.tolist())

    def _transcribe(self, features: torch.Tensor, settings: Settings, streamer: Any) -> torch.Tensor:
        if not isinstance(settings.eos_token_id, int):
            raise UnsupportedError("for Whisper, generate implements only one eos_token_id")
        (slot,) = self["encode"].signature.inputs
        features = whisper.features(features, slot.sizes[-1]).to(slot.model_dtype)
        self._start()
        self._call("encode", features)
        prompt = whisper.prompt(settings, len(features), lambda start: self._call("decode", start))
        settings = whisper.adjusted(settings, prompt.shape[1], self.positions)
        self._check_room(prompt.shape[1], settings)
        text = self._continued(prompt, torch.ones_like(prompt), settings, streamer, [])
        return whisper.transcripts(text[:, prompt.shape[1] :], settings)

    def _start(self) -> None:
        if not self._is_compiled:  # so that no compile comes between two tokens
            self.reset()
            self._call("decode", torch.zeros(1, 1, dtype=torch.int64))
            self._is_compiled = True
        self.reset()

    def _continued(
        self, text: torch.Tensor, mask: torch.Tensor, settings: Settings, streamer: Any, source: list[list[int]]
    ) -> torch.Tensor:
        longest = self._longest(text.shape[1], settings)
        choose, stops = Chooser(settings, mask, longest, source), torch.tensor(settings.stop_tokens, dtype=torch.int64)
        has_stopped = torch.zeros(len(text), dtype=torch.bool)
        if streamer is not None:
            streamer.put(text)
        logits = self._prefill(text, mask)
        while True:
            tokens = choose(logits, text)
            tokens = tokens.masked_fill(has_stopped, settings.filler) if len(stops) else tokens
            text, has_stopped = torch.cat([text, tokens[:, None]], 1), has_stopped | torch.isin(tokens, stops)
            if streamer is not None:
                streamer.put(tokens)
            if has_stopped.all() or text.shape[1] == longest:
                break
            if text.shape[1] == self.layout.max_length:
                raise self._overflow(f"{text.shape[1]} tokens have not reached a stop token")
            logits = self._call("decode", tokens[:, None])
        if streamer is not None:
            streamer.end()
        return text

    def _prefill(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Of the tokens that the cache does not have yet."""
        seen, chunk = int(self._store.current("cache.mask")[0].count_nonzero()), self.layout.chunk
        for some, real in zip(ids[:, seen:].split(chunk, 1), mask[:, seen:].split(chunk, 1)):
            is_step = some.shape[1] == 1 and real.all()
            logits = self._call("decode", some) if is_step else self._call("prefill", some, real)
        return logits

    def _call(self, name: str, *inputs: torch.Tensor) -> Any:
        """A smaller batch is filled up with copies of its first row."""
        rows, missing = len(inputs[0]), self.layout.batch - len(inputs[0])
        logits = self[name](*(torch.cat([x, x[:1].expand(missing, *x.shape[1:])]) for x in inputs))
        return None if logits is None else logits[:rows]

    def _longest(self, prompt: int, settings: Settings) -> int:
        if settings.max_new_tokens is not None:
            return prompt + settings.max_new_tokens
        longest = settings.max_length or min(
            prompt + _DEFAULT_NEW_TOKENS, self.positions or prompt + _DEFAULT_NEW_TOKENS
        )
        if longest <= prompt:
            raise InputError(f"the prompt has {prompt} tokens, and the text may have {longest}; give max_new_tokens")
        return longest

    def _check_room(self, prompt: int, settings: Settings) -> None:
        """A text that may yet stop in time is begun."""
        longest = self._longest(prompt, settings)
        least = min(max(prompt, settings.least_length(prompt)) + 1, longest) if settings.stop_tokens else longest
        if least > self.layout.max_length:
            raise self._overflow(f"a prompt of {prompt} tokens and {least - prompt} new ones do not fit")

    def _overflow(self, cause: str) -> InputError:
        return InputError(f"{cause}: the generator was exported with max_length={self.layout.max_length}")

    def _rows(self, name: str, given: Any, rank: int) -> torch.Tensor:
        if not isinstance(given, torch.Tensor) or given.dim() != rank or not given.numel():
            found = f"the shape {list(given.shape)}" if isinstance(given, torch.Tensor) else f"a {type(given).__name__}"
            raise InputError(f"{name}: expected a tensor of {rank} axes that is not empty, but got {found}")
        if len(given) > self.layout.batch:
            raise InputError(
                f"{name} has {len(given)} rows, and the generator was exported with batch={self.layout.batch}"
            )
        return given.to(HOST)

    def _ids(self, name: str, given: Any) -> torch.Tensor:
        if (ids := self._rows(name, given, 2)).dtype not in (torch.int32, torch.int64):
            raise InputError(f"{name}: expected integers, but got {ids.dtype}")
        return ids.long()

    def _mask(self, ids: torch.Tensor, given: Any, settings: Settings) -> torch.Tensor:
        if given is None:  # a decoder's pad token is padding, unless it is also a stop token
            is_known = self.kind == "decoder" and settings.pad_token_id not in (None, *settings.stop_tokens)
            given = ids != settings.pad_token_id if is_known else torch.ones_like(ids)
        mask = self._rows("attention_mask", given, 2)
        if mask.shape != ids.shape or not ((mask == 0) | (mask == 1)).all():
            raise InputError(f"attention_mask: expected zeros and ones in the shape {list(ids.shape)}")
        mask = mask.long()
        if not (self.layout.takes_padding or mask.all()):
            raise UnsupportedError("padding changes this model's results in eager; give it prompts of one length")
        if not mask.any(1).all():
            raise InputError("attention_mask: a row has only padding")
        if self.kind == "decoder" and not mask[:, -1].all():
            raise InputError('attention_mask: a prompt ends in padding; use the tokenizer with padding_side="left"')
        if self.layout.is_recurrent and (mask.diff() < 0).any():
            raise UnsupportedError("attention_mask: a model with recurrent state takes padding only on the left")
        return mask

    def _saved(self) -> archive.Saved:
        """With an empty cache, since that is what `reset` must go back to."""
        modules = self._snapshots({name: self._store.initial[name] for name in self._store.state})
        facts = {"kind": self.kind, **dataclasses.asdict(self.layout), "positions": self.positions}
        return archive.Saved(modules, None, facts | {"config": self.generation_config}, self.attachments)
