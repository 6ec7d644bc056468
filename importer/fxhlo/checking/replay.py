"""Runs a prepared graph in eager PyTorch, one node at a time, keeping only the values that are still needed."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from fxhlo import graphs, passes
from fxhlo.checking.compare import wide_dtype
from fxhlo.decompose import Lowerings
from fxhlo.graphs import leaves, map_leaves
from fxhlo_maps.hlo import TensorType, sizes

aten = torch.ops.aten

# What these mean depends on the dtype, so float64 would compute something else.
_BOUND_TO_DTYPE = {aten.view.dtype, aten.view_copy.dtype, aten.nan_to_num.default, aten.nextafter.default}
_UNINITIALIZED = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted}
_UNINITIALIZED |= {aten.new_empty, aten.new_empty_strided}

Sizes = dict[sympy.Symbol, Any]
BodyWatcher = Callable[[Graph, Sequence[Any]], None]


def packet_of(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def is_uninitialized(node: Node) -> bool:
    return packet_of(node) in _UNINITIALIZED


@dataclass
class Step:
    """One op as eager ran it."""

    node: Node
    inputs: dict[Node, Any]
    # The node's own result and, if that is several, each `getitem` of it that is used.
    results: dict[Node, Any]
    draws: bool  # random numbers

    @property
    def tensors(self) -> dict[Node, torch.Tensor]:
        return {node: value for node, value in self.results.items() if isinstance(value, torch.Tensor)}


class Replay:
    """With `wide`, every op computes in float64. Weights are widened only for the moment of their use."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Any], lowerings: Lowerings, known: Sizes, wide: bool = False
    ) -> None:
        self.graph, self.lowerings, self.wide = graph, lowerings, wide
        self.sizes = dict(known)
        self.values: dict[Node, Any] = {}
        for node, value in zip(graphs.placeholders(graph), inputs, strict=True):
            self._keep(node, value)
        # The last op that reads each node. Nodes that no output depends on are not here.
        self.last_use: dict[Node, Node] = {}
        for node in reversed(graph.nodes):
            if node.op == "output" or node in self.last_use:
                for source in node.all_input_nodes:
                    self.last_use.setdefault(source, node)
        self.output_nodes: list[Any] = [
            leaf if isinstance(leaf, Node) else None for leaf in leaves(graph.output_node().args[0])
        ]
        self._bodies: dict[GraphModule, Graph] = {}

    def steps(self) -> Iterator[Step]:
        for node in filter(self.last_use.__contains__, self.graph.nodes):
            if node.op == "get_attr":
                self.values[node] = graphs.attribute(node)
            elif node.op == "call_function" and node.target is not operator.getitem:
                inputs = {source: self.values[source] for source in node.all_input_nodes}
                before = random_states()
                results = self.items(node, self.run(node, inputs, self.wide))
                for each, value in results.items():
                    if not isinstance(value, list | tuple):
                        self._keep(each, value)
                for source in inputs:
                    if self.last_use[source] is node:
                        del self.values[source]
                yield Step(node, inputs, results, not all(map(torch.equal, before, random_states())))

    def outputs(self) -> list[Any]:
        """Call this after the last step."""
        return leaves(self._arguments(self.graph.output_node().args[0], self.values))

    def finish(self) -> list[Any]:
        for _ in self.steps():
            pass
        return self.outputs()

    def depend_on_draws(self, random: Collection[Node]) -> list[bool]:
        """Run to the end, and say of each output whether it follows from random numbers or from these inputs."""
        found = set(random)
        for step in self.steps():
            if step.draws or not found.isdisjoint(step.inputs):
                found.update(step.results)
        return [node in found for node in self.output_nodes]

    def items(self, node: Node, result: Any) -> dict[Node, Any]:
        found = {node: result}
        for user in node.users:
            if user.target is operator.getitem and user in self.last_use:
                found |= self.items(user, result[user.args[1]])
        return found

    def run(self, node: Node, inputs: Mapping[Node, Any], wide: bool, watch: BodyWatcher | None = None) -> Any:
        """One op on these inputs. `watch` is told of each call of a branch or a loop body."""
        args, kwargs = self._arguments((node.args, node.kwargs), inputs)
        if wide and node.target in _BOUND_TO_DTYPE:
            args = self._narrowed(node, inputs)
        elif wide:
            args, kwargs = map_leaves(_widened, (args, kwargs))

        def callable_body(leaf: Any) -> Any:
            return functools.partial(self._body, leaf, wide, watch) if isinstance(leaf, GraphModule) else leaf

        args = map_leaves(callable_body, args)
        if packet_of(node) is aten.view and isinstance(args[1], list | tuple):
            return args[0].reshape(args[1])  # without its in-place ops, the graph may give other strides
        result = node.target(*args, **kwargs)
        return result.zero_() if is_uninitialized(node) else result

    def _narrowed(self, node: Node, inputs: Mapping[Node, Any]) -> Any:
        traced = {source: value.to(source.meta["val"].dtype) for source, value in inputs.items()}
        return self._arguments(node.args, traced)

    def _body(self, module: GraphModule, wide: bool, watch: BodyWatcher | None, *inputs: Any) -> Any:
        if module not in self._bodies:
            self._bodies[module] = passes.prepare(module.graph, self.lowerings).graph
        graph = self._bodies[module]
        if watch:
            watch(graph, inputs)
        outputs = Replay(graph, inputs, self.lowerings, self.sizes, wide).finish()
        outputs = map_leaves(_widened, outputs) if wide else outputs
        return tuple(outputs) if isinstance(graph.output_node().args[0], list | tuple) else outputs[0]

    def _arguments(self, nest: Any, values: Mapping[Node, Any]) -> Any:
        def value(leaf: Any) -> Any:
            if isinstance(leaf, Node):
                return values[leaf]
            return sizes.substituted(leaf, self.sizes) if sizes.is_symbolic(leaf) else leaf

        return map_leaves(value, nest)

    def _keep(self, node: Node, value: Any) -> None:
        """Also learn the sizes that the value shows."""
        self.values[node] = value
        kind = graphs.result_type(node)
        for size, actual in zip(kind.shape, value.shape) if isinstance(kind, TensorType) else [(kind, value)]:
            if isinstance(size, sympy.Symbol):
                self.sizes[size] = actual
            elif sizes.is_symbolic(size) and (linear := sizes.as_linear(size)):
                self.sizes[linear.symbol] = (actual - linear.offset) // linear.scale


def _widened(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.to(wide_dtype(leaf.dtype))
    return wide_dtype(leaf) if isinstance(leaf, torch.dtype) else leaf


def random_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [])]
