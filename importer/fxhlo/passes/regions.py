"""Nests the branches and loops of a flat graph that is free of writes, as `cond` and `while_loop`."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxhlo.capture import predicates
from fxhlo.capture.graphs import ORIGINAL_OP, leaves, map_leaves, placeholders, result_type, symbols_of
from fxhlo.capture.predicates import WHEN, Side, When, joined_decision, when
from fxhlo_maps.schemas import higher_order

aten = torch.ops.aten


def has_regions(graph: Graph) -> bool:
    return any(when(node) or node.target is predicates.decision for node in graph.nodes)


def nested(flat: Graph) -> Graph:
    graph = Graph()
    graph.output(graph.graph_copy(flat, {}))
    _look_through_joins(graph)
    _remove_unused(graph)
    _hoist_measurements(graph)
    result = Graph()
    copies = {node: _placeholder(result, node) for node in placeholders(graph)}
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    _Nester(nodes).emit(nodes, 0, result, copies)
    result.output(_copied(graph.output_node().args[0], copies))
    return result


def _look_through_joins(graph: Graph) -> None:
    """On one side of a decision, a join on that decision is that side's value."""

    def seen(leaf: Any, sides: When) -> Any:
        taken = dict(sides)
        while (number := joined_decision(leaf)) in taken:
            leaf = leaf.args[1 if taken[number] else 2]
        return leaf

    for node in graph.nodes:
        if (number := joined_decision(node)) is not None:
            pairs = zip(node.args[1:], (True, False))
            node.args = (node.args[0], *(seen(each, (*when(node), Side(number, taken))) for each, taken in pairs))
        elif sides := when(node):
            node.args, node.kwargs = map_leaves(functools.partial(seen, sides=sides), (node.args, node.kwargs))


def _remove_unused(graph: Graph) -> None:
    """Every variable is joined, and most are not read again."""
    for node in reversed(graph.nodes):
        is_join = joined_decision(node) is not None or node.target in (aten.item.default, predicates.number)
        if is_join and not node.users:
            graph.erase_node(node)


def _hoist_measurements(graph: Graph) -> None:
    """A size is measured before the module is compiled, and so whichever branch is taken."""
    known = symbols_of(placeholders(graph))
    for node in graph.nodes:
        if node.target is operator.getitem:
            node.meta[WHEN] = when(node.args[0])
        elif new := symbols_of([node]) - known:
            sides = when(node)
            node.meta[WHEN] = sides[: max((at for at, side in enumerate(sides, 1) if side.taken is None), default=0)]
            known |= new


@dataclass
class _Region:
    """Nodes in a row that lie under one decision or in one loop, and the joins or the loop's ends that follow."""

    number: int
    nodes: list[Node] = field(default_factory=list)
    ends: list[Node] = field(default_factory=list)

    def is_ended_by(self, node: Node) -> bool:
        if node.target is predicates.loop_end:
            return when(node.args[0])[-1].number == self.number
        return joined_decision(node) == self.number


def _grouped(nodes: Iterable[Node], depth: int) -> list[Node | _Region]:
    items: list[Any] = []
    for node in nodes:
        last = items[-1] if items and isinstance(items[-1], _Region) else None
        if len(sides := when(node)) > depth:
            if last is None or last.number != sides[depth].number:
                items.append(last := _Region(sides[depth].number))
            last.nodes.append(node)
        elif last and last.is_ended_by(node):
            last.ends.append(node)
        else:
            items.append(node)
    return items


class _Nester:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.decisions = {node.args[1]: node for node in nodes if node.target is predicates.decision}
        self._under: defaultdict[Node | None, list[Node]] = defaultdict(list)  # the nodes under each decision
        for node in nodes:
            for side in when(node):
                self._under[self.decisions.get(side.number)].append(node)

    def emit(self, nodes: Iterable[Node], depth: int, graph: Graph, copies: dict[Node, Any]) -> None:
        """Append these nodes, which all lie under the same `depth` sides."""
        for item in _grouped(nodes, depth):
            if isinstance(item, _Region):
                (self._branch if item.number in self.decisions else self._loop)(item, depth, graph, copies)
            elif item.target is predicates.decision:
                copies[item] = _copied(item.args[0], copies)
            else:
                args, kwargs = _copied((item.args, item.kwargs), copies)
                copies[item] = _call(graph, item.target, args, kwargs, item)

    def _branch(self, region: _Region, depth: int, graph: Graph, copies: dict[Node, Any]) -> None:
        inside = {*region.nodes, *region.ends}
        escaping = [node for node in region.nodes if not inside.issuperset((*node.users, *self._under.get(node, ())))]
        for number in [node for node in escaping if node.target is predicates.number]:  # cheaper to work out again
            copies[number] = result_type(number)
            escaping.remove(number)
        operands = self._outside([*region.nodes, *(each for end in region.ends for each in end.args[1:])], region)
        bodies = []
        for taken in (True, False):
            nodes = [node for node in region.nodes if when(node)[depth].taken is taken]
            body, own = self._body(operands, nodes, depth)
            results = [*escaping, *(end.args[1 if taken else 2] for end in region.ends)]
            body.output(tuple(own[each] if each in own else _zeros(body, each) for each in results))
            bodies.append(_Body(body))
        arguments = copies[decision := self.decisions[region.number]], *bodies, _copied(operands, copies)
        self._call_with_bodies("cond", arguments, decision, [*escaping, *region.ends], graph, copies)

    def _loop(self, region: _Region, depth: int, graph: Graph, copies: dict[Node, Any]) -> None:
        carried = [end.args[0] for end in region.ends]
        nodes = [node for node in region.nodes if node not in carried]
        operands = [*carried, *self._outside([*nodes, *(end.args[1] for end in region.ends)], region)]
        test, own = self._body(operands, [], depth)
        test.output(own[carried[0]])
        body, own = self._body(operands, nodes, depth)
        body.output(tuple(own[end.args[1]] for end in region.ends))
        starts, others = [each.args[0] for each in carried], operands[len(carried) :]
        arguments = _Body(test), _Body(body), *_copied((tuple(starts), tuple(others)), copies)
        self._call_with_bodies("while_loop", arguments, carried[0], region.ends, graph, copies)

    def _outside(self, nodes: Sequence[Node], region: _Region) -> list[Node]:
        """Those of these nodes, and of what the region's own among them read, that lie outside it."""
        inside, found = set(region.nodes), dict[Node, None]()
        for node in nodes:
            deciding = [self.decisions.get(side.number) for side in when(node)[self._depth(region) + 1 :]]
            read = [*node.all_input_nodes, *filter(None, deciding)] if node in inside else [node]
            found |= dict.fromkeys(each for each in read if each not in inside)
        return list(found)

    @staticmethod
    def _depth(region: _Region) -> int:
        return [side.number for side in when(region.nodes[0])].index(region.number)

    def _body(self, operands: Sequence[Node], nodes: Sequence[Node], depth: int) -> tuple[Graph, dict[Node, Any]]:
        body = Graph()
        own = {node: _placeholder(body, node) for node in operands}
        self.emit(nodes, depth + 1, body, own)
        return body, own

    @staticmethod
    def _call_with_bodies(
        name: str, arguments: Any, like: Node, results: Sequence[Node], graph: Graph, copies: dict[Node, Any]
    ) -> None:
        call = _call(graph, higher_order(name), arguments, {}, like, val=[each.meta["val"] for each in results])
        call.meta.pop(ORIGINAL_OP, None)
        for index, result in enumerate(results):
            copies[result] = _call(graph, operator.getitem, (call, index), {}, result)


def _copied(nest: Any, copies: dict[Node, Any]) -> Any:
    return map_leaves(lambda leaf: copies[leaf] if isinstance(leaf, Node) else leaf, nest)


def _placeholder(graph: Graph, like: Node) -> Node:
    node = graph.placeholder(like.name)
    node.meta = {key: value for key, value in like.meta.items() if key != WHEN}
    return node


def _call(graph: Graph, op: Any, args: Any, kwargs: Any, like: Node, **meta: Any) -> Node:
    node = graph.create_node("call_function", op, tuple(args), dict(kwargs), like.name)
    node.meta = {key: value for key, value in like.meta.items() if key != WHEN} | meta
    return node


def _zeros(graph: Graph, like: Node) -> Node:
    (kind,) = leaves(result_type(like))
    return _call(graph, aten.zeros.default, (list(kind.shape),), {"dtype": kind.dtype}, like)


class _Body(GraphModule):
    """It is lowered or replayed node by node, and its sizes are expressions that no Python source could spell."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(torch.nn.Module(), graph)

    def recompile(self) -> None:
        pass
