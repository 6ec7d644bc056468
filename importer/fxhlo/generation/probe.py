"""Makes the steps for a model, and proves on a short prompt that they give the logits of its own `generate`.

A model may use its cache in ways that buffers of a fixed length do not bear out, and nothing else would show that.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin

from fxhlo import python_state
from fxhlo.generation.layout import CHUNK, Layout, filled
from fxhlo.generation.steps import Decoder, FromSpeech, FromText
from fxhlo_maps.errors import UnsupportedError

_PROMPT, _NEW_TOKENS, _PADDING = 6, 4, 2
_LEAST_SIZES = {"batch": 1, "max_length": 4, "chunk": 1, "max_source_length": 2}
# Of the spread of the logits. The two sides differ only in how much padding their sums take in.
_TOLERANCES = {torch.float16: 2**-6, torch.bfloat16: 2**-3}
_TOLERANCE = 2**-12


class Run(NamedTuple):
    """One greedy generation in eager."""

    source: dict[str, torch.Tensor]  # the encoder's inputs, if there is one
    prompt: torch.Tensor
    mask: torch.Tensor
    tokens: torch.Tensor  # the new ones
    logits: torch.Tensor
    cache: Any

    def calls(self, chunk: int) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        """The same for the entry points. The last `len(self.logits)` give the logits."""
        if self.source:
            yield "encode", self.source
        for ids, mask in zip(self.prompt.split(chunk, 1), self.mask.split(chunk, 1)):
            if ids.shape[1] == 1 and mask.all():
                yield "decode", {"input_ids": ids.contiguous()}
            else:
                yield "prefill", {"input_ids": ids.contiguous(), "attention_mask": mask.contiguous()}
        for ids in self.tokens[:, :-1].split(1, 1):
            yield "decode", {"input_ids": ids.contiguous()}


class Proven(NamedTuple):
    steps: Decoder  # with an empty cache
    layout: Layout
    run: Run
    piece: int  # how many tokens of its prompt a call took
    has_dynamic_source: bool


def check_arguments(model: Any, sizes: Mapping[str, Any]) -> None:
    if not isinstance(model, GenerationMixin):
        raise TypeError(f"expected a transformers model that can generate, not a {type(model).__name__}")
    if model.training:
        raise ValueError("the model is in training mode; call model.eval() first")
    for name, size in sizes.items():
        if type(size) is not int or size < _LEAST_SIZES[name]:
            raise ValueError(f"{name} must be an int of at least {_LEAST_SIZES[name]}, not {size!r}")


def steps_for(
    model: Any,
    max_length: int,
    batch: int = 1,
    chunk: int = CHUNK,
    max_source_length: int | None = None,
    pads_source: bool = False,
) -> Proven:
    source_length = max_length if max_source_length is None else max_source_length
    check_arguments(model, dict(batch=batch, max_length=max_length, chunk=chunk, max_source_length=source_length))
    _refuse_unfit(model, max_length)
    with torch.no_grad(), python_state.unchanged(model):
        run = eager_run(model, batch, max_length, source_length, is_padded=False)
        if not is_whisper(model) and type(model).generate is not GenerationMixin.generate:
            _refuse_own_loop(model, run)
        encoded = model.get_encoder()(**run.source, return_dict=True) if run.source else None

        def made(hides_free_room: bool = False) -> Decoder:
            if encoded is None:
                steps = Decoder(model, run.cache, batch, max_length)
            elif is_whisper(model):
                steps = FromSpeech(model, run.cache, batch, max_length, encoded, encoded[0].shape[1])
            else:
                steps = FromText(model, run.cache, batch, max_length, encoded, source_length)
            steps.hides_free_room = hides_free_room
            return steps

        def fitted(run: Run) -> Run:
            return (
                run._replace(source={name: filled(x, source_length) for name, x in run.source.items()})
                if pads_source
                else run
            )

        run, is_dynamic = fitted(run), "input_ids" in run.source and not pads_source
        is_recurrent, problems = made().cache.layers.is_recurrent, []
        for way in _ways(is_recurrent, min(chunk, max_length), max_length, run.prompt.shape[1]):
            if (problem := _problem(made(way.hides_free_room), run, way.piece)) is None:
                padded = _padded_run(model, batch, max_length, source_length)
                if padded and _problem(made(way.hides_free_room), padded := fitted(padded), way.piece):
                    padded = None
                layout = Layout(batch, max_length, way.chunk, padded is not None, is_recurrent)
                return Proven(made(way.hides_free_room), layout, padded or run, way.piece, is_dynamic)
            problems.append(problem)
    raise problems[0]


class _Way(NamedTuple):
    chunk: int
    piece: int
    hides_free_room: bool


def _ways(is_recurrent: bool, chunk: int, max_length: int, prompt: int) -> list[_Way]:
    """From the cheapest on."""
    # Where a prompt's tokens see those after them, it cannot be cut.
    sizes = [(chunk, min(chunk, max(prompt - 2, 2))), (max_length, max_length)]
    if is_recurrent:  # a scan in `transformers` need not go on from an earlier state, and a single step does
        sizes = [(1, 1)]
    return [_Way(*each, hides_free_room) for hides_free_room in (False, True) for each in sizes]


def is_whisper(model: Any) -> bool:
    return model.config.is_encoder_decoder and model.config.model_type == "whisper"


def _refuse_unfit(model: Any, max_length: int) -> None:
    name = type(model).__name__
    if model.device.type == "meta":
        raise UnsupportedError("a generator is proved against the model's own generate, which needs real weights")
    if not is_whisper(model) and model.main_input_name != "input_ids":
        raise UnsupportedError(f"{name} takes {model.main_input_name}; a generator takes text, or speech for Whisper")
    config = model.config.get_text_config(decoder=True)
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *(each for each in ropes.values() if isinstance(each, dict))):
        kind = rope.get("rope_type")
        if kind in ("dynamic", "longrope"):
            limit = config.max_position_embeddings if kind == "dynamic" else rope["original_max_position_embeddings"]
            if max_length > limit:
                raise UnsupportedError(
                    f"after {limit} tokens the model changes its rotary frequencies ({kind}), which a generator does "
                    f"not follow; give a max_length of at most {limit}"
                )


def _refuse_own_loop(model: Any, run: Run) -> None:
    """A `generate` of a model's own may do no more, for text, than to call the usual one."""
    given = run.source or {"input_ids": run.prompt, "attention_mask": run.mask}
    given = given | dict(max_new_tokens=len(run.logits), do_sample=False, num_beams=1)
    refusal = UnsupportedError(
        f"{type(model).__name__} has a generate of its own, which a generator does not implement"
    )
    try:
        is_usual = model.generate(**given).equal(GenerationMixin.generate(model, **given))
    except Exception as error:
        raise refusal from error
    if not is_usual:
        raise refusal


def eager_run(model: Any, batch: int, max_length: int, source_length: int, is_padded: bool) -> Run:
    config, random = model.config.get_text_config(decoder=True), torch.Generator().manual_seed(0)
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None) or 0
    length = max(_PROMPT, window + 1 if window < max_length else 0)  # eager forgets what lies beyond a window
    count = min(_NEW_TOKENS, max_length // 2)
    length = min(length, max_length - count)

    def text(length: int, is_padded: bool) -> dict[str, torch.Tensor]:
        vocabulary = min(model.get_input_embeddings().weight.shape[0], 90)  # special tokens tend to lie beyond
        ids = torch.randint(min(4, vocabulary - 1), vocabulary, (batch, length), generator=random).to(model.device)
        mask = torch.ones_like(ids)
        mask[-1, : min(_PADDING, length - 1) * is_padded] = 0
        return {"input_ids": ids, "attention_mask": mask}

    if not model.config.is_encoder_decoder:
        source, given = {}, text(length, is_padded)
    else:
        source = {"input_features": speech(model, batch, random)} if is_whisper(model) else {}
        source = source or text(min(_PROMPT, source_length), is_padded)
        given = source | {"decoder_input_ids": text(length - 1, is_padded=False)["input_ids"]}  # it adds a first
    outputs = GenerationMixin.generate(
        model,
        **given,
        **dict(do_sample=False, num_beams=1, num_return_sequences=1, stop_strings=None, max_time=None),
        **dict(max_new_tokens=count, min_new_tokens=count, max_length=None, min_length=None),
        **dict(use_cache=True, cache_implementation=None, prefill_chunk_size=None),
        **dict(return_dict_in_generate=True, output_logits=True),
    )
    count = len(outputs.logits)
    prompt, tokens = outputs.sequences[:, :-count], outputs.sequences[:, -count:]
    mask = torch.ones_like(prompt) if source else given["attention_mask"]
    return Run(source, prompt, mask, tokens, torch.stack(outputs.logits), outputs.cache)


def speech(model: Any, batch: int, random: torch.Generator) -> torch.Tensor:
    shape = batch, model.config.num_mel_bins, 2 * model.config.max_source_positions
    return torch.randn(shape, generator=random).to(model.device, model.dtype)


def _padded_run(model: Any, batch: int, max_length: int, source_length: int) -> Run | None:
    try:
        return None if is_whisper(model) else eager_run(model, batch, max_length, source_length, is_padded=True)
    except ValueError:  # the model takes no mask
        return None


def _problem(steps: Decoder, run: Run, chunk: int) -> UnsupportedError | None:
    subject = f"{type(steps.owner).__name__} does not work with a cache of fixed length"
    try:
        results = [getattr(steps, name)(**inputs) for name, inputs in run.calls(chunk)]
    except Exception as error:
        problem = UnsupportedError(f"{subject}: {type(error).__name__}: {error}")
        problem.__cause__ = error
        return problem
    ours, theirs = torch.stack(results[-len(run.logits) :]), run.logits
    finite = theirs[theirs.isfinite() & (theirs > torch.finfo(steps.owner.dtype).min)]
    if not finite.numel():
        return UnsupportedError(f"{type(steps.owner).__name__} gives no finite logits in eager")
    allowed = _TOLERANCES.get(steps.owner.dtype, _TOLERANCE) * float(finite.max() - finite.min())
    if torch.allclose(ours, theirs, rtol=0, atol=allowed):
        return None
    largest = float((ours - theirs).nan_to_num(0).abs().max())
    return UnsupportedError(f"{subject}: in eager, its logits then differ by {largest:.2g} from those of its generate")
