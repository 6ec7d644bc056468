"""Calls `torch.export` on a user's model."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from fxhlo import assignments, capture, graphs, places
from fxhlo import torch_internals as internals
from fxhlo.shape_specs import AxisNames, ShapeSpecs, naming_keywords
from fxhlo.structure import as_call
from fxhlo.torch_internals import pytree
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes

aten = torch.ops.aten


def capture_model(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> capture.Captured:
    exported, names = _export(model, args, kwargs, dynamic_shapes)
    captured = capture.from_exported(exported)
    inputs = [graphs.type_of(source.example) for source in captured.sources if source.role == "input"]
    for (index, axis), name in names.items():
        size = inputs[index] if axis is None else inputs[index].shape[axis]
        if (linear := sizes.as_linear(size)) and size == linear.symbol:
            captured.facts.names.setdefault(size, name)
    captured.model = model
    return captured


def export_model(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> ExportedProgram:
    return _export(model, args, kwargs, dynamic_shapes)[0]


def _export(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> tuple[ExportedProgram, AxisNames]:
    if isinstance(model, ExportedProgram):
        raise TypeError("this is an ExportedProgram already; see fxhlo.import_program")
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"expected a torch.nn.Module or a function, not {given}")
    module = model if isinstance(model, torch.nn.Module) else _as_module(model)
    # Export takes one tensor given twice for one input, and the program would then ignore the other.
    args, kwargs = _distinct(as_call(args, kwargs))
    specs = None
    try:
        with places.recording_lines(module), internals.sparing_real_tensors(module), contextlib.ExitStack() as stack:
            if dynamic_shapes:
                stack.enter_context(internals.shapes_from(_RECURRENT))
            if dynamic_shapes and isinstance(dynamic_shapes, dict | list | tuple):
                specs = ShapeSpecs(module, args, kwargs, dynamic_shapes)
                stack.enter_context(naming_keywords(module, kwargs))
            shapes = specs.for_torch() if specs else dynamic_shapes
            exported = assignments.export_with_state(
                module, lambda: torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
            )
    except Exception as error:
        raise UnsupportedError(f"torch.export cannot capture the model: {type(error).__name__}: {error}") from error
    places.name_modules_in_bodies(exported.graph_module, module)
    return exported, specs.axis_names() if specs else {}


def _recurrent_results(original: Callable[..., Any], x: torch.Tensor, *rest: Any) -> Any:
    """Torch finds a recurrent layer's shapes by running every step, which fixes the length. One step tells them."""
    time = 1 if rest[-1] else 0  # the last argument is `batch_first`
    if not isinstance(x.shape[time], torch.SymInt):
        return original(x, *rest)
    first, *state = original(x.narrow(time, 0, 1), *rest)
    return first.new_empty(x.shape[time], x.shape[1 - time], first.shape[2]).transpose(0, time), *state


_RECURRENT = dict.fromkeys(
    (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), _recurrent_results
)


def _as_module(function: Callable[..., Any]) -> torch.nn.Module:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    module = torch.nn.Module()
    module.forward = forward
    if isinstance(function, types.FunctionType):
        # Source lines are kept from the first frame that is named `forward` on.
        code, closure = function.__code__.replace(co_name="forward"), function.__closure__
        module.forward = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
        module.forward.__kwdefaults__ = function.__kwdefaults__
        vars(module.forward).update(vars(function))
    elif not inspect.isbuiltin(function):
        module.forward = functools.wraps(function)(forward)
    return module


def _distinct(arguments: Any) -> Any:
    seen: set[int] = set()

    def once(tensor: torch.Tensor) -> torch.Tensor:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone() if repeated else tensor

    return pytree.tree_map_only(torch.Tensor, once, arguments)
