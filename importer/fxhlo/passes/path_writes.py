"""Writes inside the branches and loops of a flat graph. Memory from outside is joined after each, or carried by it."""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fxhlo.capture import predicates
from fxhlo.capture.predicates import WHEN, Side, When, is_within, when
from fxhlo.capture.tracing import Tracer
from fxhlo.passes.aliasing import changes_view, written_tensors
from fxhlo.passes.functionalize import Followed, Functionalizer
from fxhlo_maps import schemas


class _Open(NamedTuple):
    side: Side
    values: dict[Followed, Node]  # of each root as the side began


class PathFunctionalizer(Functionalizer):
    def __init__(self, source: Graph, tracer: Tracer) -> None:
        super().__init__(source, tracer)
        self._open: list[_Open] = []
        self._decisions = {node.args[1]: node for node in source.nodes if node.target is predicates.decision}
        self._ends: list[tuple[Followed, Node, Node]] = []  # what a loop carries besides its own variables
        self._written: dict[int, list[Node]] = {}  # by each loop
        for node in source.nodes:
            if schemas.writes(node.target) and not changes_view(node.target):
                for side in (side for side in when(node) if side.taken is None):
                    self._written.setdefault(side.number, []).extend(map(self.aliases.root, written_tensors(node)))
        # A loop's next run may read a view that its body takes before the write.
        self.followed_until = dict.fromkeys(self.followed_until, source.output_node())

    @property
    def _when(self) -> When:
        return tuple(each.side for each in self._open)

    def call(self, op: schemas.Op, args: Any, kwargs: Any, like: Node, **meta: Any) -> Node:
        """A view that is taken afresh runs where it is read."""
        return super().call(op, args, kwargs, like, **meta | {WHEN: self._when})

    def reach(self, node: Node) -> None:
        if node.target is not predicates.loop_end:
            for root, carried, following in self._ends:
                self._set(root, self.call(predicates.loop_end, (carried, following), {}, carried))
            self._ends = []
        sides = when(node)
        if node.target is predicates.loop_end and self._open and self._open[-1].side == when(node.args[0])[-1]:
            self._read_loops_results(node)
        while not is_within(sides, self._when):
            self._close()
        for side in sides[len(self._open) :]:
            self._enter(side, node)

    def _read_loops_results(self, end: Node) -> None:
        """While the body is still open, since a view among them may have to be taken afresh."""
        while end.target is predicates.loop_end:
            self.copies[end.args[1]] = self._current(end.args[1])
            if is_within(when(end.args[1]), self._when):
                self.tensors.pop(end.args[1], None)
            end = end.next

    def _enter(self, side: Side, node: Node) -> None:
        roots = {tensor.root for tensor in self.tensors.values()} if side.taken is not None else set()
        self._open.append(opened := _Open(side, {root: root.value for root in sorted(roots, key=lambda x: x.value)}))
        for owner in dict.fromkeys(self._written.get(side.number, ())):
            if owner in self.tensors and (root := self.tensors[owner].root) not in opened.values:
                opened.values[root] = self.call(
                    predicates.loop_start, (root.value,), {}, node, val=root.value.meta["val"]
                )
                self._set(root, opened.values[root])

    def _close(self) -> None:
        side, values = self._open.pop()
        for root, old in values.items():
            if side.taken is None:
                self._ends.append((root, old, root.value))
            elif root.value is not old:
                decision = self._decisions[side.number]
                sides = (root.value, old) if side.taken else (old, root.value)
                arguments = (self.copies[decision], *sides)
                self._set(root, self.call(torch.ops.aten.where.self, arguments, {}, decision, val=old.meta["val"]))
        for view in (each for each in self.tensors.values() if each.base and side in when(each.value)):
            view.writes = -1

    @staticmethod
    def _set(root: Followed, value: Node) -> None:
        root.value, root.writes = value, root.writes + 1
