"""What the regions of one trace share."""

import os
import re
from collections.abc import Mapping
from typing import Any

from fxhlo.capture import predicates
from fxhlo.capture.graphs import type_of
from fxhlo.capture.predicates import WHEN, Side, when
from fxhlo.tracing.joining import Numbers
from fxhlo.tracing.oracle import Oracle
from fxhlo.tracing.plan import Site
from fxhlo.tracing.tape import TapeRecorder
from fxhlo_maps.errors import UNTRACED
from fxhlo_maps.rules.control.paths import expect

MOST_STEPS = 256  # of a `for` loop that may have ended


class Paths:
    def __init__(self, recorder: TapeRecorder, inputs: Mapping[str, Any]) -> None:
        self.recorder, self.plan, self.facts = recorder, recorder.plan, recorder.facts
        self.oracle, self.constants = (
            Oracle(recorder, inputs, recorder.tracer.examples, only_fixed) for only_fixed in (False, True)
        )
        recorder.constant = self.constants.item
        self.numbers = Numbers()
        self.regions: list[Any] = []  # those that are running, the innermost last
        self.unbound: dict[str, Site] = {}  # the variables that a join has left without a value
        self.lines: dict[Any, str] = {}  # where each guard on sizes was made
        self.needed_by_ops: set[Any] = set()  # those of them that no other trace could do without
        self.settled = recorder.settled

    def is_examples_path(self) -> bool:
        if self.recorder.loop:
            self.plan.drop(self.recorder.loop)
        return self.oracle.takes(self.recorder.when)

    @staticmethod
    def untraced_message(line: str) -> str:
        return f"{UNTRACED}: it takes another path" + f" at {os.path.basename(line)}" * bool(line)

    def notice_unbound(self, error: NameError) -> None:
        if (name := re.search(r"'(\w+)'", str(error))) and name[1] in self.unbound:
            self.plan.drop(self.unbound[name[1]])

    def settle(self, number: int, taken: bool, message: str) -> None:
        """The other side of this decision ends in an error."""
        self.settled[number] = taken, message

    def make_checks(self) -> None:
        """Once the trace is over, each settled decision becomes a check, and its one side ordinary code."""
        graph, failed = self.recorder.graph, {Side(number, not taken) for number, (taken, _) in self.settled.items()}
        for node in reversed(graph.nodes) if self.settled else ():
            if not failed.isdisjoint(when(node)):
                for user in list(node.users):  # the backward pass of what only raised
                    graph.erase_node(user)
                graph.erase_node(node)
                continue
            if sides := tuple(side for side in node.meta.pop(WHEN, ()) if side.number not in self.settled):
                node.meta[WHEN] = sides
            if node.target is predicates.decision and node.args[1] in self.settled:
                node.target, node.args, node.meta["val"] = expect, (node.args[0], *self.settled[node.args[1]]), None

    def bound(self, size: Any) -> int | None:
        """If this number comes from data, the most that it can be, unless that is too many steps to trace."""
        most = self.facts.upper_bound(type_of(size)) if self.facts.from_data(type_of(size)) else None
        return most if most is not None and most <= MOST_STEPS else None
