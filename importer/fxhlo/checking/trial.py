"""The verdict on one call, which looks no deeper than it must."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fxhlo import passes
from fxhlo.backends.protocol import BackendFailure
from fxhlo.capture import Source, graphs
from fxhlo.checking import kinds, rounding
from fxhlo.checking.compare import Difference, compare
from fxhlo.checking.findings import Fault
from fxhlo.checking.probes import WRONG, Bench
from fxhlo.checking.reference import Reference, hidden_nodes, is_telling
from fxhlo.checking.replay import Eager, outputs_of
from fxhlo.checking.rounding import FEW, MANY, Expectation
from fxhlo.checking.search import Search
from fxhlo.checking.segments import decomposed_in_place
from fxhlo.lowering import Lowered
from fxhlo.options import Options
from fxhlo.options.lowerings import Lowerings
from fxhlo.signature import Signature
from fxhlo.transforms import modules

Key = tuple[str, str]  # the name and the role of something that a call gives

# Whatever this little rounding could hide is harmless, so the nodes need no look.
SLIGHT = 1e-4


def result_positions(signature: Signature) -> dict[Key, int]:
    sides = {"output": signature.outputs, "state": signature.state, "input": signature.written}
    return {(name, kind): index for kind, side in sides.items() for name, index in side.items()}


class Subject:
    """The graph that was imported, made ready to run in eager."""

    def __init__(self, lowered: Lowered, options: Options, precision: str | None = None) -> None:
        assert lowered.traced is not None
        self.captured, self.options, module = lowered.traced[0], options, lowered.template
        self.module, lowerings = module, Lowerings(options, self.captured.facts)
        # Eager must not run what is under test. The segments give these ops their decompositions back.
        for op in decomposed_in_place(lowerings):
            del lowerings.user_decompositions[op]
        self.eager = Eager(lowerings, modules.nodes_with(module, ("dot_general", "convolution")), precision)
        prepared = passes.prepare(self.captured.graph, lowerings)
        self.graph, self.arguments = prepared.graph, {slot.name for slot in lowered.signature.stored}
        self.sources = dict(zip(graphs.placeholders(self.graph), self.captured.sources))
        written = [self.captured.sources[index] for index in (*self.captured.updated, *prepared.written)]
        keys = [(name, "output") for name in self.captured.structure.output_names()]
        keys += [(source.name, "input" if source.is_input else "state") for source in written]
        self.outputs: dict[Key, Any] = dict(zip(keys, outputs_of(self.graph), strict=True))


class Trial:
    """`given` tells what each placeholder held. `random` is the state that earlier calls left random."""

    def __init__(
        self,
        subject: Subject,
        given: Callable[[Source], Any],
        expected: Mapping[Key, Any],
        draws: bool,
        random: Collection[str] = (),
    ) -> None:
        self.subject, self.given, self.expected, self._draws, self._random = subject, given, expected, draws, random
        self.positions = {key: index for index, key in enumerate(subject.outputs)}
        self.differences: dict[Key, Difference] = {}
        self.allowed: dict[Key, float] = {}
        self.search: Search | None = None
        self.notes: list[str] = []
        self.unlocated: list[Fault] = []
        self.guided: dict[Key, Any] = {}  # eager's results where it takes the back end's free choices

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(
            self.subject.eager, self.subject.graph, list(map(self.given, self.subject.sources.values())), {}
        )

    @functools.cached_property
    def expectation(self) -> Expectation:
        return self.reference.expect(self.reference.output_nodes, self.reference.inputs, self.reference.outputs)

    @functools.cached_property
    def bench(self) -> Bench:
        subject, written = self.subject, {name for name, role in self.subject.outputs if role == "state"}
        weights = {
            node: source._replace(example=self.reference.inputs[node])
            for node, source in subject.sources.items()
            if not source.is_input and source.name not in written
        }
        return Bench(self.reference, subject.captured, subject.options, weights)

    def _new_search(self) -> Search:
        """What the module has folded must not reach the back end through a probe."""
        subject, bench = self.subject, self.bench
        varying = [node for node, each in subject.sources.items() if each.is_input or each.name in subject.arguments]
        varying += [node for node in bench.outline if bench.is_loose_end(node) or graphs.symbols_of([node])]
        bench.fixed = set(subject.graph.nodes) - self.reference.descendants(varying) - subject.sources.keys()
        return Search(bench)

    @functools.cached_property
    def random(self) -> set[Key]:
        """The results that follow from random numbers."""
        if not self._draws:
            return set()
        sources = self.subject.sources.items()
        drawing = [node for node, step in self.reference.outline.items() if step.draws]
        drawing += [node for node, source in sources if not source.is_input and source.name in self._random]
        following = self.reference.descendants(drawing)
        return {key for key, leaf in self.subject.outputs.items() if isinstance(leaf, Node) and leaf in following}

    @functools.cached_property
    def hides_nodes(self) -> bool:
        """Whether a fault could leave every output as it is."""
        outputs = self.subject.outputs.items()
        telling = [leaf for key, leaf in outputs if key not in self.random and is_telling(self.expected.get(key))]
        return bool(hidden_nodes(self.subject.graph, telling))

    def judge(self, actual: Mapping[Key, Any], every_node: bool = False) -> None:
        self.differences = {key: compare(actual[key], value) for key, value in self.expected.items()}
        for key in self.expected:  # until the graph has run
            self.allowed[key] = rounding.tolerance(
                self.subject.eager.stored(rounding.dtype_of(self.expected[key])), FEW
            )
        for key in self.random:
            self.allowed.pop(key, None)
        if self._beyond():
            self._allow(self._beyond(), self.expectation.tight, FEW)
        dropped = [key for key in self.allowed if self._is_dropped(key, actual[key])]
        self.allowed |= dict.fromkeys(dropped, 0.0)
        is_plain = not (self._beyond() or every_node or self._draws or self.hides_nodes)
        if is_plain and max(self.allowed.values(), default=0) <= SLIGHT:
            return
        self.search = search = self._new_search()
        search.find_wrong_results(together=bool(self._beyond()) or self.hides_nodes)
        if not search.has_faults and self._beyond():
            self._follow_choices(search, actual)
        if not search.has_faults and self._beyond() and self._has_steps(search):
            search.find_wrong_combinations(across_steps=True)
        if not search.has_faults and self._beyond():
            self._allow([key for key in self._beyond() if key not in dropped], self.expectation.loose, MANY)
            self._allow_other_counts(actual)
        explained = self.reference.descendants(search.at_fault)
        own = [key for key in dropped if self.subject.outputs.get(key) not in explained]
        self._say_why(own if search.has_faults else self._beyond(), search)

    def compare_draws(self, actual: Mapping[Key, Any], xlas: Mapping[Key, Any]) -> None:
        """Every right back end draws XLA's numbers. So once all nodes are right, XLA stands in for eager after them."""
        if self.search is None or self.search.has_faults or self.search.finder.choices:
            return
        after = self.reference.descendants([node for node, step in self.reference.outline.items() if step.draws])
        jumping = self.reference.descendants([node for node in after if kinds.is_a_step(node) or kinds.samples(node)])
        for key in (key for key in self.expected if key in self.random and self.subject.outputs[key] not in jumping):
            difference = compare(actual[key], xlas[key])
            allowed = 2 * self.expectation.loose(self.positions[key], MANY).of(difference)  # either may be off
            if difference.error > allowed:
                self.expected = {**self.expected, key: xlas[key]}
                self.differences[key], self.allowed[key] = difference, allowed
                self.random.remove(key)
                message = f"{key[0]}: every node is right, and the whole module differs from XLA's with the same draws."
                self.unlocated.append(Fault(WRONG, (), 0, message, difference, allowed))

    def _allow_other_counts(self, actual: Mapping[Key, Any]) -> None:
        for key in filter(self.positions.__contains__, self._beyond()):
            is_recounted = getattr(actual[key], "shape", None) != getattr(self.expected[key], "shape", None)
            if is_recounted and self._graph_agrees(key) and self.expectation.has_unsettled_shape(self.positions[key]):
                self.allowed[key] = self.differences[key].error
                self.notes.append(f"{key[0]} has another size than eager's, which rounding changes in eager too.")

    def locate(self, failure: BackendFailure) -> None:
        """For a call that gave no results."""
        self.unlocated = [Fault(failure.kind, (), 0, failure.message)]
        self.search = search = self._new_search()
        search.find_failures()
        if search.has_faults:
            self.unlocated = []
        search.find_wrong_results(together=True)

    def _beyond(self) -> list[Key]:
        return [key for key, limit in self.allowed.items() if self.differences[key].error > limit]

    def _is_dropped(self, key: Key, actual: Any) -> bool:
        """No rounding explains an update that has left every bit as it was."""
        sources = self.subject.sources.values()
        befores = [self.given(each) for each in sources if key == (each.name, "input" if each.is_input else "state")]
        if self.differences[key].error > self.allowed[key]:
            return any(actual.shape == before.shape and actual.equal(before) for before in befores)
        return any(rounding.is_dropped(before, actual, self.expected[key]) for before in befores)

    def _has_steps(self, search: Search) -> bool:
        return any(search.is_cut(node) and not search.is_cut(node, across_steps=True) for node in self.bench.outline)

    def _allow(self, keys: Sequence[Key], allowance: Callable[[int, int], rounding.Allowance], epsilons: int) -> None:
        for key in filter(self.positions.__contains__, keys):
            self.allowed[key] = max(
                self.allowed[key], allowance(self.positions[key], epsilons).of(self.differences[key])
            )

    def _follow_choices(self, search: Search, actual: Mapping[Key, Any]) -> None:
        """Have eager go the back end's way at each tie. A choice counts only if the inputs that led to it are right."""
        choices, outputs = dict(search.finder.choices), self.reference.output_nodes
        while choices:
            given = {node: value for choice in choices.values() for node, value in choice.results.items()}
            claims = [(node, *pair) for node, choice in choices.items() for pair in choice.inputs.items()]
            guided = self.reference.expect([*outputs, *(each for _, each, _ in claims)], self.reference.inputs | given)
            doubtful = [node for at, (node, _, x) in enumerate(claims, len(outputs)) if not _is_within(guided, at, x)]
            if not doubtful:
                break
            choices = {node: choice for node, choice in choices.items() if node not in doubtful}
        for key in filter(self.positions.__contains__, self._beyond() if choices else ()):
            leaf, at = self.subject.outputs[key], self.positions[key]
            cause = next((node for node in choices if leaf in self.reference.descendants([node])), None)
            if cause and self._graph_agrees(key) and _is_within(guided, at, actual[key]):
                self.guided[key], site = guided.values[at], graphs.site_of(cause)
                self.allowed[key] = self.differences[key].error
                self.notes.append(
                    f"{key[0]} differs, and is as right as eager's: a tie, a near tie or a free choice of sign or "
                    f"order fell the other way at {site.node} ({site.source})."
                )

    def _graph_agrees(self, key: Key) -> bool:
        """With the model itself, as both run in eager."""
        return key in self.positions and _is_within(self.expectation, self.positions[key], self.expected[key])

    def _say_why(self, keys: Sequence[Key], search: Search) -> None:
        results = search.node_results()
        for key in keys:
            if not self._graph_agrees(key):
                self.notes.append(
                    f"{key[0]}: the captured graph differs from the model even in eager PyTorch. Look for Python state "
                    "or branches that torch.export fixed, or for a wrong decomposition of a norm that updates its "
                    "statistics."
                )
                continue
            leaf = self.subject.outputs[key]
            # What the back end has to see to for an update is that it arrives.
            writer = results.get(kinds.maker(leaf)) if key[1] != "output" and isinstance(leaf, Node) else None
            message = (
                f"{key[0]}: every node is right, and only the whole module is not. Look at what spans nodes: the back "
                "end's layouts, its reuse of buffers and its updates in place, and graph passes."
            )
            nodes = (replace(writer, at_fault=True),) if writer else ()
            self.unlocated.append(Fault(WRONG, nodes, 0, message, self.differences[key], self.allowed[key]))


def _is_within(expectation: Expectation, index: int, value: Any) -> bool:
    difference = compare(value, expectation.values[index])
    if difference.error <= expectation.tolerance(index, MANY):
        return True
    return expectation.tight(index, MANY).covers(difference) or expectation.loose(index, MANY).covers(difference)
