"""From a `transformers` model to the modules of a generator."""

import contextlib
import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import sympy
import torch

from fxhlo import python_state
from fxhlo.backends.pjrt import Pjrt
from fxhlo.entry_points import Method, capture_method, lower_together
from fxhlo.generation import cache
from fxhlo.generation.probe import Proven, is_whisper, steps_for
from fxhlo.lowering import Lowered
from fxhlo.options import Options
from fxhlo.runtime import Runtime
from fxhlo.signature import guards, size_symbol
from fxhlo_maps.errors import InputError, UnsupportedError

CHUNK_AXIS, SOURCE_AXIS = "tokens", "source"
_STATIC_INSTEAD: dict[str, dict[str, Any]] = {"encode": {"pads_source": True}, "prefill": {"chunk": 1}}


def methods_of(proven: Proven) -> dict[str, tuple[Method, dict[str, int]]]:
    """Each entry point, with the bounds of its dynamic sizes."""
    steps, layout, run = proven.steps, proven.layout, proven.run
    found = {}
    if run.source:
        bounds = {SOURCE_AXIS: steps.cache.encoded.shape[1]} if proven.has_dynamic_source else {}
        found["encode"] = _method(steps.encode, run.source, bounds)
    prompt = {"input_ids": run.prompt[:, : layout.chunk], "attention_mask": run.mask[:, : layout.chunk]}
    found["prefill"] = _method(steps.prefill, prompt, {CHUNK_AXIS: layout.chunk} if layout.chunk > 1 else {})
    found["decode"] = _method(steps.decode, {"input_ids": run.tokens[:, :1]}, {})
    return found


def _method(function: Any, inputs: dict[str, torch.Tensor], bounds: dict[str, int]) -> tuple[Method, dict[str, int]]:
    examples = [x.clone(memory_format=torch.contiguous_format) for x in inputs.values()]
    shapes = [{1: name} for name in bounds for _ in inputs] or None
    return Method(function, examples, {}, shapes), bounds


def import_model(model: Any, options: Options, **sizes: Any) -> tuple[Proven, dict[str, Lowered]]:
    """Where no one module holds for every length, an encoder gets padded inputs, and `prefill` single tokens."""
    first = None
    while True:
        try:
            proven = steps_for(model, **sizes)
            return proven, _modules_of(proven, options)
        except _NotForEveryLength as error:
            first, instead = first or error.cause, _STATIC_INSTEAD[error.entry_point]
            if instead.items() <= sizes.items():
                raise first from None
            sizes |= instead
        except UnsupportedError as error:
            raise first or error from (first or error).__cause__


class _NotForEveryLength(Exception):
    def __init__(self, entry_point: str, cause: UnsupportedError) -> None:
        self.entry_point, self.cause = entry_point, cause


@contextlib.contextmanager
def _for_every_length(name: str, bounds: dict[str, int]) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        if bounds:
            raise _NotForEveryLength(name, error) from error
        raise


def _modules_of(proven: Proven, options: Options) -> dict[str, Lowered]:
    methods, model, captured = methods_of(proven), proven.steps.owner, {}
    calls = list(proven.run.calls(proven.piece))
    with torch.no_grad(), python_state.unchanged(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the model needs the dynamic size")  # which `_static` finds
        for name, (method, bounds) in methods.items():
            with _for_every_length(name, bounds):
                captured[name] = replace(capture_method(name, method, options), model=model)
            # The next is traced on the cache as this one leaves it, in case the model asks whether it is empty.
            while name != "decode" and calls and calls[0][0] == name:
                method.function(**calls.pop(0)[1])
    modules = lower_together(model, captured, options)
    for name, (_, bounds) in methods.items():
        # A prompt leaves room for a new token.
        longest = proven.layout.max_length - 1 if name == "prefill" else math.inf
        with _for_every_length(name, bounds):
            modules[name] = _with_empty_cache(_static(modules[name], bounds, longest))
    return modules


def _static(lowered: Lowered, bounds: dict[str, int], longest: float) -> Lowered:
    signature = lowered.signature
    for name, bound in bounds.items():
        if name not in signature.ranges:
            raise UnsupportedError("the model needs the length of its input as a Python number")
        size, empty = size_symbol(name), dict.fromkeys(signature.measured.values(), 0)
        # An equation with the cache's length, which comes from data, is tried for an empty cache.
        equations = [x for x in signature.guards if isinstance(x.condition, sympy.Eq) and x.condition.has(size)]
        try:
            for length in range(2, int(min(bound, longest)) + 1):
                guards.check_sizes(signature, {size: length}, {})
                guards.check_sizes(replace(signature, guards=tuple(equations)), {size: length} | empty, {})
        except InputError as error:
            raise UnsupportedError(f"no one module takes inputs of every length: {error}") from error
    if not signature.is_dynamic:
        return lowered
    return Runtime(lowered, Pjrt("cpu")).bounded(*guards.chosen_bounds(signature, bounds))


def _with_empty_cache(lowered: Lowered) -> Lowered:
    """Also without its graph, which nothing reads from here on."""
    state = {name: lowered.weights.tensors[name] for name in lowered.signature.state if name.startswith("cache.")}
    empty = {name: cache.zeros(tensor.shape, tensor.dtype) for name, tensor in state.items()}
    return replace(lowered, weights=lowered.weights.updated(empty), traced=None)


def description_of(model: Any) -> dict[str, Any]:
    """All that `generate` needs to know of the model, as JSON."""
    config = model.generation_config.to_dict()
    if is_whisper(model) and config.get("forced_decoder_ids") is None:
        config["forced_decoder_ids"] = getattr(model.config, "forced_decoder_ids", None)
    positions = "max_target_positions" if is_whisper(model) else "max_position_embeddings"
    kept = {name: value for name, value in config.items() if value is not None and not name.startswith("_")}
    kept.pop("transformers_version", None)
    return {
        "kind": "whisper" if is_whisper(model) else "encoder-decoder" if model.config.is_encoder_decoder else "decoder",
        "positions": getattr(model.config, positions, None),
        "config": json.loads(json.dumps(kept, default=repr)),
    }
