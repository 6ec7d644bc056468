"""Shrinks a probe that fails to the fewest nodes that still fail in the same way.

It asks only "does this still fail?", and mostly of modules with one result, so any back end can take part.
"""

from collections.abc import Iterable, Sequence

from torch.fx import Node

from fxhlo.checking import finder, kinds
from fxhlo.checking.probes import WRONG, Bench, Finding, Probe

_TRIALS = 10  # for taking single nodes out, which a fault that needs very many could go on with for long


def first_failing(bench: Bench, nodes: Iterable[Node], *, values: bool) -> Finding | None:
    """A part of these nodes that fails and has one end. Parts that pass excuse a whole with too many results."""
    probe = Probe(tuple(sorted(nodes)))
    ends = bench.ends(probe)
    if len(ends) < 2 or sum(bench.outline[node].nbytes for node in ends) <= finder.SEGMENT_BYTES:
        finding = bench.test(probe, values=values) if ends else None
        if finding is None or len(ends) == 1:
            return finding
        if finding.result is not None:
            return bench.test(Probe(ancestry(bench, [kinds.maker(finding.result)], probe.nodes))) or finding
    halves = ends[: len(ends) // 2], ends[len(ends) // 2 :]
    parts = (first_failing(bench, ancestry(bench, half, probe.nodes), values=values) for half in halves)
    return next(filter(None, parts), None)


def ancestry(bench: Bench, ends: Sequence[Node], nodes: Iterable[Node]) -> tuple[Node, ...]:
    """The `ends`, and those of the nodes that lead to them."""
    among, found, pending = set(nodes), set(ends), list(ends)
    while pending:
        new = set(bench.sources(pending.pop(), among)) - found
        found |= new
        pending += new
    return tuple(sorted(found))


class Reducer:
    def __init__(self, bench: Bench, finding: Finding) -> None:
        self.bench, self.finding = bench, finding

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.finding.probe.nodes

    def run(self, *, ends_early: bool = False) -> Finding:
        """`ends_early` says that the last node is known to be the first at which the fault shows."""
        if self.finding.probe.apart or len(self.bench.ends(self.finding.probe)) > 1:
            self._thin_out()
            return self.finding
        # An error that is lost in a long part's rounding may show sooner in a short one.
        for is_first in (True, False):
            if not (is_first and ends_early):
                self._end_early()
            self._start_late()
        self._prune()
        return self.finding

    def _still_fails(self, nodes: Iterable[Node]) -> bool:
        """If so, go on from there."""
        old, probe = self.finding, self.finding.probe._replace(nodes=tuple(sorted(nodes)))
        new = self.bench.test(probe, values=old.kind == WRONG)
        if new is None or new.kind != old.kind or (probe.apart and new.result is not old.result):
            return False
        self.finding = new
        return True

    def _end_early(self) -> None:
        """Bisect as Git does in a history with merges, for the first node whose ancestry fails."""
        nodes, among = self.nodes, set(self.nodes)
        masks: dict[Node, int] = {}
        for position, node in enumerate(nodes):
            masks[node] = 1 << position
            for source in self.bench.sources(node, among):
                masks[node] |= masks[source]
        suspects = masks[nodes[-1]]
        while (count := suspects.bit_count()) > 1:
            candidates = [node for position, node in enumerate(nodes) if suspects >> position & 1]
            middle = min(candidates[:-1], key=lambda node: abs(2 * (masks[node] & suspects).bit_count() - count))
            fails = self._still_fails(node for position, node in enumerate(nodes) if masks[middle] >> position & 1)
            suspects &= masks[middle] if fails else ~masks[middle]

    def _nearest_first(self) -> list[Node]:
        among, nearest = set(self.nodes), [self.nodes[-1]]
        for node in nearest:
            sources = {*self.bench.sources(node, among)} - {*nearest}
            nearest += sorted(sources, reverse=True)
        return nearest

    def _start_late(self) -> None:
        """Keep the 1, 2, 4 and so on nodes that are nearest to the end."""
        nearest, count = self._nearest_first(), 1
        while count < len(nearest) and not self._still_fails(nearest[:count]):
            count *= 2

    def _prune(self) -> None:
        """Leave out each node in turn, with those that only it reads."""
        trials = _TRIALS
        for node in self._nearest_first()[1:]:
            if trials and node in self.nodes:
                trials -= 1
                self._still_fails(ancestry(self.bench, self.nodes[-1:], {*self.nodes} - {node}))

    def _thin_out(self) -> None:
        """Delta debugging: leave out a half, then a quarter, and so on. The node that shows the fault stays."""
        kept = kinds.maker(self.finding.result) if self.finding.result else self.nodes[-1]
        size, trials = len(self.nodes) // 2, _TRIALS
        while size and trials:
            others = [node for node in self.nodes if node is not kept]
            for start in range(0, len(others), size):
                if trials:
                    trials -= 1
                    self._still_fails({*self.nodes} - {*others[start : start + size]})
            size //= 2
