"""Imports several methods of one model as modules in which one name means one tensor, so that they share a store."""

import functools
import itertools
import operator
import types
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from fxhlo.adapters.storage import storage_identity
from fxhlo.capture import Captured, Source, graphs
from fxhlo.capture.tied_weights import extent, refuse_overlapping_state
from fxhlo.lowering import Lowered
from fxhlo.options import Options
from fxhlo.pipeline import import_captured
from fxhlo.python_state.others import Others, beside
from fxhlo.python_state.snapshot import Snapshot, is_dense
from fxhlo.signature import Role
from fxhlo.strategies import capture_model
from fxhlo_maps.errors import UnsupportedError


class Method(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    dynamic_shapes: Any = None


def method_of(model: torch.nn.Module, name: str) -> Callable[..., Any]:
    """A method, a submodule or a submodule's method, bound to the model, which then names the weights."""
    try:
        found = operator.attrgetter(name)(model)
    except AttributeError:
        raise ValueError(f"{type(model).__name__} has no method or submodule {name}") from None
    if isinstance(found, torch.nn.Module):
        return _bound(model, name, type(found).forward)
    if not isinstance(found, types.MethodType):
        raise ValueError(f"{name} is a {type(found).__name__}, not a method or a submodule")
    return _bound(model, "__call__" if name == "forward" else name, found.__func__)  # `__call__` runs the hooks


def _bound(model: torch.nn.Module, path: str, like: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(like)
    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        shared = _sharers(self)
        outputs = operator.attrgetter(path)(self)(*args, **kwargs)
        if aliases := _sharers(self) - shared:
            raise UnsupportedError(f"it leaves {min(aliases)} in another tensor's memory; assign a clone")
        return outputs

    return types.MethodType(call, model)


def _sharers(model: torch.nn.Module) -> set[str]:
    """A write to one of these buffers reaches another, which it would not in a module."""
    owners = {name: storage_identity(x) for name, x in model.named_buffers(remove_duplicate=False) if is_dense(x)}
    counts = Counter(owners.values())
    return {name for name, memory in owners.items() if counts[memory] > 1}


def import_methods(model: torch.nn.Module, methods: Mapping[str, Method], options: Options) -> dict[str, Lowered]:
    registered = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    slots = Snapshot(model).slots
    held: dict[str, torch.dtype] = {}
    while True:
        with warnings.catch_warnings(action="ignore" if held else None), beside(Others(held)):
            captured = {name: capture_method(name, method, options) for name, method in methods.items()}
        modules = lower_together(model, captured, options)
        state = _state_of(modules.values())
        writers = [name for name in methods if captured[name].assigns]
        # A flag may decide only what another method assigns, for a third to read, which no pair would show.
        state |= {name: x for each in captured.values() for name, x in each.assigned_numbers.items() if name in slots}
        for reader, writer in itertools.product(methods, writers):
            if reader != writer:
                state |= _state_of_pair(model, {name: methods[name] for name in (reader, writer)}, held, options)
        # A trace of one method takes for a constant whatever else it only reads, and drops what it only assigns.
        found = {name: dtype for name, dtype in state.items() if name not in registered and name not in held}
        if len(methods) == 1 or not found:
            return modules
        if late := found.keys() - slots.keys():
            raise UnsupportedError(
                f"methods share only state that the model holds at import, and it lacks {min(late)}. If that starts "
                "as None, call the method that sets it first; if it is a class's attribute, set it in __init__"
            )
        held |= found  # which may open paths that assign more


def capture_method(name: str, method: Method, options: Options) -> Captured:
    try:
        return capture_model(*method, options)
    except UnsupportedError as error:
        error.args = (f"{name}: {error}",)
        raise


def _state_of(modules: Collection[Lowered]) -> dict[str, torch.dtype]:
    return {
        slot.name: slot.model_dtype
        for each in modules
        for slot in each.signature.stored
        if slot.is_weight and slot.name in each.signature.state
    }


def _state_of_pair(
    model: torch.nn.Module, pair: Mapping[str, Method], held: Mapping[str, torch.dtype], options: Options
) -> dict[str, torch.dtype]:
    """What the second method assigns and the first reads is state of a call that runs them in this order."""
    both = functools.partial(types.MethodType(_in_turn, model), [method.function for method in pair.values()])
    calls, name = [(method.args, method.kwargs) for method in pair.values()], " and then ".join(pair)
    with warnings.catch_warnings(action="ignore"), beside(Others(held)):
        captured = capture_method(name, Method(both, (calls,), {}), options)
    return _state_of(lower_together(model, {name: captured}, options).values())


def _in_turn(model: torch.nn.Module, functions: Sequence[Callable[..., Any]], calls: Sequence[Any]) -> list[Any]:
    return [function(*args, **kwargs) for function, (args, kwargs) in zip(functions, calls)]


def lower_together(model: Any, captured: Mapping[str, Captured], options: Options) -> dict[str, Lowered]:
    captured = _named_alike(model, captured)
    modules = {name: import_captured(each, options).lowered for name, each in captured.items()}
    state = _state_of(modules.values())
    sources = [source for each in captured.values() for source in each.sources if not source.is_input]
    held = [*{extent(each.example): each for each in reversed(sources) if is_dense(each.example)}.values()]
    refuse_overlapping_state(held, [index for index, source in enumerate(held) if source.name in state])
    for name, lowered in modules.items():
        taken = {slot.name for slot in lowered.signature.stored}
        if baked := state.keys() & lowered.weights.tensors.keys() - taken - lowered.weights.unread:
            modules[name] = import_captured(_passing_on(captured[name], baked), options).lowered
    return modules


def _named_alike(model: Any, captured: Mapping[str, Captured]) -> dict[str, Captured]:
    """Each trace numbers its own constants, and may reach a tensor by a path of its own."""
    paths = {extent(slot.value): name for name, slot in reversed(Snapshot(model).slots.items()) if is_dense(slot.value)}
    registered = {
        extent(source.example): source.name
        for each in reversed([*captured.values()])
        for source in reversed(each.sources)
        if source.role in (Role.PARAMETER, Role.BUFFER) and is_dense(source.example)
    }
    names = paths | registered

    def renamed(method: str, sources: Sequence[Source]) -> list[Source]:
        seen, result = set(), []
        for source in sources:
            if not source.is_input and is_dense(source.example) and (key := extent(source.example)) not in seen:
                seen.add(key)  # a later source with this memory is merged into this one
                is_named = source.role is not Role.CONSTANT and key not in paths  # as a number that is carried
                source = source if is_named else source._replace(name=names.get(key, f"{source.name}@{method}"))
            result.append(source)
        return result

    return {name: replace(each, sources=renamed(name, each.sources)) for name, each in captured.items()}


def _passing_on(captured: Captured, names: Collection[str]) -> Captured:
    """With an update of each of these to itself, which keeps its value out of the module."""
    kept = [index for index, source in enumerate(captured.sources) if source.name in names and not source.is_input]
    graph = Graph(captured.graph.owning_module)
    outputs = graphs.leaves(graph.graph_copy(captured.graph, {}))
    graph.output([*outputs, *(graphs.placeholders(graph)[index] for index in kept)])
    return replace(captured, graph=graph, updated=[*captured.updated, *kept])
