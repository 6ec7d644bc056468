"""Makes one module of many nodes, so that one compilation tests them all."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Captured, SizeFacts, Source, graphs
from fxhlo.capture.marks import MARK_INPUTS, MARK_OUTPUTS
from fxhlo.capture.predicates import when
from fxhlo.checking.replay import Sizes, Step, evaluated
from fxhlo.options import Options
from fxhlo.options.lowerings import Lowerings
from fxhlo.passes.aliasing import changes_view
from fxhlo.pipeline import import_captured
from fxhlo.runtime import Runtime
from fxhlo.signature import Role, Structure
from fxhlo_maps import schemas
from fxhlo_maps.hlo import TensorType, sizes

_CLONE = torch.ops.aten.clone.default
_CONTROL_FLOW = schemas.higher_order("cond"), schemas.higher_order("while_loop")


def _dtype_of(tensor: Node | torch.Tensor) -> torch.dtype:
    return (tensor.meta["val"] if isinstance(tensor, Node) else tensor).dtype


def measured_symbols(step: Step) -> set[Any]:
    """The sizes that this op finds in its data, as `nonzero` does. A slice's new size follows from its bounds."""
    if schemas.returns_view(step.node.target) or torch.Tag.view_copy in getattr(step.node.target, "tags", ()):
        return set()
    literals = sizes.symbols_in(*graphs.leaves((step.node.args, step.node.kwargs)))
    return graphs.symbols_of(step.results) - graphs.symbols_of(step.inputs) - literals


def decomposed_in_place(lowerings: Lowerings) -> dict[schemas.Op, schemas.Op]:
    """The ops such as `relu_` that the user decomposes, each with the op that stands for it in a prepared graph."""
    in_place = [op for op in lowerings.user_decompositions if schemas.writes(op) and not changes_view(op)]
    forms = {op: schemas.functional_form(op) for op in in_place if schemas.parameters(op)[0].written}
    return {op: form for op, form in forms.items() if form is not None}


class Segment:
    """A graph of copies of the user's nodes.

    Dynamic sizes stay symbols, so that each node gets the lowering that it has in the whole module. Numbers that come
    from data are fixed at eager's values.
    """

    def __init__(self, captured: Captured, known: Sizes, weights: Mapping[Node, Source], options: Options) -> None:
        facts, self.model = captured.facts, captured.model
        # The shapes that a branch sees stay as they were traced, so their sizes are dynamic ones here.
        branching = [node for node in captured.graph.nodes if when(node) or node.target in _CONTROL_FLOW]
        seen = [each for node in branching for each in (node, *node.all_input_nodes)]
        inside = [node for node in seen if isinstance(node.meta.get("val"), torch.Tensor)]
        measured = {symbol: known[symbol] for symbol in graphs.symbols_of(inside) & known.keys()}
        self.facts = facts = SizeFacts(measured | facts.examples, facts.ranges)
        self.known, self.weights, self.options = known, weights, options
        self.in_place = decomposed_in_place(Lowerings(options, self.facts))
        self.sandbox = internals.ShapeSandbox(facts.examples, facts.ranges)
        self.rewriter = graphs.Rewriter()
        self.sources: list[Source] = []
        self.arguments: dict[str, Any] = {}
        self._inputs: dict[Any, Node] = {}
        self._first = self.rewriter.graph.call_function(operator.getitem)  # placeholders go before it

    def input(self, node: Node, value: torch.Tensor) -> Node:
        """An argument that holds this value of the node."""
        key = (node, id(value))
        if key not in self._inputs:
            example = self._example(node.meta["val"], value, self.facts.examples)
            weight = self.weights.get(node)
            self._inputs[key] = self._placeholder(node.name, example, value, weight)
        return self._inputs[key]

    def _placeholder(self, name: str, example: Any, value: Any, weight: Source | None = None) -> Node:
        with self.rewriter.graph.inserting_before(self._first):
            node = self.rewriter.graph.placeholder(name)
        node.meta["val"] = example
        self.sources.append(weight or Source(node.name, Role.INPUT, example))
        if weight is None:
            self.arguments[node.name] = value
        self._pass_sizes(graphs.symbols_of([node]))
        return node

    def _pass_sizes(self, symbols: set[Any]) -> None:
        """The shapes of a few tensors need not tell every size, so each is an argument too."""
        for symbol in sorted(symbols & self.facts.examples.keys() - self._inputs.keys(), key=str):
            self._inputs[symbol] = self._first
            self._placeholder(symbol.name, self.sandbox.number(symbol), self.known[symbol])

    def add(self, step: Step, tensor: Callable[[Node], Node]) -> dict[Node, Node]:
        """Copy an op, reading its tensors from `tensor`. Gives the copy of each of its results."""
        if step.node.target in (MARK_INPUTS, MARK_OUTPUTS):  # the other end of its region may not be here
            return {node: tensor(step.node.args[0][node.args[1]]) for node in step.tensors}

        def argument(leaf: Any) -> Any:
            if not isinstance(leaf, Node):
                return self._number(leaf, evaluated(leaf, self.known)) if sizes.is_symbolic(leaf) else leaf
            value = step.inputs[leaf]
            if isinstance(value, torch.Tensor):
                return value if leaf.op == "get_attr" else tensor(leaf)
            kind = graphs.result_type(leaf)
            return self._number(kind, value) if sizes.is_symbolic(kind) else value

        kept = measured_symbols(step) | self.facts.examples.keys()
        self._pass_sizes(graphs.symbols_of(step.results))
        copies: dict[Node, Node] = {}
        for node, value in step.results.items():
            args, kwargs = (
                graphs.map_leaves(argument, (node.args, node.kwargs))
                if node is step.node
                else ((copies[node.args[0]], node.args[1]), {})
            )
            example = self._example(node.meta["val"], value, kept)
            op, original = node.target, node.meta.get(graphs.ORIGINAL_OP)
            if self.in_place.get(original) is op and node in step.tensors and example.dtype == _dtype_of(args[0]):
                op, args = original, (self.rewriter.call(_CLONE, args[:1], {}, node, val=example), *args[1:])
            copies[node] = self.rewriter.call(op, args, kwargs, node, val=example)
        return {node: copies[node] for node in step.tensors}

    def _number(self, size: Any, value: Any) -> Any:
        self._pass_sizes(set(sizes.symbols_in(size)))
        return size if sizes.symbols_in(size) <= self.facts.examples.keys() else value

    def _example(self, traced: Any, value: Any, kept: Any) -> Any:
        """What was traced, with the actual sizes in place of any that use symbols other than `kept`."""
        if isinstance(traced, list | tuple):
            return [self._example(*pair, kept) for pair in zip(traced, value)]
        kind, kept = graphs.type_of(traced), set(kept)
        if not isinstance(kind, TensorType):
            return traced if sizes.symbols_in(kind) <= kept else value
        if sizes.symbols_in(*kind.shape) <= kept:
            return traced
        shape = [size if sizes.symbols_in(size) <= kept else actual for size, actual in zip(kind.shape, value.shape)]
        with self.sandbox.active():
            return torch.empty([self.sandbox.number(size) for size in shape], dtype=kind.dtype)

    def program(self, outputs: Sequence[Node], **changes: Any) -> Runtime:
        """Call it with `arguments.values()`. The `changes` are to the options."""
        graph = self.rewriter.graph
        graph.erase_node(self._first)
        graph.output(list(outputs))
        parameters = dict.fromkeys(self.arguments, pytree.tree_structure(0))
        structure = Structure(parameters, len(parameters), pytree.tree_structure([0] * len(outputs)))
        captured = Captured(graph, self.sources, structure, self.facts, model=self.model)
        return import_captured(captured, replace(self.options, checks=False, **changes))
