"""The divergence finder.

Eager runs the graph node by node. The back end then runs each node twice: on eager's inputs, which shows the node's
own error, and on the back end's own earlier results, which shows what it inherits. Both go into one module for as many
nodes as fit the memory limit.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxhlo import graphs
from fxhlo.capture import Captured, Source
from fxhlo.checking import rounding
from fxhlo.checking.compare import compare, is_inexact, type_text
from fxhlo.checking.findings import NodeResult
from fxhlo.checking.replay import Replay, Step
from fxhlo.checking.reproducer import Reproducer
from fxhlo.checking.segments import Segment, measured_symbols
from fxhlo.options import Options

# Of eager's results in one module. The two runs of the back end take as much again each.
SEGMENT_BYTES = 256 * 2**20
_SEGMENT_NODES = 1000


class Finder:
    """One pass over one graph. `ours` holds the inputs whose value on the back end is not eager's."""

    def __init__(
        self,
        replay: Replay,
        captured: Captured,
        options: Options,
        weights: Mapping[Node, Source],
        ours: Mapping[Node, torch.Tensor],
    ) -> None:
        self.replay, self.captured, self.options, self.weights = replay, captured, options, weights
        self.ours = dict(ours)
        self.errors = {node: compare(value, replay.values[node]).error for node, value in ours.items()}
        self.nodes: list[NodeResult] = []
        self.first: NodeResult | None = None
        self.reproducer: Reproducer | None = None
        # For each value that follows from one, an op that rightly went another way than eager, as at a near tie.
        self.tipped: dict[Node, NodeResult] = {}
        self.eager_is_off: list[NodeResult] = []

    def run(self) -> list[Any]:
        """Gives the graph's outputs as the back end computes them node by node."""
        for steps in self._batches():
            self._examine(steps)
            self.ours = {node: value for node, value in self.ours.items() if node in self.replay.values}
        return [self.ours.get(node, value) for node, value in zip(self.replay.output_nodes, self.replay.outputs())]

    def _batches(self) -> Iterator[list[Step]]:
        steps: list[Step] = []
        size = 0
        for step in self.replay.steps():
            if step.tensors:
                steps.append(step)
                size += sum(tensor.numel() * tensor.itemsize for tensor in step.tensors.values())
            if size >= SEGMENT_BYTES or len(steps) >= _SEGMENT_NODES:
                yield steps
                steps.clear()
                size = 0
        if steps:
            yield steps

    def _segment(self) -> Segment:
        return Segment(self.captured, self.replay.sizes, self.weights, self.options)

    def _examine(self, steps: Sequence[Step]) -> None:
        segment = self._segment()
        values = {node: value for step in steps for node, value in step.inputs.items()}
        alone: dict[Node, Node] = {}
        chained: dict[Node, Node] = {}

        def from_eager(node: Node) -> Node:
            return segment.input(node, values[node])

        def from_ours(node: Node) -> Node:
            return chained.get(node) or segment.input(node, self.ours.get(node, values[node]))

        for step in steps:
            alone |= segment.add(step, from_eager)
        for step in steps:
            # Where the back end may rightly give other values or sizes, the chain goes on from eager's.
            if rounding.is_determined(step) and measured_symbols(step) <= self.captured.facts.examples.keys():
                chained |= segment.add(step, from_ours)
        program = segment.program([*alone.values(), *chained.values()])
        results = iter(program(*segment.arguments.values()))
        own, totals = dict(zip(alone, results)), dict(zip(chained, results))
        for step in steps:
            self._record(step, {node: own[node] for node in step.tensors}, totals)

    def _record(self, step: Step, own: Mapping[Node, torch.Tensor], totals: Mapping[Node, torch.Tensor]) -> None:
        for node, expected in step.tensors.items():
            if node in totals:
                self.errors[node] = compare(totals[node], expected).error
                if type_text(totals[node]) == type_text(expected):
                    self.ours[node] = totals[node]
        verdicts = {node: rounding.judge(self.replay, step, node, own) for node in step.tensors}
        worst = max(verdicts, key=lambda node: (verdicts[node].is_fault, verdicts[node].difference.error))
        verdict, site = verdicts[worst], graphs.site_of(step.node)
        result = NodeResult(
            node=site.node,
            op=site.op,
            module=site.module,
            file=site.file,
            line=site.line,
            code=site.code,
            fx=_fx_line(step.node),
            inputs=tuple(type_text(value) for value in step.inputs.values() if isinstance(value, torch.Tensor)),
            results=tuple(map(type_text, step.tensors.values())),
            difference=verdict.difference,
            allowed=verdict.allowed,
            inherited_error=max((self.errors.get(node, 0.0) for node in step.inputs), default=0.0),
            total_error=max(self.errors.get(node, 0.0) for node in step.tensors),
            at_fault=verdict.is_fault,
            random=step.draws,
        )
        self.nodes.append(result)
        has_flipped = any(self.errors.get(node) and not is_inexact(x.dtype) for node, x in step.tensors.items())
        causes = [self.tipped[node] for node in step.inputs if node in self.tipped]
        if causes or has_flipped or any(each.is_alternative for each in verdicts.values()):
            self.tipped |= dict.fromkeys(step.results, causes[0] if causes else result)
        if verdict.eager_is_off:
            self.eager_is_off.append(result)
        if verdict.is_fault and self.first is None and not self._search_bodies(step):
            self.first, self.reproducer = result, self._reproducer(step, worst, result)

    def _search_bodies(self, step: Step) -> bool:
        """Look for the fault inside a branch or a loop: in the first, the second and the last run of each body."""
        if not any(isinstance(leaf, GraphModule) for leaf in graphs.leaves((step.node.args, step.inputs))):
            return False
        early: dict[Graph, list[Sequence[Any]]] = {}
        last: dict[Graph, deque[Sequence[Any]]] = {}

        def watch(body: Graph, inputs: Sequence[Any]) -> None:
            runs = early.setdefault(body, [])
            (runs if len(runs) < 2 else last.setdefault(body, deque(maxlen=1))).append(inputs)

        self.replay.run(step.node, step.inputs, wide=False, watch=watch)
        for body, runs in early.items():
            for inputs in (*runs, *last.get(body, ())):
                replay = Replay(body, inputs, self.replay.lowerings, self.replay.sizes)
                inner = Finder(replay, self.captured, self.options, {}, {})
                inner.run()
                if inner.first:
                    self.first = replace(inner.first, inside=(step.node.name, *inner.first.inside))
                    self.reproducer = inner.reproducer
                    return True
        return False

    def _reproducer(self, step: Step, faulty: Node, result: NodeResult) -> Reproducer:
        segment = self._segment()
        copies = segment.add(step, lambda node: segment.input(node, step.inputs[node]))
        program = segment.program([copies[faulty]])
        return Reproducer.of(program, list(segment.arguments.values()), step.results[faulty], result)


def _fx_line(node: Node) -> str:
    def shown(leaf: Any) -> Any:
        is_large = isinstance(leaf, torch.Tensor | GraphModule)
        return _Verbatim("<body>" if isinstance(leaf, GraphModule) else type_text(leaf)) if is_large else leaf

    args, kwargs = graphs.map_leaves(shown, (node.args, node.kwargs))
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{node.name} = {graphs.site_of(node).op}({', '.join(arguments)})"


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)
