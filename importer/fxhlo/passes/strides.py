"""Writes whose reach depends on how the inputs lie in memory.

`x.reshape(-1)` is a view of a contiguous `x`, and a copy of a transposed one. That shows only if one of the two is
written to and the other is read afterwards.
"""

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from fxhlo.capture.graphs import placeholders, result_type, site_of
from fxhlo.capture.tracing import Tracer
from fxhlo.passes.aliasing import Aliases, changes_view, written_tensors
from fxhlo_maps import schemas
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import Guard

aten = torch.ops.aten

_RESHAPES = {aten.reshape.default, aten.reshape_as.default, aten.flatten.using_ints}
_CONVERSIONS = set(schemas.overloads(aten.to))
VIEW_OR_COPY = {*_RESHAPES, *_CONVERSIONS, aten.contiguous.default, aten.ravel.default}
# Their results lie in one way, however their operands do.
_FIXED_LAYOUT = {
    *(aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.embedding, aten.contiguous),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
}


def deciding_inputs(graph: Graph, aliases: Aliases) -> tuple[tuple[int, ...], bool]:
    """The positions of the placeholders that must lie as in the trace, and whether strides decide any write at all.

    What sizes must satisfy goes to the tracer.
    """
    found: set[Node] = set()
    for node in (deciding := _deciding_nodes(graph, aliases)):
        found.update(_inputs_behind(node))
        _keep_copying(node, aliases.tracer)
    return tuple(index for index, node in enumerate(placeholders(graph)) if node in found), bool(deciding)


def _keep_copying(node: Node, tracer: Tracer) -> None:
    """An axis of size 1 lies anywhere, so it can turn a copy into a view."""
    shape, site = result_type(node.args[0]).shape, site_of(node)
    symbols = sorted(sizes.symbols_in(*shape) & tracer.examples.keys(), key=str)
    reason = f"{site.op} would give a view at {site.brief_source}"
    for size in shape:  # one such as `n - 1`
        if sizes.is_symbolic(size) and not size.is_Symbol and sizes.substituted(size, tracer.examples) != 1:
            tracer.assumed.append(Guard(sympy.Ne(size, 1), reason))
    for count in range(1, len(symbols) + 1):
        for ones in itertools.combinations(symbols, count):
            with contextlib.suppress(RuntimeError):  # no call has these sizes
                if tracer.aliased_inputs(node, dict.fromkeys(ones, 1)) != tracer.aliased_inputs(node):
                    tracer.assumed.append(Guard(sympy.Or(*(sympy.Ne(symbol, 1) for symbol in ones)), reason))


def _deciding_nodes(graph: Graph, aliases: Aliases) -> list[Node]:
    """The nodes for which it matters whether they give a view or a copy."""
    choices = [node for node in graph.nodes if _depends_on_strides(node)]
    writes = defaultdict(list)
    for node in graph.nodes if choices else ():
        for tensor in written_tensors(node) if schemas.writes(node.target) and not changes_view(node.target) else ():
            if isinstance(tensor, Node):
                writes[aliases.root(tensor)].append((node, tensor))

    def matters(choice: Node) -> bool:
        root = aliases.root(choice.args[0])
        later = [(write, tensor) for write, tensor in (*writes[root], *writes[choice]) if write > choice]
        if not later:
            return False
        if choice.target in _CONVERSIONS:  # where it returns its own argument, the graph no longer tells them apart
            return True
        result = _with_views(choice, aliases)
        source = _with_views(root, aliases) - result
        return any(
            (tensor in result and root.op == "placeholder")
            or any(reader > write for other in (source if tensor in result else result) for reader in other.users)
            for write, tensor in later
        )

    return list(filter(matters, choices))


def _inputs_behind(node: Node) -> Iterator[Node]:
    """The placeholders on whose strides those of this node's operand may depend."""
    waiting, seen = [node.args[0]], set()
    while waiting:
        node = waiting.pop()
        if node in seen or not isinstance(node.meta.get("val"), torch.Tensor | list | tuple):
            continue
        seen.add(node)
        if node.op == "placeholder":
            yield node
        elif schemas.writes(node.target):
            waiting += written_tensors(node)
        elif getattr(node.target, "overloadpacket", None) not in _FIXED_LAYOUT:
            waiting += node.all_input_nodes


def may_choose(op: schemas.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call looks at strides to choose between a view and a copy."""
    if op not in _CONVERSIONS:
        return op in VIEW_OR_COPY
    arguments = schemas.bind(op, args, kwargs)
    return arguments["memory_format"] not in (None, torch.preserve_format) and not arguments["copy"]


def _depends_on_strides(node: Node) -> bool:
    if not (may_choose(node.target, node.args, node.kwargs) and isinstance(node.args[0], Node)):
        return False
    if node.target in _RESHAPES:  # one that only splits axes is always a view
        old, new = ({1, *itertools.accumulate(result_type(x).shape, operator.mul)} for x in (node.args[0], node))
        return not old <= new
    return True


def _with_views(node: Node, aliases: Aliases) -> set[Node]:
    found, waiting = {node}, [node]
    while waiting:
        users = list(waiting.pop().users)
        items = [item for user in users for item in user.users if item.target is operator.getitem]
        for user in (*users, *items):
            if user not in found and aliases.base(user) in found:
                found.add(user)
                waiting.append(user)
    return found
