"""Exports a user's model, as often as its Python state needs."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fxhlo import python_state
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Captured, exporting, fidelity, from_graph, graphs, locations
from fxhlo.capture.shape_specs import dynamic_axes
from fxhlo.signature.structure import as_call
from fxhlo_maps import schemas


def capture_model(model: Any, args: Any, kwargs: Any, shapes: Any) -> tuple[Captured, ExportedProgram]:
    """Also gives torch's own program of the last trace."""
    if isinstance(model, ExportedProgram):
        raise TypeError("this is an ExportedProgram already; see fxhlo.import_program")
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"expected a torch.nn.Module or a function, not {given}")
    owner = python_state.owner_of(model)
    args, kwargs = exporting.distinct(as_call(args, kwargs))
    fidelity.refuse_subclasses(owner, (args, kwargs))
    programs = []

    def trace(around: Callable[..., Any]) -> Captured:
        captured, exported = exporting.export(
            model if model is owner else exporting.as_module(model, owner), args, kwargs, shapes, around
        )
        programs.append(exported)
        return captured

    def record(module: torch.nn.Module, args: Any, shapes: Any) -> Captured:
        return exporting.export(module, args, {}, shapes, locations.run)[0]

    captured = python_state.capture(model, (args, kwargs), python_state.Route(trace, record, model))
    if owner is not None and owner is not model:
        exporting.name_from_owner(captured)
    captured.model = model if owner is None else owner
    return captured, programs[-1]


def capture_graph(graph_module: GraphModule, example_args: Any) -> Captured:
    example_args = as_call(example_args, None)[0]
    inputs, (examples, tree) = graphs.placeholders(graph_module.graph), pytree.tree_flatten(example_args)
    traced = [node.meta.get("val", node.meta.get("example_value")) for node in inputs]
    fits = len(traced) == len(examples) and all(map(_fits, traced, examples))
    if fits and all(map(_is_typed_aten, graph_module.graph.nodes)):
        return from_graph(graph_module, example_args)
    # Export supplies what is missing: the ATen ops behind torch functions, and the type of every node.
    shapes = tree.unflatten(map(dynamic_axes, traced)) if fits else None
    shapes = shapes if any(pytree.tree_leaves(shapes)) else None
    example_args = pytree.tree_map(internals.example_value, example_args)
    return capture_model(graph_module, example_args, None, shapes)[0]


def _is_typed_aten(node: Node) -> bool:
    if node.op != "call_function":
        return node.op in ("placeholder", "get_attr", "output")
    result = node.meta.get("val")
    is_op = schemas.has_schema(node.target) or node.target is operator.getitem or hasattr(node.target, "py_kernels")
    return isinstance(result, internals.SYMBOLIC) or (is_op and (result is not None or not node.users))


def _fits(traced: Any, example: Any) -> bool:
    """Whether what a placeholder remembers of its input is true of this example."""
    if not isinstance(example, torch.Tensor):
        return isinstance(traced, torch.SymInt) or (not isinstance(traced, torch.Tensor) and traced == example)
    if not isinstance(traced, torch.Tensor) or (traced.dtype, traced.dim()) != (example.dtype, example.dim()):
        return False
    pairs = zip(graphs.type_of(traced).shape, example.shape)
    return all(size == internals.example_value(actual) for size, actual in pairs if isinstance(size, int))
