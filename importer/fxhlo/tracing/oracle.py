"""Runs the graph so far on the example, to tell which way its call goes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Node

from fxhlo.adapters import storage, tracing
from fxhlo.capture import predicates
from fxhlo.capture.graphs import map_leaves, result_type
from fxhlo.capture.predicates import When, joined_decision, when
from fxhlo.tracing.tape import VARIES, TapeRecorder, Varies
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType, sizes
from fxhlo_maps.rules.control.paths import expect

_CHECKS = (expect, torch.ops.aten._assert_scalar.default)


class Oracle:
    """With `only_fixed`, it runs just the nodes that never vary, which need no weights."""

    def __init__(
        self, recorder: TapeRecorder, inputs: Mapping[str, Any], known: Mapping[sympy.Symbol, int], only_fixed: bool
    ) -> None:
        self._recorder, self._inputs, self._known, self._only_fixed = recorder, inputs, known, only_fixed
        self._start()

    def _start(self) -> None:
        self._values: dict[Node, Any] = {}
        self._sizes: dict[sympy.Symbol, Any] = dict(self._known)
        self._answers: dict[int, bool] = {}  # for each decision, and whether each loop runs
        self._shared: set[int] = set()  # the storages of the fakes whose values are the user's own tensors
        self._last: Node | None = None

    def value(self, node: Node) -> Any:
        self._advance()
        with tracing.in_eager():
            return self._argument(node)

    def item(self, node: Node) -> Any:
        value = self.value(node)
        with tracing.in_eager():
            return value.item()

    def number(self, expression: sympy.Basic) -> Any:
        self._advance()
        return sizes.substituted(expression, self._sizes)

    def takes(self, sides: When) -> bool:
        if sides:
            self._advance()
        return self._takes(sides)

    def _takes(self, sides: When) -> bool:
        return all(self._answers.get(number) is (taken is not False) for number, taken in sides)

    def _advance(self) -> None:
        if not self._shared.isdisjoint(self._recorder.written):
            self._start()
        node = self._last.next if self._last else next(iter(self._recorder.graph.nodes))
        with tracing.in_eager(), torch.random.fork_rng(devices=[]):
            while node.op != "root":
                if node.op == "call_function":
                    node = self._last = self._step(node)
                node = node.next

    def _step(self, node: Node) -> Node:
        """Gives the node to go on after."""
        if self._only_fixed:
            if node.meta[VARIES] == Varies.NEVER and node.target not in _CHECKS:
                self._run(node, node.target)
        elif node.target is predicates.loop_end:
            return self._end_loop(node)
        elif node.target is predicates.loop_start and self._takes(when(node)[:-1]):
            self._run(node, node.target)
            if node.prev.target is not predicates.loop_start:
                self._answers[when(node)[-1].number] = bool(self._values[node])
        elif self._takes(when(node)) and node.target not in _CHECKS:
            self._run(node, node.target)
            if node.target is predicates.decision:
                self._answers[node.args[1]] = bool(self._values[node])
        return node

    def _end_loop(self, first: Node) -> Node:
        ends = [first]
        while ends[-1].next.target is predicates.loop_end and when(ends[-1].next) == when(first):
            ends.append(ends[-1].next)
        number = when(first.args[0])[-1].number
        if not self._takes(when(first)):
            return ends[-1]
        if self._answers[number]:
            self._values |= {end.args[0]: self._argument(end.args[1]).clone() for end in ends}
            self._answers[number] = bool(self._values[first.args[0]])
        if self._answers[number]:
            return ends[-1].args[0]
        self._values |= {end: self._values[end.args[0]] for end in ends}
        return ends[-1]

    def _run(self, node: Node, op: Callable[..., Any]) -> None:
        if (number := joined_decision(node)) is not None:
            value = self._argument(node.args[1 if self._answers[number] else 2]).clone()
        else:
            args, kwargs = map_leaves(self._argument, (node.args, node.kwargs))
            value = op(*args, **kwargs) if op is not operator.getitem else args[0][args[1]]
        self._values[node], kind = value, result_type(node)
        for size, actual in zip(kind.shape, value.shape) if isinstance(kind, TensorType) else [(kind, value)]:
            for symbol in sizes.symbols_in(size) if self._recorder.facts.from_data(size) else ():
                if self._recorder.readers.get(symbol) is node and (size == symbol or isinstance(actual, bool)):
                    self._sizes[symbol] = int(actual) if isinstance(actual, bool) else actual

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):  # a literal, which the model may go on to write to
            return leaf.clone()
        if not isinstance(leaf, Node):
            return sizes.substituted(leaf, self._sizes) if sizes.is_symbolic(leaf) else leaf
        if leaf.op == "placeholder" and leaf not in self._values:
            self._values[leaf] = self._example(leaf)
        if leaf not in self._values:  # the backward pass reads a branch that was not taken
            shape, dtype = result_type(leaf)
            return torch.zeros([self._argument(size) for size in shape], dtype=dtype)
        return self._values[leaf]

    def _example(self, node: Node) -> Any:
        source = self._recorder.sources[node]
        value = self._inputs[source.name] if source.is_input else source.example
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_meta:
            raise UnsupportedError(f"which way the model goes depends on {source.name}, which is on the meta device")
        if (memory := storage.storage_identity(node.meta["val"])) in self._recorder.written or not isinstance(
            value, torch.nn.Parameter
        ):
            return value.detach().clone()
        self._shared.add(memory)
        return value.detach()
