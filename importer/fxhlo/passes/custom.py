"""Runs a target's graph passes, and keeps every node's metadata true across them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from fxhlo.adapters import torch_internals as internals
from fxhlo.capture.graphs import ORIGINAL_OP, attribute, leaves, map_leaves, placeholders, result_type, site_of
from fxhlo.capture.tracing import Tracer, argument_types, call_key
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType

_PLACE = ("nn_module_stack", "stack_trace")
BORROWED_PLACE = "fxhlo_borrowed_place"


def run_pass(function: Callable[[Graph], Graph | None], graph: Graph, tracer: Tracer) -> Graph:
    """The graph must be the importer's own copy."""
    name = getattr(function, "__name__", repr(function))
    interface, owner = [dict(node.meta) for node in placeholders(graph)], graph.owning_module
    results = _result_types(graph)
    known = {node.name: (node.target, dict(node.meta), _call(node)) for node in graph.nodes}

    given = function(graph)
    if not isinstance(given, Graph | None):
        raise TypeError(f"the pass {name} must return a torch.fx.Graph or None, not a {type(given).__name__}")
    graph = given or graph
    graph.owning_module = graph.owning_module or owner
    if len(placeholders(graph)) != len(interface):
        raise UnsupportedError(f"the pass {name} added or removed an input of the program")
    for node, meta in zip(placeholders(graph), interface):
        node.meta = meta | node.meta | {key: meta[key] for key in ("val",) if key in meta}

    calls = [node for node in graph.nodes if node.op == "call_function"]
    for node in graph.nodes:
        if node.op != "placeholder":
            node.args, node.kwargs = map_leaves(internals.expression, (node.args, node.kwargs))
    for node in calls:
        if node.name in known:
            target, meta, _ = known[node.name]
            node.meta = {ORIGINAL_OP: target} | meta | node.meta
    for node in [*reversed(calls), *calls]:
        _place_near_neighbour(node)
    for node in calls:
        if node.name not in known or _call(node) != known[node.name][2]:
            _work_out_result(node, tracer, name)
    if _result_types(graph) != results:
        raise UnsupportedError(f"the pass {name} changed the number, the shapes or the dtypes of the program's results")
    return graph


def _call(node: Node) -> Any:
    """What the node's result depends on."""

    def described(leaf: Any) -> Any:
        return result_type(leaf) if isinstance(leaf, Node) else leaf

    return node.target, call_key(map_leaves(described, (node.args, node.kwargs)))


def _result_types(graph: Graph) -> list[Any]:
    """Sizes are left out where they are symbolic: an equal size may have been written another way."""
    kinds = [result_type(leaf) if isinstance(leaf, Node) else None for leaf in leaves(graph.output_node().args)]
    return [kind.mlir() if isinstance(kind, TensorType) else None for kind in kinds]


def _place_near_neighbour(node: Node) -> None:
    """A new node gets the module and the source line of what it feeds, or else of what feeds it."""
    if not any(key in node.meta for key in _PLACE):
        neighbours = (each for each in (*node.users, *node.all_input_nodes) if each.op == "call_function")
        meta: dict[str, Any] = next((each.meta for each in neighbours if any(key in each.meta for key in _PLACE)), {})
        node.meta |= {key: meta[key] for key in _PLACE if key in meta} | {BORROWED_PLACE: True}


def _work_out_result(node: Node, tracer: Tracer, name: str) -> None:
    def as_type(leaf: Any) -> Any:
        leaf = attribute(leaf) if isinstance(leaf, Node) and leaf.op == "get_attr" else leaf
        return argument_types(leaf)

    args, kwargs = map_leaves(as_type, (node.args, node.kwargs))
    if any(isinstance(leaf, torch.fx.GraphModule) for leaf in leaves(args)) and "val" in node.meta:
        return  # control flow gives what its bodies give
    try:
        node.meta["val"] = tracer.result(node.target, args, kwargs)
    except Exception as error:
        site = site_of(node)
        raise UnsupportedError(
            f"after the pass {name}, the node {node.name} ({site.op}) is not valid: {error}"
        ) from error
