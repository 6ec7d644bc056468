"""The divergence finder, which examines every node.

The back end runs each twice: on eager's inputs, which shows the node's own error, and on its own earlier results,
which shows what it inherits. One module holds as many nodes as fit the memory limit, or as the back end takes.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fxhlo.backends.protocol import BackendFailure
from fxhlo.capture import graphs
from fxhlo.checking import kinds, rounding
from fxhlo.checking.compare import compare, subnormals, type_text
from fxhlo.checking.probes import WRONG, Bench, Finding, Probe, Tensors
from fxhlo.checking.replay import Replay, Step
from fxhlo.checking.rounding import FAR, LEEWAY, SEVERAL, Verdict

# Of eager's results in one module. The two runs of the back end take as much again each.
SEGMENT_BYTES = 256 * 2**20
_SEGMENT_NODES = 512  # XLA's time to compile a chain with so many results grows faster than its length
_LAYER_NODES = 24  # fewer share a module with the next layer


@dataclass(frozen=True)
class Choice:
    """An op that rightly went another way than eager's, from inputs that differ a little: at a tie, or in a sign."""

    inputs: Tensors
    results: Tensors


class Finder:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.reference = bench, bench.reference
        self.verdicts: dict[Node, Verdict] = {}  # for each op, that of its worst result
        self.errors: dict[Node, float] = {}  # of each value, with the back end running from the start
        self.findings: list[Finding] = []
        self.choices: dict[Node, Choice] = {}
        self.suspects: list[Node] = []  # right on eager's inputs, but not in a row with others
        self.flushed: set[Node] = set()  # those of them that met a 0 for a subnormal number
        self._ours: Tensors = {}

    def run(self, nodes: Sequence[Node], *, may_split: bool) -> None:
        """Without `may_split`, raises BackendFailure for the first module that the back end does not take."""
        for batch in self._batches([node for node in nodes if node not in self.verdicts]):
            steps = self.reference.steps(batch)
            self._apart(steps, may_split)
            self._in_a_row([step for step in steps if step.node in self.verdicts])
            self.reference.advance(steps)
            self._ours = {node: x for node, x in self._ours.items() if any(user > batch[-1] for user in node.users)}

    def _batches(self, nodes: Sequence[Node]) -> Iterator[list[Node]]:
        batch, size = [], 0
        ends = _ends_of_layers(nodes) if len(nodes) > _SEGMENT_NODES else set()
        for node in nodes:
            batch.append(node)
            size += self.reference.outline[node].nbytes
            is_layer = node in ends and len(batch) >= _LAYER_NODES
            if size >= SEGMENT_BYTES or len(batch) >= _SEGMENT_NODES or is_layer or node is nodes[-1]:
                yield batch
                batch, size = [], 0

    def _apart(self, steps: Sequence[Step], may_split: bool) -> None:
        probe = Probe(tuple(step.node for step in steps), apart=True)
        given = {node: value for step in steps for node, value in step.inputs.items()}
        try:
            ours = self.bench.run(probe, self.bench.results(probe.nodes), given)
        except BackendFailure as failure:
            if len(steps) == 1:
                self.findings.append(Finding(probe, failure.kind, failure.message))
            elif not may_split:
                raise
            for half in _halves(steps):
                self._apart(half, may_split)
            return
        verdicts = self.bench.judge(steps, ours)
        for step in steps:
            worst = max(step.tensors, key=lambda node: (verdicts[node].is_fault, verdicts[node].difference.error))
            is_alternative = any(verdicts[node].is_alternative for node in step.tensors)
            self.verdicts[step.node] = verdicts[worst]._replace(is_alternative=is_alternative)
            if verdicts[worst].is_fault:
                self.findings.append(Finding(probe, WRONG, "", worst, verdicts[worst]))

    def _in_a_row(self, steps: Sequence[Step]) -> None:
        """Wrong values could keep a loop from ending, and a wrong type fits no later op."""
        steps = [
            step
            for step in steps
            if not (self.bench.is_loose_end(step.node) or (self.findings and kinds.has_bodies(step.node)))
        ]
        probe = Probe(tuple(step.node for step in steps))
        results = self.bench.results(probe.nodes)
        inputs = {node: value for step in steps for node, value in step.inputs.items()}
        given = {node: self._ours.get(node, inputs[node]) for node in inputs.keys() - results}
        try:
            ours = self.bench.run(probe, results, given) if steps else {}
        except BackendFailure:
            for half in _halves(steps):
                self._in_a_row(half)
            return
        for step in steps:
            for node, expected in step.tensors.items():
                self.errors[node] = compare(ours[node], expected).error
                if type_text(ours[node]) == type_text(expected):
                    self._ours[node] = ours[node]
            if not self.findings and self._has_jumped(step, LEEWAY):
                self._look_closer(step, {node: ours[node] for node in step.tensors})

    def inherited(self, node: Node) -> float:
        return max((self.errors.get(source, 0.0) for source in node.all_input_nodes), default=0.0)

    def _has_jumped(self, step: Step, factor: int) -> bool:
        """Whether the error has grown by this factor here. Where the op is a step, any growth counts."""

        def has_grown(result: Node, expected: torch.Tensor) -> bool:
            least = rounding.tolerance(self.reference.eager.stored(expected.dtype), SEVERAL)
            if not least:
                return bool(self.errors[result]) and kinds.is_a_step(result)
            return self.errors[result] > (1 if kinds.is_a_step(result) else factor) * (
                least + self.inherited(step.node)
            )

        return self.verdicts[step.node].is_alternative or any(map(has_grown, step.tensors, step.tensors.values()))

    def _look_closer(self, step: Step, results: Tensors) -> None:
        """See what eager makes of the back end's own inputs."""
        inputs: dict[Node, Any] = {node: self._ours.get(node, value) for node, value in step.inputs.items()}
        eager, sizes = self.reference.eager, self.reference.sizes
        try:
            eagers = dict(zip(results, Replay(eager, inputs, list(results), sizes).finish()))
        except (RuntimeError, IndexError):
            return
        verdicts = rounding.judge(eager, sizes, replace(step, inputs=inputs, results=eagers), results)
        # A 0 in the place of a subnormal number is rounding, but no near tie: what grows out of it is wrong.
        if any((subnormals(x) & (inputs[node] == 0)).any() for node, x in step.inputs.items()):
            self.flushed.add(step.node)
        if any(verdict.is_fault for verdict in verdicts.values()) or step.node in self.flushed:
            self.suspects.append(step.node)
        elif self._has_jumped(step, FAR):
            self.choices[step.node] = Choice({node: inputs[node] for node in inputs.keys() & self._ours}, results)


def _ends_of_layers(nodes: Sequence[Node]) -> set[Node]:
    """Modules that are cut there come out equal for equal layers, and are compiled once."""
    layers = [re.sub(r"(\b\d+\b).*|^\D*$", r"\1", graphs.site_of(node).module) for node in nodes]
    return {node for node, layer, following in zip(nodes, layers, layers[1:]) if layer != following}


def _halves(steps: Sequence[Step]) -> list[Sequence[Step]]:
    return [steps[: len(steps) // 2], steps[len(steps) // 2 :]] if len(steps) > 1 else []
