"""Lowers a graph node by node: a rule where there is one, else a decomposition, whose nodes are lowered in turn."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from fxhlo import passes
from fxhlo.capture import graphs
from fxhlo.capture.tracing import call_key
from fxhlo.lowering.diagnostics import Diagnostic
from fxhlo.options import composites
from fxhlo.options.lowerings import Decomposition, Lowerings
from fxhlo_maps import hlo, schemas
from fxhlo_maps.calling import Rule, conform
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.hlo.builder import current
from fxhlo_maps.schemas import Op


class Walker:
    """Appends to the active builder. A node that fails is noted in `diagnostics`, and the walk goes on."""

    def __init__(self, lowerings: Lowerings) -> None:
        self.lowerings = lowerings
        self.diagnostics: list[Diagnostic] = []
        self._decomposed: dict[Any, Graph | None] = {}
        self._decomposing: list[Any] = []
        self._composing: set[Op] = set()

    def walk(self, graph: Graph, inputs: Sequence[Any], *, users: bool = True) -> Any:
        """The outputs of a prepared graph. It is the user's own, or else a decomposition of the current node."""
        values: dict[Node, Any] = {}
        for node, given in zip(graphs.placeholders(graph), inputs, strict=True):
            values[node] = conform(given, graphs.result_type(node)) if users and "val" in node.meta else given

        def value(leaf: Any) -> Any:
            return values[leaf] if isinstance(leaf, Node) else self._literal(leaf)

        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = self._literal(graphs.attribute(node))
            elif node.op == "call_function":
                args, kwargs = graphs.map_leaves(value, node.args), graphs.map_leaves(value, node.kwargs)
                values[node] = (self._users_node if users else self._node)(node, args, kwargs)
        return graphs.map_leaves(value, graph.output_node().args[0])

    def _literal(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return hlo.constant(leaf, leaf.dtype)
        if isinstance(leaf, Graph):  # the body of a composite
            return lambda *inputs: self.walk(leaf, inputs)
        return functools.partial(self._body, leaf) if isinstance(leaf, GraphModule) else leaf

    def _body(self, module: GraphModule, *inputs: Any) -> list[Any]:
        """What a control-flow rule calls to lower one of its bodies."""
        prepared = passes.prepare(module.graph, self.lowerings)
        if prepared.written:
            raise UnsupportedError("a branch or loop body writes to a tensor from outside it")
        site = current().site
        outputs = graphs.leaves(self.walk(passes.adapt(prepared.graph, self.lowerings), inputs))
        current().locate(site)
        return outputs

    def _users_node(self, node: Node, args: Any, kwargs: Any) -> Any:
        site = graphs.site_of(node)
        current().locate(site)
        try:
            return self._node(node, args, kwargs)
        except Exception as error:
            if not any(leaf is _FAILED for leaf in graphs.leaves((args, kwargs))):
                self.diagnostics.append(Diagnostic(site, error))
            return graphs.map_leaves(_stand_in, graphs.result_type(node))

    def _node(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        expected = graphs.result_type(node)
        is_number = not (expected is None or isinstance(expected, TensorType | list))
        if node.target in _DIVISIONS and is_number and sizes.is_symbolic(args[1]):
            hlo.require(sympy.Ne(args[1], 0, evaluate=False), "a Python number is divided by zero")
        # Torch gives a number's whole expression, so only a number that is read from data needs lowering.
        if is_number and (hlo.is_defined(expected) or not schemas.has_schema(node.target)):
            return expected
        return self.lower(node.target, args, kwargs, expected)

    def lower(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], expected: Any) -> Any:
        if schemas.writes(op):
            raise UnsupportedError(f"{schemas.op_name(op)} writes to an argument, and has no decomposition")
        if op in self.lowerings.composite_ops and op not in self._composing and composites.gives_tensors(expected):
            self._composing.add(op)
            try:
                return composites.around_op(op, args, kwargs, functools.partial(self.lower, op, expected=expected))
            finally:
                self._composing.remove(op)
        for candidate in self.lowerings.candidates(op):
            if isinstance(candidate, Rule):
                result = candidate(op, args, kwargs, expected)
            else:
                result = self._decompose(candidate, op, args, kwargs, expected)
            if result is None and isinstance(expected, TensorType):
                raise UnsupportedError(f"the lowering gave None, where torch gives {expected}")
            if result is not NotImplemented:
                return result
        name = schemas.op_name(op)
        raise UnsupportedError(
            f"no rule or decomposition for {name}" if self._decomposing else "no rule or decomposition"
        )

    def _decompose(self, function: Decomposition, op: Op, args: Any, kwargs: Any, expected: Any) -> Any:
        types = graphs.map_leaves(lambda leaf: leaf.type if isinstance(leaf, Value) else leaf, (args, kwargs))
        key = (function, op, call_key(types))
        # A user's decomposition may call the op that it replaces, and then gets the built-in lowering.
        mark = (function, op) if function is self.lowerings.user_decompositions.get(op) else key
        if mark in self._decomposing:
            return NotImplemented
        graph = self._decomposed[key] if key in self._decomposed else self._record(function, op, types, key)
        if graph is None:
            return NotImplemented
        self._decomposing.append(mark)
        try:
            inputs = [leaf for leaf in graphs.leaves((args, kwargs)) if isinstance(leaf, Value)]
            results = self.walk(graph, inputs, users=False)
        except Exception as error:
            error.add_note(f"met in the decomposition of {schemas.op_name(op)}")
            raise
        finally:
            self._decomposing.pop()
        return conform(results, expected)

    def _record(self, function: Decomposition, op: Op, types: Any, key: Any) -> Graph | None:
        graph = self.lowerings.tracer.record(function, *types)
        if graph is not None:
            prepared = passes.prepare(graph, self.lowerings)
            if prepared.written:
                raise UnsupportedError(f"the decomposition of {schemas.op_name(op)} writes to one of its arguments")
            graph = prepared.graph
        self.require_guards(f"assumed by the decomposition of {schemas.op_name(op)}")
        # Sizes that come from data are new each time, so a graph that has any cannot be used twice.
        if graph is None or all(map(hlo.is_defined, _sizes_in(graph))):
            self._decomposed[key] = graph
        return graph

    def require_guards(self, reason: str) -> None:
        tracer = self.lowerings.tracer
        for condition, line in tracer.decisions.taken():
            hlo.require(condition, f"{reason} ({line})" if line else reason)
        while tracer.assumed:
            hlo.require(*tracer.assumed.pop(0))
        for guard in tracer.new_guards():
            hlo.require(guard, reason)


_FAILED = object()
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


def _sizes_in(graph: Graph) -> list[Any]:
    kinds = graphs.leaves([graphs.result_type(node) for node in graph.nodes])
    return [size for kind in kinds for size in (kind.shape if isinstance(kind, TensorType) else [kind])]


def _stand_in(expected: Any) -> Any:
    """Something of the right type for a failed node, so that the nodes after it can be tried."""
    is_tensor = isinstance(expected, TensorType)
    for symbol in sizes.symbols_in(*(expected.shape if is_tensor else [expected])):
        if not hlo.is_defined(symbol):
            hlo.define(symbol, functools.partial(current().argument, hlo.SIZE_TYPE))
    if not is_tensor:
        return expected
    return current().argument(expected) if expected.dtype in hlo.DTYPES else _FAILED
