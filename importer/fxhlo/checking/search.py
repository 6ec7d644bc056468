"""Finds every fault of a back end in one call of a graph, and reduces each.

First come the nodes that it cannot run, then those that it gets wrong by themselves, and last those that it gets wrong
only together. The nodes of a fault give eager's results from then on, so that they hide no other.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from fxhlo.backends.protocol import BackendFailure
from fxhlo.capture import graphs
from fxhlo.checking import alternatives, kinds, reducer, rounding
from fxhlo.checking.compare import Difference, subnormals
from fxhlo.checking.finder import Finder
from fxhlo.checking.findings import Fault, NodeResult, node_result
from fxhlo.checking.probes import FEW_NODES, WRONG, Bench, Finding, Probe
from fxhlo.checking.reference import Reference
from fxhlo.checking.replay import PRECISIONS, Replay
from fxhlo.checking.reproducer import Reproducer

_FEW_TO_NAME = 4
_FALSE_TRAILS = 3


class Search:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.reference, self.finder = bench, bench.reference, Finder(bench)
        # Each fault by its kind and its ops: what shows it, and every node that shares it.
        self._found: dict[Any, tuple[Finding, list[Node]]] = {}
        self.at_fault: set[Node] = set()

    @property
    def has_faults(self) -> bool:
        return bool(self._found)

    def find_failures(self) -> None:
        """For a module that gave no results. Layers repeat, so one node of each form is tried first."""
        for choose in (distinct, list):
            while finding := reducer.first_failing(self.bench, choose(self._others()), values=False):
                if not self._record(reducer.Reducer(self.bench, finding).run()):
                    return

    def find_wrong_results(self, *, together: bool) -> None:
        """With `together`, the nodes are also tried as they are connected."""
        try:
            self.finder.run(self._others(), may_split=False)
            took_all = True
        except BackendFailure:  # it takes few results or small modules, so that this will be slow
            took_all = False
        self._record_single_nodes()
        if together or self.finder.suspects or not took_all:
            self.find_wrong_combinations(across_steps=False)
        if took_all:
            return
        self.finder.run(
            distinct(filter(self.is_cut, self._others())) if self._found else self._others(), may_split=True
        )
        self._record_single_nodes()

    def find_wrong_combinations(self, *, across_steps: bool) -> None:
        """A step, such as a comparison, turns rounding into any difference at all, so at first none takes part."""
        if any(finding.probe.apart and len(finding.probe.nodes) > 1 for finding, _ in self._found.values()):
            return  # a fault that goes by a node's place in the module would turn up again in each part
        nodes = {node for node in self._others() if not self.is_cut(node, across_steps)}
        for suspect in [node for node in self.finder.suspects if node in nodes][:1]:
            finding = self.bench.test(Probe(reducer.ancestry(self.bench, [suspect], nodes)))
            finding = finding and reducer.Reducer(self.bench, finding).run(ends_early=True)
            if finding and self.bench.is_beyond_doubt(finding) and not self._record(finding):
                return
        trails = _FALSE_TRAILS
        while trails and (finding := reducer.first_failing(self.bench, nodes - self.at_fault, values=True)):
            finding = reducer.Reducer(self.bench, finding).run()
            if not self.bench.is_beyond_doubt(finding):
                trails -= 1
                nodes -= {finding.probe.nodes[-1]}
            elif len(finding.probe.nodes) == 1 and finding.probe.nodes[0] in self.finder.verdicts:
                # It was right among the others, so the fault moves with a node's place in the module.
                if not self._found:
                    self._record(finding, is_shared=False)
                return
            elif not self._record(finding):
                return

    def _others(self) -> list[Node]:
        return [node for node in self.bench.outline if node not in self.at_fault]

    def is_cut(self, node: Node, across_steps: bool = False) -> bool:
        results = self.bench.outline[node].tensors
        is_step = not across_steps and (any(map(kinds.is_a_step, results)) or node in self.reference.saturated)
        is_free = any(alternatives.has_alternatives(self.bench.outline[node], each) for each in results)
        return is_step or is_free or self.bench.is_loose_end(node) or node in self.finder.choices

    def _record_single_nodes(self) -> None:
        for finding in self.finder.findings:
            node = kinds.maker(finding.result) if finding.result else finding.probe.nodes[0]
            if node not in self.at_fault:
                key = (_gist(finding), graphs.site_of(node).op)
                if key not in self._found:
                    self._found[key] = self._smallest(finding, node), []
                self._share(key, [node])

    def _smallest(self, finding: Finding, node: Node) -> Finding:
        """For a node that was wrong in a module of many. It may need some of them, as when two are merged."""
        alike = tuple(each for each in finding.probe.nodes if each.target is node.target)
        for nodes in ((node,), alike[: alike.index(node) + 1], alike) if len(finding.probe.nodes) > 1 else ():
            smaller = self.bench.test(Probe(nodes, apart=True))
            if smaller and smaller.result and kinds.maker(smaller.result) is node:
                finding = smaller
                break
        return reducer.Reducer(self.bench, finding).run()

    def _record(self, finding: Finding, is_shared: bool = True) -> bool:
        """False where the search should end: the fault lies in the size of a module, and any part shows it again."""
        nodes = finding.probe.nodes
        key = (_gist(finding), *sorted({graphs.site_of(node).op for node in nodes}))
        is_large = len(nodes) > (FEW_NODES if finding.kind == WRONG else _FEW_TO_NAME)
        is_new = key not in self._found
        self._found.setdefault(key, (finding, []))
        self._share(key, nodes)
        fails: dict[Any, bool] = {tuple(map(kinds.form_of, nodes)): True}
        for other in self._occurrences(nodes) if is_shared and not is_large else ():
            if (form := tuple(map(kinds.form_of, other))) not in fails:
                again = self.bench.test(Probe(tuple(sorted(other))), values=finding.kind == WRONG)
                fails[form] = again is not None and _gist(again) == _gist(finding)
            self._share(key, other if fails[form] else ())
        return not is_large and (is_new or len(nodes) == 1)

    def _share(self, key: Any, nodes: Iterable[Node]) -> None:
        self._found[key][1].extend(node for node in nodes if node not in self.at_fault)
        self.at_fault.update(nodes)

    def _occurrences(self, nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
        """Other nodes with the same ops, which are connected in the same way."""
        found, others = [], set(self._others())
        for end in sorted(node for node in others if node.target is nodes[-1].target):
            match = {nodes[-1]: end}
            for node in filter(match.__contains__, reversed(nodes)):
                for ours, theirs in zip(*(map(kinds.maker, each.all_input_nodes) for each in (node, match[node]))):
                    if ours in nodes and theirs in others and theirs.target is ours.target:
                        match.setdefault(ours, theirs)
            found += [tuple(map(match.__getitem__, nodes))] if len({*match.values()}) == len(nodes) else []
        return found

    def node_results(self) -> dict[Node, NodeResult]:
        finder = self.finder
        return {
            node: node_result(
                step,
                self._verdict_on(node),
                inherited_error=finder.inherited(node),
                total_error=max(finder.errors.get(each, 0.0) for each in step.tensors),
                at_fault=node in self.at_fault,
            )
            for node, step in self.bench.outline.items()
            if node in finder.verdicts or node in self.at_fault
        }

    def _verdict_on(self, node: Node) -> rounding.Verdict:
        alone = (finding.verdict for finding, _ in self._found.values() if finding.probe.nodes == (node,))
        return next(alone, self.finder.verdicts.get(node, rounding.Verdict(Difference(), None)))

    def faults(self) -> list[Fault]:
        """In the order of the graph."""
        results, faults = self.node_results(), list[Fault]()
        for finding, nodes in sorted(self._found.values(), key=lambda found: found[1][0]):
            inner = self._faults_in_bodies(finding) if len(finding.probe.nodes) == 1 else []
            faults += inner or [
                Fault(
                    kind=finding.kind,
                    nodes=tuple(results[node] for node in nodes),
                    together=1 if finding.probe.apart else len(finding.probe.nodes),
                    message=finding.message or _company(finding.probe),
                    difference=finding.verdict.difference,
                    allowed=finding.verdict.allowed,
                    precision=None if self._is_tiny(finding) else self._precision_behind(finding),
                    meets_subnormals=any(subnormals(x).any() for x in self.bench.given(finding.probe).values())
                    or not self.finder.flushed.isdisjoint(finding.probe.nodes)
                    or self._is_tiny(finding),
                    reproducer=Reproducer.of(self.bench, finding),
                )
            ]
        return faults

    def _faults_in_bodies(self, finding: Finding) -> list[Fault]:
        """Inside a branch or a loop: in the first, the second and the last run of each body."""
        (node,) = finding.probe.nodes
        early: dict[Graph, list[Sequence[Any]]] = {}
        last: dict[Graph, deque[Sequence[Any]]] = {}

        def watch(body: Graph, inputs: Sequence[Any]) -> None:
            runs = early.setdefault(body, [])
            (runs if len(runs) < 2 else last.setdefault(body, deque(maxlen=1))).append(inputs)

        eager, sizes = self.reference.eager, self.reference.sizes
        if kinds.has_bodies(node):
            Replay(eager, {}, [], sizes).run(node, self.bench.given(finding.probe), watch)
        for body, runs in early.items():
            for inputs in (*runs, *last.get(body, ())):
                inner = Search(
                    Bench(Reference(eager, body, inputs, sizes), self.bench.captured, self.bench.options, {})
                )
                if finding.kind != WRONG:
                    inner.find_failures()
                inner.find_wrong_results(together=True)
                if inner.has_faults:
                    return [fault.within(node.name) for fault in inner.faults()]
        return []

    def _is_tiny(self, finding: Finding) -> bool:
        """Whether the whole result is so small that subnormal terms count in it."""
        if finding.result is None or not kinds.is_float(finding.result):
            return False
        (x,) = self.reference.values([finding.result]).values()
        return bool(x.numel() and subnormals(x.abs().max() * torch.finfo(x.dtype).eps * rounding.SEVERAL))

    def _precision_behind(self, finding: Finding) -> str | None:
        """The most bits in the operands of products with which this result would be right."""
        eager = self.reference.eager
        if finding.result is None or not any(node.name in eager.products for node in finding.probe.nodes):
            return None
        given = self.bench.given(finding.probe)
        for precision in PRECISIONS:
            coarse = rounding.Expectation(
                replace(eager, precision=precision), given, [finding.result], self.reference.sizes
            )
            if coarse.loose(0, rounding.SEVERAL).covers(finding.verdict.difference):
                return precision
        return None


def distinct(nodes: Iterable[Node]) -> list[Node]:
    """The first of each form."""
    firsts: dict[Any, Node] = {}
    for node in nodes:
        firsts.setdefault(kinds.form_of(node), node)
    return list(firsts.values())


def _gist(finding: Finding) -> tuple[str, ...]:
    """Its kind and, for a refusal, the plain words of the reason. Names, numbers and paths differ from node to node."""
    words = finding.message.partition("\n")[0].split() if finding.kind == "refused" else []
    return finding.kind, *filter(str.isalpha, words)


def _company(probe: Probe) -> str:
    others = len(probe.nodes) - 1 if probe.apart else 0
    return f"It is right by itself, and wrong in a module with {others} more node{'s' * (others > 1)}." * bool(others)
