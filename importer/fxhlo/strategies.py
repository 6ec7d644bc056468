"""Captures a user's model by the first strategy that can: `torch.export`, and then our own tracer."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fxhlo import python_state
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Captured, exporting, fidelity, from_graph, graphs, lazy_layers, locations
from fxhlo.capture.shape_specs import dynamic_axes, with_general_sizes, with_small_sizes_fixed
from fxhlo.options import Options
from fxhlo.python_state import others
from fxhlo.signature import objects
from fxhlo.signature.structure import as_call
from fxhlo.tracing import inspection, trace
from fxhlo.tracing.plan import Plan
from fxhlo_maps import schemas
from fxhlo_maps.errors import UnsupportedError


def capture_model(model: Any, args: Any, kwargs: Any, shapes: Any, options: Options) -> Captured:
    example = _example(model, args, kwargs)
    general = with_general_sizes(model, example, shapes)
    try:
        captured = _capture_generally(model, general, shapes, options)
    except UnsupportedError:
        if general is example:
            raise
        captured = capture_one_path(model, args, kwargs, shapes, options)
        warnings.warn(
            "the model takes no other size than 0 or 1 on a dynamic axis; it is traced for that", stacklevel=3
        )
    for name, (size, line) in captured.facts.fixed.items():
        warnings.warn(
            f"the model needs the dynamic size {name} as a Python number{f' at {line}' * bool(line)}. The module holds "
            f"only for {size}, and the program traces the model again for each other size",
            stacklevel=3,
        )
    return captured


def _capture_generally(model: Any, example: Any, shapes: Any, options: Options) -> Captured:
    with contextlib.suppress(UnsupportedError):  # our tracer says more shortly what is wrong, if anything is
        captured = None if others.current().need_our_tracer else _export(model, example, shapes)[0]
        if captured and not (_has_shapes_from_bodies(captured) or _has_sparse_tensors(captured)):
            return captured
    return _trace(model, example, shapes, options, Plan())


def _has_sparse_tensors(captured: Captured) -> bool:
    return any(getattr(node.meta.get("val"), "layout", torch.strided) != torch.strided for node in captured.graph.nodes)


def _has_shapes_from_bodies(captured: Captured) -> bool:
    """Whether a shape comes from data inside a branch. Only our tracer can measure it outside."""
    for graph in graphs.with_bodies(captured.graph):
        for branch in graph.find_nodes(op="call_function", target=schemas.higher_order("cond")):
            for body in (graphs.attribute(each).graph for each in branch.args[1:3]):
                shaped = [node for node in body.nodes if isinstance(node.meta.get("val"), torch.Tensor)]
                if graphs.symbols_of(shaped) - graphs.symbols_of(graphs.placeholders(body)):
                    return True
            if graphs.symbols_of([branch]) - graphs.symbols_of(node for node in graph.nodes if node < branch):
                return True
    return False


def capture_small_sizes(model: Any, args: Any, kwargs: Any, shapes: Any, options: Options) -> Captured:
    """With each dynamic size that is 0 or 1 in these arguments fixed."""
    example = _example(model, args, kwargs)
    if (fixed := with_small_sizes_fixed(model, example, shapes)) is shapes:
        return capture_one_path(model, args, kwargs, shapes, options)
    return _trace(model, example, fixed, options, Plan())


def capture_one_path(model: Any, args: Any, kwargs: Any, shapes: Any, options: Options) -> Captured:
    """All that the trace asks is answered as for these very arguments, and checked at each call."""
    example = _example(model, args, kwargs)
    return _trace(model, example, with_small_sizes_fixed(model, example, shapes), options, Plan(is_single=True))


def capture_known_sizes(model: Any, args: Any, kwargs: Any, shapes: Any, options: Options) -> Captured:
    """So are the sizes that come from data. Torch takes two that are broadcast for equal, though one may be 1."""
    example, plan = _example(model, args, kwargs), Plan(is_single=True, knows_sizes=True)
    return _trace(model, example, with_small_sizes_fixed(model, example, shapes), options, plan)


def exported_program(model: Any, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram:
    """Torch's own program, for tools other than ours."""
    return _export(model, _example(model, args, kwargs), shapes)[1]


def _example(model: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(model, ExportedProgram):
        raise TypeError("this is an ExportedProgram already; see fxhlo.import_program")
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"expected a torch.nn.Module or a function, not {given}")
    lazy_layers.initialise(
        model, python_state.owner_of(model), as_call(args, kwargs), lambda: python_state.unchanged(model)
    )
    example = exporting.distinct(objects.boxed(as_call(args, kwargs)))
    fidelity.refuse_subclasses(python_state.owner_of(model), example)
    return example


def _trace(model: Any, example: Any, shapes: Any, options: Options, plan: Plan) -> Captured:
    fidelity.refuse_scripted_state(owner := python_state.owner_of(model))
    captured = trace.capture(model, model, example, shapes, options, plan)
    captured.model = model if owner is None else owner
    return captured


def _export(model: Any, example: Any, shapes: Any) -> tuple[Captured, ExportedProgram]:
    """As often as the model's Python state needs. Also gives torch's own program of the last trace."""
    owner, programs = python_state.owner_of(model), []
    fidelity.refuse_what_export_loses(owner)

    def once(around: Callable[..., Any]) -> Captured:
        def with_objects(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            return around(functools.partial(objects.call, call), args, kwargs)

        module = model if model is owner else exporting.as_module(model, owner)
        captured, exported = exporting.export(module, example[0], example[1], shapes, with_objects)
        programs.append(exported)
        return captured

    def repeatedly(module: torch.nn.Module, args: Any, shapes: Any) -> Captured:
        return exporting.export(module, args, {}, shapes, locations.run)[0]

    route = python_state.Route(once, repeatedly, functools.partial(objects.call, model))
    with internals.one_trace_at_a_time(), inspection.with_eagers_types(trace.functions_of(model)):
        captured = python_state.capture(model, example, route)
    if owner is not None and owner is not model:
        exporting.name_from_owner(captured)
    captured.model = model if owner is None else owner
    return captured, programs[-1]


def capture_graph(graph_module: GraphModule, example_args: Any, options: Options) -> Captured:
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
    return capture_model(graph_module, example_args, None, shapes, options)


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
