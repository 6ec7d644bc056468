"""The three ways in."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fxhlo import capture, graphs
from fxhlo import torch_internals as internals
from fxhlo.exporting import capture_model
from fxhlo.lower import lower
from fxhlo.options import Options
from fxhlo.program import Program
from fxhlo.shape_specs import dynamic_axes
from fxhlo.structure import as_call
from fxhlo.torch_internals import pytree
from fxhlo_maps import schemas


def export(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Program:
    """Capture a module or a function with `torch.export`, then import it.

    `dynamic_shapes` is torch's, and also takes a plain name for an axis, as in `{0: "batch"}`.
    """
    settings = Options(**options)
    return import_captured(capture_model(model, args, kwargs, dynamic_shapes), settings)


def import_program(exported_program: ExportedProgram, **options: Any) -> Program:
    """Import a program from `torch.export.export` or `torch.export.load`. It is left as it was."""
    if not isinstance(exported_program, ExportedProgram):
        raise TypeError(f"expected an ExportedProgram, not a {type(exported_program).__name__}; see fxhlo.export")
    return import_captured(capture.from_exported(exported_program), Options(**options))


def import_graph(graph_module: GraphModule, example_args: Sequence[Any], **options: Any) -> Program:
    """Import a graph from `make_fx`, Dynamo or `symbolic_trace`. Axes that it holds as symbols stay dynamic."""
    if not isinstance(graph_module, GraphModule):
        raise TypeError(f"expected a GraphModule, not a {type(graph_module).__name__}; see fxhlo.export")
    settings = Options(**options)
    example_args = as_call(example_args, None)[0]
    inputs, (examples, tree) = graphs.placeholders(graph_module.graph), pytree.tree_flatten(example_args)
    traced = [node.meta.get("val", node.meta.get("example_value")) for node in inputs]
    fits = len(traced) == len(examples) and all(map(_fits, traced, examples))
    if fits and all(map(_is_typed_aten, graph_module.graph.nodes)):
        return import_captured(capture.from_graph(graph_module, example_args), settings)
    # Export supplies what is missing: the ATen ops behind torch functions, and the type of every node.
    shapes = tree.unflatten(map(dynamic_axes, traced)) if fits else None
    shapes = shapes if any(pytree.tree_leaves(shapes)) else None
    example_args = pytree.tree_map(internals.example_value, example_args)
    return import_captured(capture_model(graph_module, example_args, None, shapes), settings)


def import_captured(captured: capture.Captured, options: Options) -> Program:
    return Program(lower(captured, options), options.placement)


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
