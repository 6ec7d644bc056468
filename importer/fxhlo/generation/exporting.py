"""From a `transformers` model to the modules of a generator."""

import json
from dataclasses import replace
from typing import Any

import torch

from fxhlo import python_state
from fxhlo.backends.pjrt import Pjrt
from fxhlo.entry_points import Method, capture_method, lower_together
from fxhlo.generation import cache
from fxhlo.generation.probe import Proven, is_whisper
from fxhlo.lowering import Lowered
from fxhlo.options import Options
from fxhlo.runtime import Runtime
from fxhlo.signature import guards

CHUNK_AXIS, SOURCE_AXIS = "tokens", "source"


def methods_of(proven: Proven) -> dict[str, tuple[Method, dict[str, int]]]:
    """Each entry point, with the bounds of its dynamic sizes."""
    steps, layout, run, _ = proven
    found = {}
    if run.source:
        bounds = {SOURCE_AXIS: steps.cache.encoded.shape[1]} if "input_ids" in run.source else {}
        found["encode"] = _method(steps.encode, run.source, bounds)
    prompt = {"input_ids": run.prompt[:, : layout.chunk], "attention_mask": run.mask[:, : layout.chunk]}
    found["prefill"] = _method(steps.prefill, prompt, {CHUNK_AXIS: layout.chunk} if layout.chunk > 1 else {})
    found["decode"] = _method(steps.decode, {"input_ids": run.tokens[:, :1]}, {})
    return found


def _method(function: Any, inputs: dict[str, torch.Tensor], bounds: dict[str, int]) -> tuple[Method, dict[str, int]]:
    examples = [x.clone(memory_format=torch.contiguous_format) for x in inputs.values()]
    shapes = [{1: name} for name in bounds for _ in inputs] or None
    return Method(function, examples, {}, shapes), bounds


def modules_of(proven: Proven, options: Options) -> dict[str, Lowered]:
    methods, model, captured = methods_of(proven), proven.steps.owner, {}
    calls = list(proven.run.calls(proven.piece))
    with torch.no_grad(), python_state.unchanged(model):
        for name, (method, _) in methods.items():
            captured[name] = capture_method(name, method, options)
            # The next is traced on the cache as this one leaves it, in case the model asks whether it is empty.
            while name != "decode" and calls and calls[0][0] == name:
                method.function(**calls.pop(0)[1])
    modules = lower_together(model, {name: replace(x, model=model) for name, x in captured.items()}, options)
    return {name: _with_empty_cache(_static(modules[name], bounds)) for name, (_, bounds) in methods.items()}


def _static(lowered: Lowered, bounds: dict[str, int]) -> Lowered:
    if not lowered.signature.is_dynamic:
        return lowered
    runtime = Runtime(lowered, Pjrt("cpu"))
    return runtime.bounded(*guards.chosen_bounds(lowered.signature, bounds))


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
