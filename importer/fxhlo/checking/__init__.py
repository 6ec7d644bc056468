"""Compares a module with eager PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from fxhlo import api
from fxhlo.checking import eager
from fxhlo.checking.compare import compare, type_text
from fxhlo.checking.report import Output, Report
from fxhlo.torch_internals import pytree

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 8e-2, torch.float32: 1e-4, torch.complex64: 1e-4}


def check(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    more_inputs: Sequence[Any] = (),
    **options: Any,
) -> Report:
    """Import a model or an exported program, run it, and compare each result with eager PyTorch's."""
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if isinstance(model, ExportedProgram):
        program, model = api.import_program(model, **options), model.module()
    else:
        program = api.export(model, *eager.cloned((args, kwargs)), dynamic_shapes=dynamic_shapes, **options)
    lowered, outputs = program._lowered, []
    state = {name: lowered.weights[name] for name in lowered.signature.state if name in lowered.weights}
    written = [slot.name for slot in lowered.signature.results if slot.replaces]
    with eager.restoring_attributes(model), eager.restoring_values(state), torch.no_grad():
        for index, (args, kwargs) in enumerate([(args, kwargs), *more_inputs]):  # noqa: B020
            sides = []
            for function in (program, model):
                given, keywords = eager.cloned((args, dict(kwargs or {})))
                results = pytree.tree_leaves(function(*given, **keywords))
                inputs = dict(zip(lowered.structure.input_names(), lowered.structure.flatten(given, keywords)))
                weights = program.weights if function is program else state | eager.buffers_of(model)
                side = {(name, "output"): each for name, each in zip(lowered.structure.output_names(), results)}
                side |= {(name, "state"): weights[name] for name in state}
                sides.append(side | {(name, "input"): inputs[name] for name in written if name in inputs})
            for key, expected in sides[1].items():
                difference = compare(sides[0][key], expected)
                ok = difference.error <= _TOLERANCES.get(getattr(expected, "dtype", None), 1e-10)
                outputs.append(Output(*key, index, type_text(expected), difference, ok))
    return Report(tuple(outputs))
