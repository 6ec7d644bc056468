"""Calls `torch.export` on a user's model."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.traceback import preserve_node_meta

from fxhlo import capture
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import fidelity, graphs, locations, results
from fxhlo.capture.decisions import Decisions
from fxhlo.capture.shape_specs import ShapeSpecs, idle_module, naming_keywords
from fxhlo_maps import schemas
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes

_OWNER = "owner"  # the name, in the module that is exported, of the module whose method it calls


def capture_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> capture.Captured:
    """The inputs of a call, with the names and symbols that an export would give them. Nothing is called."""
    idle = idle_module(function)
    args, kwargs = distinct((tuple(args), dict(kwargs)))
    captured = export(idle, args, kwargs, dynamic_shapes, locations.run)[0]
    captured.facts.may_be_fixed = any(dim is torch.export.Dim.AUTO for dim in graphs.leaves(dynamic_shapes))
    return captured


def export(
    module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any, around: Callable[..., Any]
) -> tuple[capture.Captured, ExportedProgram]:
    def traced_call(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # The tracer and its fake mode exist only once the export has begun.
        locations.record_lines()
        internals.stop_recording_assignments()
        envs.append(internals.current_shape_env())
        with (
            internals.sparing_real_tensors(),
            internals.remembering_results(),
            fidelity.as_in_eager(),
            fidelity.stopping_export(),
            decisions.watching(envs[-1]),
        ):
            return around(call, args, kwargs)

    specs, decisions, envs = None, Decisions(), list[Any]()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(internals.exporting_quietly())
            stack.enter_context(internals.without_generated_code())
            stack.enter_context(internals.around_call(module, traced_call))
            stack.enter_context(preserve_node_meta())  # which carries the lines of a body over from Dynamo
            stack.enter_context(internals.shapes_from(results.RECURRENT))
            if shapes and isinstance(shapes, dict | list | tuple):
                specs = ShapeSpecs(module, args, kwargs, shapes)
                stack.enter_context(naming_keywords(module, kwargs))
            exported = torch.export.export(module, args, kwargs, dynamic_shapes=specs.for_torch() if specs else shapes)
    except Exception as error:
        raise UnsupportedError(f"torch.export cannot capture the model: {type(error).__name__}: {error}") from error
    _erase_failed_ops(exported.graph)
    locations.name_modules_in_bodies(exported.graph_module, module)
    captured = capture.from_exported(exported)
    captured.facts.decisions, captured.shows_contiguous = decisions.taken(), True
    captured.facts.layouts = decisions.layouts()
    if decisions.guard_lines:
        guards = internals.traced_guards(envs[-1])
        captured.facts.lines = {guards[number]: line for number, line in reversed(decisions.guard_lines.items())}
    inputs = [graphs.type_of(source.example) for source in captured.sources if source.is_input]
    for (index, axis), name in specs.axis_names().items() if specs else ():
        size = inputs[index] if axis is None else inputs[index].shape[axis]
        if (linear := sizes.as_linear(size)) and size == linear.symbol:
            captured.facts.names.setdefault(size, name)
    return captured, exported


def _erase_failed_ops(graph: torch.fx.Graph) -> None:
    """Torch records an op before it runs it, and the model may have caught its error."""
    for node in [node for node in graph.nodes if node.meta.get("val") is None and not node.users]:
        if schemas.has_schema(node.target) and schemas.returns_view(node.target):
            graph.erase_node(node)


def name_from_owner(captured: capture.Captured) -> None:
    """Weights and modules get the names that they have in the module whose method was exported."""

    def inner(name: str) -> str:
        return "" if name == _OWNER else name.removeprefix(f"{_OWNER}.")

    captured.sources = [each if each.is_input else each._replace(name=inner(each.name)) for each in captured.sources]
    for body in graphs.with_bodies(captured.graph):
        for node in body.nodes:
            if calls := node.meta.get("nn_module_stack"):
                node.meta["nn_module_stack"] = {key: (inner(path), kind) for key, (path, kind) in calls.items()}


def as_module(function: Callable[..., Any], owner: torch.nn.Module | None) -> torch.nn.Module:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    module = torch.nn.Module()
    module.forward = forward
    module.add_module(_OWNER, owner)
    if isinstance(function, types.FunctionType):
        # Source lines are kept from the first frame that is named `forward` on.
        code, closure = function.__code__.replace(co_name="forward"), function.__closure__
        module.forward = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
        module.forward.__kwdefaults__ = function.__kwdefaults__
        vars(module.forward).update(vars(function))
    elif not inspect.isbuiltin(function):
        module.forward = functools.wraps(function)(forward)
    return module


def distinct(arguments: Any) -> Any:
    """Export takes one tensor given twice for one input, and the program would then ignore the other."""
    seen: set[int] = set()

    def once(tensor: torch.Tensor) -> torch.Tensor:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone() if repeated else tensor

    return pytree.tree_map_only(torch.Tensor, once, arguments)
