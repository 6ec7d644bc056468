"""Cuts a model into cases, at its ops or at its layers."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxhlo import python_state, submodules
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Source, graphs
from fxhlo.checking import eager, kinds
from fxhlo.checking.compare import type_text
from fxhlo.checking.probes import Bench, Probe
from fxhlo.checking.trial import Subject, Trial
from fxhlo.options import Options
from fxhlo.pipeline import import_captured
from fxhlo.runtime import Runtime
from fxhlo.signature import objects
from fxhlo.strategies import capture_model
from fxhlo.transforms import large_constants, serializing
from fxhlo_maps import schemas
from fxhlo_maps.errors import InputError, UnsupportedError
from fxhlo_tools.model import Model


class Example(NamedTuple):
    """A program, a call of it and eager's outputs."""

    runtime: Runtime
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    expected: Any


class Recipe(NamedTuple):
    """The work is put off, so that one case at a time is in memory."""

    op: str
    make: Callable[[], Iterable[Example]]
    module: str = ""
    source: str = ""


def imported(function: Any, args: Any, kwargs: Any, options: Options) -> Runtime:
    runtime = import_captured(capture_model(function, args, kwargs, None, options), options)
    try:
        runtime.arguments(args, kwargs)
    except InputError as error:  # every back end would be blamed for it
        raise UnsupportedError(f"the program refuses its own example: {error}") from error
    return runtime


def by_op(model: Model, options: Options) -> list[Recipe]:
    """One for each distinct op, shapes and arguments."""
    # An op that the op set cannot express costs only its own case.
    runtime = import_captured(model.captured(options), replace(options, ops=None))
    inputs = runtime.bind(*eager.arguments((model.args, model.kwargs))).inputs

    def given(source: Source) -> Any:
        return inputs.get(source.name, source.example) if source.is_input else source.example

    with torch.no_grad():
        bench = Trial(Subject(runtime.lowered, options), given, {}, draws=runtime.signature.draws).bench
    alike: dict[Any, list[Node]] = defaultdict(list)
    for node in bench.outline:
        alike[kinds.form_of(node)].append(node)
    # A node whose result is saturated would pass with many a wrong kernel.
    nodes = [min(group, key=bench.reference.saturated.__contains__) for group in alike.values()]
    return [
        Recipe(_name_of(node), functools.partial(_of_node, bench, node), site.module, site.brief_source)
        for node, site in zip(nodes, map(graphs.site_of, nodes))
    ]


def _name_of(node: Node) -> str:
    """A pass may have taken the user's op apart, as it does a batch norm in training."""
    own, users = schemas.op_name(node.target), graphs.site_of(node).op
    return users if own.replace("_", "") == users.replace("_", "") else f"{own} in {users}"


def _of_node(bench: Bench, node: Node) -> Iterator[Example]:
    probe, results = Probe((node,)), bench.results([node])
    with torch.no_grad():
        runtime, arguments = bench.program(probe, results, bench.given(probe))
        expected = list(bench.reference.values(results).values())
    yield Example(runtime, arguments, {}, expected)


def by_module(model: Model, options: Options) -> list[Recipe]:
    """One for each distinct layer, the inner ones first. The whole model comes last, for the ops between them."""
    whole = submodules.with_layers(model.module)
    owner = python_state.owner_of(whole)
    named = owner.named_modules() if owner is not None else ()
    layers = {path: each for path, each in named if path and not isinstance(each, torch.jit.ScriptModule)}
    visits: dict[Any, submodules.Visit] = {}
    for visit in submodules.visits(whole, (model.args, model.kwargs), layers):
        visits.setdefault((visit.path, _form(visit.call)), visit)
    seen: set[bytes] = set()
    recipes = [
        Recipe(type(visit.module).__name__, functools.partial(_of_layer, visit, options, seen), visit.path)
        for visit in visits.values()
    ]
    name = getattr(model.module, "__name__", type(model.module).__name__)
    return [*recipes, Recipe(name, functools.partial(_of_model, model, whole, options))]


def _form(call: Any) -> str:
    leaves = pytree.tree_leaves(objects.boxed(call))
    return repr([type_text(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])


def _of_layer(visit: submodules.Visit, options: Options, seen: set[bytes]) -> Iterator[Example]:
    """Layers of one class can differ in any setting, so only their modules tell which are alike."""
    visit = submodules.alone(visit)
    args, kwargs = visit.call
    runtime = imported(visit.module, args, kwargs, options)
    digest = hashlib.sha256(serializing.portable(large_constants.dumped(runtime.lowered))).digest()
    if digest not in seen and runtime.signature.results:
        seen.add(digest)
        yield Example(runtime, args, kwargs, visit.outputs)


def _of_model(model: Model, function: Any, options: Options) -> Iterator[Example]:
    with submodules.undone(function):
        args, kwargs = eager.arguments((model.args, model.kwargs))
        expected = eager.cloned(objects.boxed(function(*args, **kwargs)))
    yield Example(import_captured(model.captured(options), options), model.args, model.kwargs, expected)
