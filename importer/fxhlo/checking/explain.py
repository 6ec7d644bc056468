"""Decides how much of a difference between outputs is rounding, looking no deeper than that takes."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fxhlo import graphs, passes
from fxhlo.capture import Captured, Source
from fxhlo.checking import rounding
from fxhlo.checking.compare import Difference, compare
from fxhlo.checking.finder import Finder
from fxhlo.checking.findings import NodeResult
from fxhlo.checking.replay import Replay
from fxhlo.checking.segments import decomposed_in_place
from fxhlo.decompose import Lowerings
from fxhlo.options import Options
from fxhlo.problems import describe
from fxhlo.tying import merge_tied_weights

Key = tuple[str, str]  # the name and the role of something that a call gives
# Whatever this little rounding could hide is harmless, so the nodes need no look.
_SLIGHT = 1e-4
# A mean error from which on two results have little in common.
_UNRELATED = 0.25


class Call(NamedTuple):
    """One call, as both sides ran it."""

    number: int
    inputs: Mapping[str, Any]  # by name
    state: Mapping[str, torch.Tensor]  # eager's, from before the call. An input may have the same name.
    our_state: Mapping[str, torch.Tensor]  # from before the call
    actual: Mapping[Key, Any]
    expected: Mapping[Key, Any]
    differences: Mapping[Key, Difference]
    draws: bool  # whether either side drew random numbers

    def given(self, source: Source) -> Any:
        return (self.inputs if source.role == "input" else self.state).get(source.name, source.example)

    def beyond(self, allowed: Mapping[Key, float]) -> list[Key]:
        return [key for key, limit in allowed.items() if self.differences[key].error > limit]


class Explainer:
    def __init__(self, captured: Captured, options: Options, every_node: bool) -> None:
        self.captured, _ = merge_tied_weights(captured)
        self.options, self.every_node = options, every_node
        self.lowerings = Lowerings(options, captured.facts)
        # Eager must not run what is under test. The segments give these ops their decompositions back.
        for op in decomposed_in_place(self.lowerings):
            del self.lowerings.user_decompositions[op]
        self.notes: list[str] = []
        self.random: set[Key] = set()  # what the latest call computed from random numbers
        self.finder: Finder | None = None  # the one that found a fault, else the first
        self.examined_call = 0

    @functools.cached_property
    def prepared(self) -> passes.Prepared:
        return passes.prepare(self.captured.graph, self.lowerings)

    def allowed(self, call: Call) -> dict[Key, float]:
        """The error that rounding explains in each result that is not random."""
        allowed = {key: rounding.output_tolerance(value) for key, value in call.expected.items()}
        if call.draws or self.every_node or call.beyond(allowed):
            try:
                self._explain(call, allowed)
            except Exception as error:  # the verdict on the outputs stands without it
                self.notes.append(f"The nodes could not all be examined: {describe(error)}")
        return {key: limit for key, limit in allowed.items() if key not in self.random}

    def _explain(self, call: Call, allowed: dict[Key, float]) -> None:
        random_state = {name for name, role in self.random if role == "state"}
        if call.draws:
            earlier = [node for node, source in self._placeholders().items() if source.name in random_state]
            flags = self._by_key(self._replay(call).depend_on_draws(earlier))
            self.random = {key for key, is_random in flags.items() if is_random}
        unclear = [key for key in call.beyond(allowed) if key not in self.random]
        if unclear:
            self._allow_eagers_rounding(call, unclear, allowed)
        is_settled = all(call.differences[key].error <= allowed[key] <= _SLIGHT for key in unclear)
        if (is_settled and not (call.draws or self.every_node)) or (self.finder and self.finder.first):
            return

        sources = [(node, source) for node, source in self._placeholders().items() if source.role != "input"]
        weights = {node: source for node, source in sources if source.name not in call.state}
        carried = call.our_state.keys() - random_state
        ours = {node: call.our_state[source.name] for node, source in sources if source.name in carried}
        finder = Finder(self._replay(call), self.captured, self.options, weights, ours)
        try:
            chained = self._by_key(finder.run())
        finally:
            if finder.first or self.finder is None:
                self.finder, self.examined_call = finder, call.number
        if finder.first is None:
            replayed = self._by_key(finder.replay.outputs())
            tipped = self._by_key([finder.tipped.get(node) for node in finder.replay.output_nodes])
            for key in unclear:
                if call.differences[key].error > min(allowed[key], _UNRELATED):
                    self._allow_drift(call, key, chained.get(key), replayed.get(key), tipped.get(key), allowed)

    def _allow_eagers_rounding(self, call: Call, keys: Sequence[Key], allowed: dict[Key, float]) -> None:
        """Eager's own distance from a float64 run tells how much rounding there is."""
        with contextlib.suppress(RuntimeError):  # some op has no float64 kernel
            exact, replayed = (self._by_key(self._replay(call, wide).finish()) for wide in (True, False))
            for key in keys:
                if allowed[key] and key in exact:  # integers have no tolerance to widen
                    noise = rounding.noise(replayed[key], exact[key])
                    allowed[key] = rounding.with_noise(allowed[key], call.differences[key], noise)

    def _allow_drift(
        self, call: Call, key: Key, chained: Any, replayed: Any, tipped: NodeResult | None, allowed: dict[Key, float]
    ) -> None:
        """Each node is right, so what they come to one after another differs from eager by rounding alone."""
        expected, difference, name = call.expected[key], call.differences[key], f"{key[0]} in call {call.number + 1}"
        # A node that went another way explains the result that follows from it, but not just any result.
        is_stray = difference.mean > _UNRELATED and rounding.noise(call.actual[key], chained).mean > _UNRELATED
        if not (tipped and is_stray):
            drift = rounding.noise(chained, replayed)
            allowed[key] = max(
                allowed[key], rounding.with_noise(rounding.output_tolerance(expected), difference, drift)
            )
        if difference.error <= allowed[key]:
            if tipped:
                self.notes.append(
                    f"{name} differs, and is as right as eager's: a tie, a near tie or a free choice of sign or order "
                    f"fell the other way at {tipped.node} ({tipped.source})."
                )
        elif compare(replayed, expected).error > allowed[key]:
            self.notes.append(
                f"{name}: the captured graph differs from the model even in eager PyTorch. Look for Python state or "
                "branches that torch.export fixed, or for a wrong decomposition of a norm that updates its statistics."
            )
        else:
            self.notes.append(
                f"{name}: every node is right by itself, and only the whole module is not. Look at what spans nodes: "
                "the back end's fusions, layouts and reuse of buffers, and graph passes."
            )

    def _placeholders(self) -> dict[Any, Source]:
        return dict(zip(graphs.placeholders(self.prepared.graph), self.captured.sources))

    def _replay(self, call: Call, wide: bool = False) -> Replay:
        inputs = list(map(call.given, self.captured.sources))
        return Replay(self.prepared.graph, inputs, self.lowerings, {}, wide)

    def _by_key(self, outputs: Sequence[Any]) -> dict[Key, Any]:
        """Name the flat outputs of the prepared graph."""
        written = [self.captured.sources[index] for index in (*self.captured.updated, *self.prepared.written)]
        keys = [(name, "output") for name in self.captured.structure.output_names()]
        keys += [(source.name, "input" if source.role == "input" else "state") for source in written]
        return dict(zip(keys, outputs, strict=True))
