"""One call of a graph in eager: its ops in order, and the value of any of them."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxhlo.capture import graphs
from fxhlo.checking import kinds
from fxhlo.checking.replay import Eager, Replay, Sizes, Step, outputs_of
from fxhlo.checking.rounding import Expectation
from fxhlo_maps.hlo import sizes

KEPT_BYTES = 2**29  # of values between the inputs and the outputs. Others are computed again when they are needed.


class Reference:
    def __init__(self, eager: Eager, graph: Graph, inputs: Sequence[Any], known: Sizes) -> None:
        self.eager, self.graph, self.output_nodes = eager, graph, outputs_of(graph)
        self.inputs = dict(zip(graphs.placeholders(graph), inputs, strict=True))
        self._kept, room = dict(self.inputs), KEPT_BYTES
        self._ahead: dict[Node, Any] = {}
        # The ops that give tensors, with tensors that have no values.
        self.outline: dict[Node, Step] = {}
        self.saturated: set[Node] = set()  # the ops whose results tell nothing of their inputs
        replay = Replay(eager, self.inputs, [*self.output_nodes, *_measuring_nodes(graph)], known)
        replay.learn_sizes()
        for step in replay.steps():
            room -= step.nbytes
            self._kept |= {
                node: x
                for node, x in step.results.items()
                if (room >= 0 and node in step.tensors) or not _holds_tensors(x)
            }
            if not all(map(is_telling, step.tensors.values())) and any(map(_varies, step.inputs.values())):
                self.saturated.add(step.node)
            if step.tensors:
                inputs_alone = {node: x if node.op == "get_attr" else _hollow(x) for node, x in step.inputs.items()}
                self.outline[step.node] = replace(step, inputs=inputs_alone, results=_hollow(step.results))
        self.sizes, self.outputs = replay.sizes, replay.outputs()[: len(self.output_nodes)]

    def values(self, nodes: Iterable[Node]) -> dict[Node, Any]:
        wanted = list(dict.fromkeys(nodes))
        return dict(zip(wanted, Replay(self.eager, ChainMap(self._kept, self._ahead), wanted, self.sizes).finish()))

    def steps(self, nodes: Sequence[Node]) -> list[Step]:
        """With their values."""
        hollow = [self.outline[node] for node in nodes]
        values = self.values(each for step in hollow for each in (*step.inputs, *step.tensors))
        return [
            replace(
                step,
                inputs={node: values[node] for node in step.inputs},
                results=step.results | {node: values[node] for node in step.tensors},
            )
            for step in hollow
        ]

    def advance(self, past: Sequence[Step]) -> None:
        """Keep what later ops read of these, so that a walk through a large graph never starts again."""
        last = past[-1].node
        self._ahead = {node: x for step in past for node, x in step.tensors.items()} | self._ahead
        self._ahead = {node: x for node, x in self._ahead.items() if any(user > last for user in node.users)}

    def expect(self, wanted: Sequence[Any], given: Mapping[Node, Any], values: Any = None) -> Expectation:
        return Expectation(self.eager, given, wanted, self.sizes, values)

    def descendants(self, nodes: Collection[Node]) -> set[Node]:
        """These, and every value that follows from one."""
        found = set(nodes)
        for node in self.graph.nodes:
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found


def _measuring_nodes(graph: Graph) -> list[Node]:
    """The first to give each size that an op names in an expression. No edge need lead to them from the outputs."""
    named, found = _named_symbols(graph), []
    for node in graph.nodes if named else ():
        if not isinstance(node.meta.get("val"), list | tuple) and (new := graphs.symbols_of([node]) & named):
            named -= new
            found.append(node)
    return found


def _named_symbols(graph: Graph) -> set[Any]:
    arguments = graphs.leaves([(node.args, node.kwargs) for node in graph.nodes])
    bodies = (each.graph for each in arguments if isinstance(each, GraphModule))
    return sizes.symbols_in(*arguments).union(*map(_named_symbols, bodies))


def hidden_nodes(graph: Graph, telling: Iterable[Any]) -> list[Node]:
    """The floats of which a small error need not show in the `telling` outputs, since a step lies between."""
    shown = {leaf for leaf in telling if isinstance(leaf, Node)}
    needed = {leaf for leaf in outputs_of(graph) if isinstance(leaf, Node)}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
        if node in shown and not isinstance(node.meta.get("val"), list | tuple):
            sources = kinds.maker(node).all_input_nodes
            shown.update(each for each in sources if not (kinds.is_a_step(node) and kinds.is_float(each)))
            shown.add(kinds.maker(node))
    ops = (node for node in graph.nodes if node.op == "call_function" and node in needed)
    return [node for node in ops if kinds.maker(node) not in shown and isinstance(node.meta.get("val"), torch.Tensor)]


def is_telling(value: Any) -> bool:
    """A float that is saturated throughout, as after a `relu` of negative numbers, tells as little as a mask."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return True
    sample = value.flatten()[:: value.numel() // 4096 | 1].double()
    return bool((sample.isfinite() & (sample != sample.round())).any()) or len(sample.unique()) > 3


def _varies(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and is_telling(value)


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in graphs.leaves(value))


def _hollow(nest: Any) -> Any:
    return graphs.map_leaves(lambda x: torch.empty_like(x, device="meta") if isinstance(x, torch.Tensor) else x, nest)
