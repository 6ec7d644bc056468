"""For tile-based accelerators, which repeat where XLA broadcasts.

A repeat works on row-major tensors, and every other op on tiled ones. A program's inputs and outputs are row-major.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, TensorType, Value
from fxhlo_maps.targets.target import Target

aten = torch.ops.aten

ROW_MAJOR, TILE = "row_major", "tile"
_EXPANDS = {aten.expand.default, aten.expand_as.default, aten.expand_copy.default, aten.broadcast_to.default}
# These emit nothing, provided that they keep the shape and the dtype.
_COPIES = {aten.alias, aten.clone, aten.contiguous, aten.detach, aten.lift_fresh_copy, aten.to, aten._to_copy}
_COPIES |= {aten.type_as, aten.view, aten.reshape, aten.slice}


# Two ops of our own. Each is a torch function, which says what it gives, and a rule.
def repeat(x: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return x.expand(shape)


def to_layout(x: torch.Tensor, layout: str) -> torch.Tensor:
    return x.clone()


def repeat_rule(x: Value, shape: list[Size], *, out: TensorType) -> Value:
    before = (1,) * (len(out.shape) - x.rank) + x.shape
    repeats = [new if old == 1 else 1 for old, new in zip(before, out.shape)]
    return hlo.composite("tiled.repeat", lambda x: hlo.broadcast_to(x, out.shape), [x], {"repeats": repeats})[0]


def to_layout_rule(x: Value, layout: str) -> Value:
    """A layout says how a tensor lies in memory, so the values stay as they are."""
    return hlo.composite("tiled.to_layout", lambda x: x, [x], {"layout": layout})[0]


def expand_by_repeating(graph: Graph) -> None:
    for node in graph.nodes:
        if _changes_nothing(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target in _EXPANDS:
            node.target, node.args, node.kwargs = repeat, (node.args[0], list(node.meta["val"].shape)), {}


def _changes_nothing(node: Node) -> bool:
    if node.target is aten.dropout.default:
        return not node.args[2]
    if node.target not in _EXPANDS and getattr(node.target, "overloadpacket", None) not in _COPIES:
        return False
    if not isinstance(node.args[0], Node):
        return False
    old, new = node.args[0].meta["val"], node.meta["val"]
    return (old.dtype, old.dim()) == (new.dtype, new.dim()) and statically_known_true(sym_eq(old.shape, new.shape))


def convert_layouts(graph: Graph) -> None:
    """Convert a tensor once, for all the consumers that need its other layout."""
    converted: dict[Node, Node] = {}
    for node in list(graph.nodes):
        needed = _layout(node)
        for source in node.all_input_nodes if _reads_data(node) else ():
            if isinstance(source.meta.get("val"), torch.Tensor) and _layout(source) != needed:
                if source not in converted:
                    with graph.inserting_before(node):
                        converted[source] = graph.call_function(to_layout, (source, needed))
                node.replace_input_with(source, converted[source])


def _layout(node: Node) -> str:
    """What a node needs, which is also what it gives. A branch or a loop body is a program of its own."""
    if node.target is operator.getitem:
        return _layout(node.args[0])
    has_bodies = any(_is_body(argument) for argument in node.args)
    return ROW_MAJOR if node.op != "call_function" or node.target is repeat or has_bodies else TILE


def _is_body(argument: Any) -> bool:
    is_attribute = isinstance(argument, Node) and argument.op == "get_attr"
    return isinstance(argument, GraphModule) or (
        is_attribute and not isinstance(argument.meta.get("val"), torch.Tensor)
    )


def _reads_data(node: Node) -> bool:
    return node.target not in (aten.sym_size.int, aten.sym_numel.default, aten._assert_tensor_metadata.default)


TILED = Target(rules={repeat: repeat_rule, to_layout: to_layout_rule}, passes=[expand_by_repeating, convert_layouts])
