"""Whether two calls in one graph compute the same thing, each from its own inputs."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from fxhlo import passes
from fxhlo.adapters.torch_internals import SYMBOLIC
from fxhlo.capture import Captured, graphs, locations
from fxhlo.capture.graphs import leaves, map_leaves, placeholders
from fxhlo.capture.tied_weights import merge_tied_weights
from fxhlo.capture.tracing import call_key
from fxhlo.options import Options
from fxhlo.options.lowerings import Lowerings
from fxhlo.signature.guards import fails
from fxhlo_maps import schemas
from fxhlo_maps.decompositions.aliasing import write_through
from fxhlo_maps.hlo import TensorType, sizes

aten = torch.ops.aten

# The position of an argument whose values do not matter, such as what a copy overwrites.
_GIVES_ONLY_ITS_TYPE = {
    **dict.fromkeys((aten.copy.default, aten.fill.Scalar, aten.fill.Tensor, aten.zero.default), 0),
    **{
        getattr(aten, form.format(name)).default: 0
        for name in ("empty", "zeros", "ones", "full")
        for form in ("new_{}", "{}_like")
    },
    **dict.fromkeys((aten.type_as.default, aten.to.other, aten.expand_as.default, aten.view_as.default), 1),
}


def _without_writes(captured: Captured) -> tuple[Captured, passes.Prepared]:
    captured = merge_tied_weights(captured)
    return captured, passes.prepare(captured.graph, Lowerings(Options(), captured.facts))


def written_weights(captured: Captured) -> list[torch.Tensor]:
    captured, prepared = _without_writes(captured)
    return [source.example for index in prepared.written if not (source := captured.sources[index]).is_input]


class Likeness:
    def __init__(self, captured: Captured) -> None:
        captured, prepared = _without_writes(captured)
        self._facts, nodes = captured.facts, placeholders(prepared.graph)
        self.inputs = [node for node, source in zip(nodes, captured.sources) if source.is_input]
        self.outputs = leaves(prepared.graph.output_node().args[0])
        self._weights = {node: source.example for node, source in zip(nodes, captured.sources) if not source.is_input}
        self._varying = {node for node in self.inputs if not _is_number(node)}  # with data or with random numbers
        self._readers: dict[sympy.Symbol, Node] = {}  # where each size that comes from data is read
        # For the two calls that are being compared: the later one's inputs and sizes, by the first one's.
        self._inputs: Mapping[Node, Node] = {}
        self._renamed: dict[sympy.Symbol, Any] = {}
        for node in prepared.graph.nodes:
            for symbol in _symbols_in(graphs.result_type(node)) - self._facts.examples.keys():
                self._readers.setdefault(symbol, node)
            if draws_numbers(node) or any(source in self._varying for source in self._sources(node)):
                self._varying.add(node)

    def unread_weights(self) -> list[torch.Tensor]:
        """Those on whose values at the start nothing that the graph gives depends."""
        waiting, read = [leaf for leaf in map(_resolved, self.outputs) if isinstance(leaf, Node)], set()
        waiting += [
            self._readers[symbol] for symbol in _symbols_in([*map(_resolved, self.outputs)]) & self._readers.keys()
        ]
        while waiting:
            if (node := waiting.pop()) not in read:
                read.add(node)
                waiting += self._sources(node)
        return [weight for node, weight in self._weights.items() if node not in read]

    def difference(self, first: Sequence[Any], later: Sequence[Any], inputs: Mapping[Node, Node]) -> str | None:
        """The line at which the later results part from the first, if they do. `inputs` pairs those of the calls."""
        pairs = [zip(*(_sizes(graphs.result_type(node)) for node in pair)) for pair in inputs.items()]
        self._inputs = inputs
        self._renamed = {old: new for pair in pairs for old, new in pair if isinstance(old, sympy.Symbol)}
        return self._difference(first, later, by_value=True)

    def _difference(self, first: Sequence[Any], later: Sequence[Any], by_value: bool) -> str | None:
        waiting, seen = [(a, b, "") for a, b in zip(first, later)], set()
        while waiting:
            *pair, line = waiting.pop()
            a, b = map(_resolved, pair)
            if not (isinstance(a, Node) and isinstance(b, Node)):
                ours, theirs = (sorted(_symbols_in(x) & self._readers.keys(), key=self._reader) for x in (a, b))
                if _key(sizes.substituted(a, self._renamed | dict(zip(ours, theirs)))) != _key(b):
                    return line
                for x, y in zip(map(self._reader, ours), map(self._reader, theirs)):
                    if x.target != y.target:
                        return line
                    waiting += [] if (x, y) in seen else _arguments(x, y, line)
                    seen.add((x, y))
            elif (a, b) not in seen and self._inputs.get(a) is not b:
                seen.add((a, b))
                if by_value and not {a, b} & self._varying:
                    if self._difference([a], [b], by_value=False) is not None and not self._are_equal(a, b):
                        return line
                elif _is_same_call(a, b):
                    waiting += _arguments(a, b, line)
                elif a is not b or a in self._varying:
                    return line
        return None

    def _reader(self, symbol: sympy.Symbol) -> Node:
        return self._readers[symbol]

    def _sources(self, node: Node) -> list[Node]:
        """The nodes whose values it needs. A size is no value of the tensor that has it."""
        arguments = [_resolved(leaf) for leaf in _operands(node)]
        readers = [self._readers[symbol] for symbol in _symbols_in(arguments) & self._readers.keys()]
        return [leaf for leaf in arguments if isinstance(leaf, Node)] + readers

    def _are_equal(self, a: Node, b: Node) -> bool:
        """For two tensors that depend on no data, such as a table and the start of a longer one that was cached."""
        examples = self._facts.examples
        try:
            expected = self._value(a, examples)
            is_exact = torch.equal(expected, self._value(b, examples))
            return is_exact and all(torch.allclose(expected, self._value(b, at)) for at in self._other_first_calls())
        except (RuntimeError, TypeError, IndexError):  # the shapes differ, or a weight is on the meta device
            return False

    def _other_first_calls(self) -> Iterator[dict[sympy.Symbol, int]]:
        """Sizes that the first call could have had, with the later one still taking the same branches."""
        examples = self._facts.examples
        symbols = [old for old, new in self._renamed.items() if old != new]
        for group in (symbols, *([symbol] for symbol in symbols)):
            for change in (lambda size: 2 * size, lambda size: size + 1, lambda size: size - 1):
                at = examples | {symbol: change(examples[symbol]) for symbol in group}
                if not any(fails(guard, at) for guard in self._facts.guards):
                    yield at

    def _value(self, node: Node, at: Mapping[sympy.Symbol, int]) -> Any:
        @functools.cache
        def computed(node: Node) -> Any:
            unread = _GIVES_ONLY_ITS_TYPE.get(node.target)
            args = [blank(each) if at == unread else map_leaves(value, each) for at, each in enumerate(node.args)]
            kwargs = map_leaves(value, node.kwargs)
            return self._weights[node] if node.op == "placeholder" else node.target(*args, **kwargs)

        def blank(node: Node) -> torch.Tensor:
            shape, dtype = graphs.result_type(node)
            return torch.zeros([*map(value, shape)], dtype=dtype)

        def value(leaf: Any) -> Any:
            return computed(leaf) if isinstance(leaf := _resolved(leaf), Node) else sizes.substituted(leaf, at)

        with torch.no_grad():
            return value(node)


def _resolved(leaf: Any) -> Any:
    """A number as its expression, a body as itself, and a copy as its original."""
    while isinstance(leaf, Node) and isinstance(original := _copied_by(leaf), Node):
        leaf = original
    if isinstance(leaf, Node) and leaf.op == "get_attr":
        return graphs.attribute(leaf)
    return graphs.result_type(leaf) if isinstance(leaf, Node) and _is_number(leaf) else leaf


def _copied_by(node: Node) -> Any:
    if node.target in (aten.clone.default, aten.alias.default, aten.detach.default):
        return node.args[0]
    if node.target is operator.getitem and node.args[0].target is aten.broadcast_tensors.default:
        given = node.args[0].args[0][node.args[1]]
        return given if graphs.result_type(given) == graphs.result_type(node) else None
    is_whole = node.target is aten.copy.default or (node.target is write_through and node.args[2] is aten.alias.default)
    is_whole = is_whole and isinstance(node.args[1], Node)
    return node.args[1] if is_whole and graphs.result_type(node.args[1]) == graphs.result_type(node) else None


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (int, float, *SYMBOLIC))


def _is_same_call(a: Node, b: Node) -> bool:
    """One draw that serves both calls is not what the program does, which draws again."""
    nests = [map_leaves(lambda leaf: None, (node.args, dict(node.kwargs))) for node in (a, b)]
    return (
        a.op == b.op == "call_function"
        and a.target == b.target
        and nests[0] == nests[1]
        and len(_operands(a)) == len(_operands(b))
        and not (a is b and draws_numbers(a))
    )


def _arguments(a: Node, b: Node, line: str) -> list[tuple[Any, Any, str]]:
    site = graphs.site_of(b)
    line = site.source if site.file and locations.is_users_file(site.file) else line
    return [(x, y, line) for x, y in zip(_operands(a), _operands(b))]


def _operands(node: Node) -> list[Any]:
    operands = leaves((node.args, node.kwargs))
    if (at := _GIVES_ONLY_ITS_TYPE.get(node.target)) is None:
        return operands
    kind = graphs.result_type(node)
    return [*kind.shape, kind.dtype, *operands[:at], *operands[at + 1 :]]


def draws_numbers(node: Node) -> bool:
    """Dropout and attention are declared random even where they are told to drop nothing."""
    if not schemas.has_schema(node.target) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    arguments = schemas.bind(node.target, node.args, node.kwargs)
    return arguments.get("train", True) is not False and arguments.get("dropout_p", 1) != 0


def _key(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, repr(leaf.tolist())
    if not isinstance(leaf, GraphModule):
        return call_key(leaf)
    positions = {node: index for index, node in enumerate(leaf.graph.nodes)}

    def argument(each: Any) -> Any:
        return (Node, positions[each]) if isinstance(each, Node) else _key(each)

    return [
        _key(graphs.attribute(node))
        if node.op == "get_attr"
        else (node.target, map_leaves(argument, (node.args, node.kwargs)))
        for node in positions
        if node.op != "placeholder"
    ]


def _sizes(nest: Any) -> list[Any]:
    return [size for kind in leaves(nest) for size in (kind.shape if isinstance(kind, TensorType) else [kind])]


def _symbols_in(nest: Any) -> set[sympy.Symbol]:
    return sizes.symbols_in(*_sizes(nest))
