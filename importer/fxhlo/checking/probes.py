"""Runs any set of a graph's nodes on the back end, as a module of their own, and judges what comes out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxhlo.backends.pjrt import Pjrt
from fxhlo.backends.protocol import BackendFailure, ProtocolError, message_of
from fxhlo.capture import Captured, Source
from fxhlo.checking import draws, kinds, rounding
from fxhlo.checking.compare import Difference, compare, type_text
from fxhlo.checking.reference import Reference
from fxhlo.checking.replay import Step
from fxhlo.checking.rounding import SEVERAL, Expectation, Verdict
from fxhlo.checking.segments import Segment, measured_symbols
from fxhlo.options import Options
from fxhlo.runtime import Runtime
from fxhlo.runtime.caches import BoundedCache
from fxhlo.transforms import large_constants, modules

WRONG = "wrong"
FEW_NODES = 16  # for so many, the dearer allowance costs little
_MODULES_KEPT = 16

Tensors = dict[Node, torch.Tensor]


class Probe(NamedTuple):
    """Nodes in the graph's order. Each reads the results of the others, and eager's values of all else.

    Its results are those of the nodes that no other reads. If they stand `apart`, all read eager's values.
    """

    nodes: tuple[Node, ...]
    apart: bool = False


class Finding(NamedTuple):
    """A probe that the back end does not get right."""

    probe: Probe
    kind: str
    message: str = ""
    result: Node | None = None  # for a wrong one: which
    verdict: Verdict = Verdict(Difference(), None)
    is_certain: bool = True  # whether the loosest allowance for rounding is exceeded too


def called(function: Callable[..., Any], *args: Any) -> Any:
    """Whatever goes wrong in a call that is known to be valid is the back end's doing."""
    try:
        return function(*args)
    except (BackendFailure, ProtocolError):
        raise
    except Exception as error:
        raise BackendFailure("refused", message_of(error)) from error


def _refusing_too_many(program: Runtime, arguments: Sequence[Any]) -> Any:
    """A back end that gives only its first results has served the model's own module, so this one is too much."""
    try:
        return program.call(arguments, {})
    except ProtocolError as error:
        if len(program.signature.results) == 1:
            raise
        raise BackendFailure("refused", str(error)) from error


class Bench:
    """`weights` are the placeholders that hold weights which the program only reads."""

    def __init__(self, reference: Reference, captured: Captured, options: Options, weights: Mapping[Node, Source]):
        self.reference, self.captured, self.options, self.weights = reference, captured, options, weights
        self.outline = reference.outline
        self.fixed: Collection[Node] = ()  # those that depend on no argument, and so are constants here too
        self._loose_ends: dict[Node, bool] = {}
        self._findings: dict[tuple[Probe, bool], Finding | None] = {}
        self._compiled = BoundedCache(_MODULES_KEPT)

    def is_loose_end(self, node: Node) -> bool:
        """Whether later nodes must read eager's results of this one, since the back end's may rightly be others."""
        if node not in self._loose_ends:
            step = self.outline[node]
            is_measured = not measured_symbols(step) <= self.captured.facts.examples.keys()
            self._loose_ends[node] = step.draws or kinds.is_uninitialized(node) or is_measured
        return self._loose_ends[node]

    def sources(self, node: Node, among: Collection[Node]) -> list[Node]:
        """Those that it reads a tensor of."""
        makers = [kinds.maker(each) for each, x in self.outline[node].inputs.items() if isinstance(x, torch.Tensor)]
        return [each for each in makers if each in among and not self.is_loose_end(each)]

    def ends(self, probe: Probe) -> list[Node]:
        """The nodes whose results are the module's."""
        among = set(probe.nodes)
        read = set() if probe.apart else {source for node in probe.nodes for source in self.sources(node, among)}
        return [node for node in probe.nodes if node not in read]

    def results(self, nodes: Sequence[Node]) -> list[Node]:
        return [each for node in nodes for each in self.outline[node].tensors]

    def given(self, probe: Probe) -> dict[Node, Any]:
        among = set() if probe.apart else set(probe.nodes)
        inside = {
            each for node in among for source in self.sources(node, among) for each in self.outline[source].tensors
        }
        return self.reference.values(
            each for node in probe.nodes for each in self.outline[node].inputs if each not in inside
        )

    def program(
        self, probe: Probe, results: Sequence[Node], given: Mapping[Node, Any], **changes: Any
    ) -> tuple[Runtime, list[Any]]:
        """A module of these nodes, and its arguments."""
        segment = Segment(self.captured, self.reference.sizes, self.weights, self.options)
        copies: dict[Node, Node] = {}

        def tensor(node: Node) -> Any:
            if node in given and node in self.fixed:
                return given[node]
            return segment.input(node, given[node]) if node in given else copies[node]

        for node in probe.nodes:
            copies |= segment.add(self.outline[node], tensor)
        program = segment.program([copies[node] for node in results], **changes)
        program.store.reset(seed=0)
        if not (changes or large_constants.named_in(module := program.lowered.template)):
            program.executables = self._compiled.get(modules.without_names(module), lambda: program.executables)
        return program, list(segment.arguments.values())

    def run(self, probe: Probe, results: Sequence[Node], given: Mapping[Node, Any], **changes: Any) -> Tensors:
        """Raises BackendFailure. The results of a single node are also tried one by one, as some back ends take few."""
        program, arguments = self.program(probe, results, given, **changes)
        try:
            return dict(zip(results, called(_refusing_too_many, program, arguments), strict=True))
        except BackendFailure as failure:
            if failure.kind != "refused" or len(results) == 1 or len({*map(kinds.maker, results)}) > 1:
                raise
        return {result: self.run(probe, [result], given, **changes)[result] for result in results}

    def test(self, probe: Probe, *, values: bool = True) -> Finding | None:
        """Without `values`, any results will do."""
        if (probe, values) not in self._findings:
            self._findings[probe, values] = self._test(probe, values)
        return self._findings[probe, values]

    def _test(self, probe: Probe, values: bool) -> Finding | None:
        results, given = self.results(self.ends(probe)), self.given(probe)
        try:
            ours = self.run(probe, results, given)
        except BackendFailure as failure:
            return Finding(probe, failure.kind, failure.message)
        if not values:
            return None
        if probe.apart or len(probe.nodes) == 1:
            verdicts = self.judge(self.reference.steps(probe.nodes), ours)
            faults = (Finding(probe, WRONG, "", result, each) for result, each in verdicts.items() if each.is_fault)
            return next(faults, None)
        expectation = self.reference.expect(results, given)
        findings = (self._compared(probe, expectation, index, each, ours[each]) for index, each in enumerate(results))
        return next(filter(None, findings), None)

    def _compared(self, probe: Probe, expectation: Expectation, index: int, result: Node, ours: Any) -> Finding | None:
        difference = compare(ours, expectation.values[index])
        if difference.error <= expectation.tolerance(index, SEVERAL):
            return None
        allowed, is_few = expectation.tight(index, SEVERAL), len(probe.nodes) <= FEW_NODES
        verdict = Verdict(difference, allowed.of(difference))
        if is_few and verdict.is_fault:
            verdict = expectation.judged_loosely(index, SEVERAL, ours, difference)
        return Finding(probe, WRONG, "", result, verdict, is_few) if verdict.is_fault else None

    def is_beyond_doubt(self, finding: Finding) -> bool:
        if finding.is_certain:
            return True
        expectation = self.reference.expect([finding.result], self.given(finding.probe))
        return not expectation.loose(0, rounding.MANY).covers(finding.verdict.difference)

    def judge(self, steps: Sequence[Step], ours: Tensors) -> dict[Node, Verdict]:
        """Each result of these ops, which ran apart, in one module."""
        xlas = self._draws_on_xla(steps)
        verdicts: dict[Node, Verdict] = {}
        for step in steps:
            if step.draws or kinds.is_uninitialized(step.node):
                verdicts |= {
                    each: _undetermined(step, ours[each], x, xlas.get(each)) for each, x in step.tensors.items()
                }
            else:
                verdicts |= rounding.judge(
                    self.reference.eager, self.reference.sizes, step, {each: ours[each] for each in step.tensors}
                )
        return verdicts

    def _draws_on_xla(self, steps: Sequence[Step]) -> Tensors:
        """A draw goes by its place among the module's draws, which the other nodes do not change."""
        probe, backend = Probe(tuple(step.node for step in steps if step.draws), apart=True), self.options.backend
        if not probe.nodes or (isinstance(backend, Pjrt) and backend.is_host):
            return {}
        try:
            return self.run(probe, self.results(probe.nodes), self.given(probe), backend=Pjrt("cpu"))
        except BackendFailure:  # a custom call, which only the back end under test has
            return {}


def _undetermined(step: Step, ours: torch.Tensor, eagers: torch.Tensor, xlas: torch.Tensor | None) -> Verdict:
    if step.draws:
        return Verdict(draws.difference(step, ours, eagers, xlas), None)
    return Verdict(Difference() if type_text(ours) == type_text(eagers) else compare(ours, eagers), None)
