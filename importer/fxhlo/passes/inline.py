"""Splices in what has no meaning node by node: regions such as autocast's, and ops with hidden writes."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fxhlo.adapters import tracing
from fxhlo.adapters.torch_internals import example_value
from fxhlo.capture.graphs import Rewriter, attribute, leaves, map_leaves, placeholders
from fxhlo.capture.tracing import argument_types
from fxhlo.options.lowerings import Lowerings
from fxhlo_maps import schemas
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType

_VMAP_DEPTH = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}
_FUNCTIONALISED = ("auto_functionalized", "auto_functionalized_v2")
_REGIONS = {
    *("wrap_with_set_grad_enabled", "wrap_with_autocast", "hints_wrapper", "invoke_subgraph"),
    *("lazy_load_decompositions", *_VMAP_DEPTH, *_FUNCTIONALISED),
}


def _name(node: Node) -> str:
    return "" if schemas.has_schema(node.target) else getattr(node.target, "__name__", "")


class Inliner(Rewriter):
    def __init__(self, lowerings: Lowerings) -> None:
        super().__init__()
        self.lowerings = lowerings
        self.autocast: Any = None
        # A user's decomposition may call the op that it replaces, and then gets the built-in lowering.
        self.replacing: list[schemas.Op] = []

    def concerns(self, node: Node) -> bool:
        return _name(node) in _REGIONS or self._writes_on_the_side(node)

    def _writes_on_the_side(self, node: Node) -> bool:
        op = node.target
        if schemas.writes(op):
            is_users = op in self.lowerings.user_decompositions and op not in self.replacing
            return is_users or schemas.functional_form(op) is None
        return schemas.updates_statistics(op, node.args, node.kwargs)

    def run(self, graph: Graph) -> Graph:
        self.graph.output(self._splice(graph, [self.placeholder(node) for node in placeholders(graph)]))
        return self.graph

    def _splice(self, graph: Graph, inputs: Sequence[Any], origin: Node | None = None) -> Any:
        """Copy a graph's nodes. Those of a recorded graph all stand for `origin`."""
        copies: dict[Node, Any] = dict(zip(placeholders(graph), inputs, strict=True))

        def copied(nest: Any) -> Any:
            return map_leaves(lambda leaf: copies[leaf] if isinstance(leaf, Node) else leaf, nest)

        nodes = iter(graph.nodes)
        for node in nodes:
            if node.op == "get_attr":
                copies[node] = attribute(node)
            elif _name(node) == "_vmap_increment_nesting":
                copies |= self._vmap([node, *_until_vmap_ends(nodes)], copies)
            elif node.op == "call_function":
                copies[node] = self._node(node, copied(node.args), copied(node.kwargs), origin)
        return copied(graph.output_node().args[0])

    def _node(self, node: Node, args: Any, kwargs: Any, origin: Node | None) -> Any:
        op, name, like = node.target, _name(node), origin or node
        if op is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]
        if name == "lazy_load_decompositions":
            return None
        if name == "wrap_with_set_grad_enabled":
            return self._splice(args[1].graph, args[2:])
        if name == "wrap_with_autocast":
            return self._autocast_region(*args)
        if name == "hints_wrapper":
            return self._splice(args[0].graph, args[1])
        if name == "invoke_subgraph":
            return self._splice(args[0].graph, args[2:])
        if name in _FUNCTIONALISED:
            return self._on_copies(name, args[0], kwargs, like)
        may_cast = self.autocast and origin is None and schemas.has_schema(op) and not schemas.returns_view(op)
        if may_cast and (recorded := self._with_casts(op, args, kwargs)):
            return self._splice(recorded, _tensors((args, kwargs)), like)
        if self._writes_on_the_side(node):
            types, keyword_types = argument_types((args, kwargs))
            if recorded := self.lowerings.decomposed(op, types, keyword_types, users=op not in self.replacing):
                self.replacing.append(op)
                results = self._splice(recorded, _tensors((args, kwargs)), like)
                self.replacing.pop()
                return results
        return self.call(op, args, kwargs, like, val=node.meta.get("val"))

    def _on_copies(self, name: str, op: schemas.Op, kwargs: Any, origin: Node) -> Any:
        """A custom op that writes, as torch wraps it. What it writes to may be given by strides into another tensor."""
        bases = [base.meta["val"] for base in kwargs.get("_all_bases", ())]
        orders = [*map(_outermost_first, bases)]
        if any(key.endswith("_storage_offset") for key in kwargs) and not all(map(_is_packed, bases, orders)):
            raise UnsupportedError(f"{op} writes to a view of a tensor that is itself part of a larger one")

        def call(**given: Any) -> Any:
            copies = [
                torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)
                for x, order in zip(given.get("_all_bases", ()), orders)
            ]
            return tracing.call_functionalised(name, op, given, copies)

        recorded = self.lowerings.tracer.record(call, (), argument_types(kwargs))
        return self._splice(recorded, _tensors(kwargs), origin)

    def _autocast_region(self, device: str, dtype: Any, enabled: bool, _: Any, body: Any, *inputs: Any) -> Any:
        outer = self.autocast
        if enabled:
            self.autocast = torch.autocast(device, dtype, cache_enabled=False)
        elif outer and outer.device == device:
            self.autocast = None
        results = self._splice(body.graph, inputs)
        self.autocast = outer
        return results

    def _with_casts(self, op: schemas.Op, args: Any, kwargs: Any) -> Graph | None:
        """The op as autocast runs it, if autocast adds any cast."""
        if not any(tensor.meta["val"].is_floating_point() for tensor in _tensors((args, kwargs))):
            return None
        recorded = self.lowerings.tracer.record(op, argument_types(args), argument_types(kwargs), self.autocast)
        casts = recorded and recorded.find_nodes(op="call_function", target=torch.ops.aten._to_copy.default)
        return recorded if casts else None

    def _vmap(self, span: list[Node], copies: dict[Node, Any]) -> dict[Node, Any]:
        """Run the nodes of a `vmap` for real, which turns them into ops on whole batches."""
        inside = set(span)
        inputs = list({source: None for node in span for source in node.all_input_nodes if source not in inside})
        attributes = {source: attribute(source) for source in inputs if source.op == "get_attr"}
        inputs = [source for source in inputs if source not in attributes]
        outputs = [node for node in span if not inside.issuperset(node.users)]

        def replay(*values: Any) -> list[Any]:
            known = attributes | dict(zip(inputs, values))
            with tracing.leaving_transforms():
                for node in span:
                    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
                    known[node] = attribute(node) if node.op == "get_attr" else node.target(*args, **kwargs)
            return [known[node] for node in outputs]

        recorded = self.lowerings.tracer.record(replay, argument_types(inputs), {})
        origin = next(node for node in span if schemas.has_schema(node.target) or node in outputs)
        return dict(zip(outputs, self._splice(recorded, [copies[node] for node in _tensors(inputs)], origin)))


def _outermost_first(x: torch.Tensor) -> list[int]:
    return sorted(range(x.dim()), key=lambda axis: -example_value(x.stride(axis)))


def _is_packed(x: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether its elements fill its memory from the start, with the axes in this order."""
    sizes = [example_value(x.shape[axis]) for axis in order]
    steps = (
        example_value(x.stride(axis)) == math.prod(sizes[at + 1 :]) or sizes[at] == 1 for at, axis in enumerate(order)
    )
    return example_value(x.storage_offset()) == 0 and all(steps)


def _until_vmap_ends(nodes: Iterator[Node]) -> Iterator[Node]:
    depth = 1
    for node in nodes:
        yield node
        depth += _VMAP_DEPTH.get(_name(node), 0)
        if depth == 0:
            return


def _tensors(nest: Any) -> list[Node]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Node) and isinstance(argument_types(leaf), TensorType)]
