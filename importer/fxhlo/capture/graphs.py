"""Reading FX nodes, and building one graph from another."""

import functools
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from fxhlo.adapters.torch_internals import expression
from fxhlo_maps.hlo import TensorType, sizes
from fxhlo_maps.hlo.builder import Site
from fxhlo_maps.schemas import Op, op_name

_FRAME = re.compile(r'File "(.*?)", line (\d+), in [^\n]*(?:\n(?!\s*File ") *([^\n]*))?', re.DOTALL)
_TORCH_FOLDER = f"{os.sep}torch{os.sep}"
_TORCH_FRAME = re.compile(
    rf"-packages{re.escape(_TORCH_FOLDER)}|^{re.escape(os.path.dirname(torch.__file__) + os.sep)}|^<eval_with_key"
)
# The key in a node's metadata for the op that the user's graph held, where a pass has replaced it.
ORIGINAL_OP = "fxhlo_original_op"
# Marks a view that was taken again after a write, away from the module call that first took it.
REREAD = "fxhlo_reread"


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply a function to everything inside lists, tuples and dicts."""
    if isinstance(nest, list):
        return [map_leaves(function, item) for item in nest]
    if isinstance(nest, tuple) and not isinstance(nest, TensorType):
        return tuple([map_leaves(function, item) for item in nest])
    if isinstance(nest, dict):
        return {key: map_leaves(function, item) for key, item in nest.items()}
    return function(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def type_of(example: Any) -> Any:
    """A tensor as a `TensorType`, a number as a size, and several results as a list."""
    if isinstance(example, torch.Tensor):
        return TensorType(
            tuple([size if type(size) is int else expression(size) for size in example.shape]), example.dtype
        )
    if isinstance(example, list | tuple):
        return [type_of(item) for item in example]
    return expression(example)


def result_type(node: Node) -> Any:
    return type_of(node.meta.get("val"))


def symbols_of(nodes: Iterable[Node]) -> set[Any]:
    """Those in the types of their results."""
    kinds = leaves([result_type(node) for node in nodes])
    return sizes.symbols_in(*(size for kind in kinds for size in getattr(kind, "shape", [kind])))


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def attribute(node: Node) -> Any:
    """What a `get_attr` node refers to."""
    return operator.attrgetter(node.target)(node.graph.owning_module)


def with_bodies(graph: Graph) -> list[Graph]:
    modules = graph.owning_module.modules() if graph.owning_module else ()
    return list({graph, *(module.graph for module in modules if isinstance(module, torch.fx.GraphModule))})


def site_of(node: Node) -> Site:
    modules = node.meta.get("nn_module_stack")
    path = next(reversed(modules.values()))[0] if modules else ""
    op = _name(node.meta.get(ORIGINAL_OP, node.target))
    return Site(node.name, op, path, *_users_frame(node.meta.get("stack_trace") or ""))


_name = functools.lru_cache(4096)(op_name)


@functools.lru_cache(4096)
def _users_frame(stack_trace: str) -> tuple[str, int, str]:
    """The innermost frame outside torch, if there is one."""
    frames = _FRAME.findall(stack_trace)
    if not frames:
        return "", 0, ""
    file, line, code = next((frame for frame in reversed(frames) if not _TORCH_FRAME.search(frame[0])), frames[-1])
    return file, int(line), code.strip()


class Rewriter:
    """Builds a new graph. The caller's graph is never edited."""

    def __init__(self) -> None:
        self.graph = Graph()

    def placeholder(self, like: Node) -> Node:
        node = self.graph.placeholder(like.name)
        node.meta = dict(like.meta)
        return node

    def call(self, op: Op, args: Iterable[Any], kwargs: Mapping[str, Any], like: Node, **meta: Any) -> Node:
        """A node that stands for `like`, or for a part of it: errors and locations name the user's op and line."""
        node = self.graph.create_node("call_function", op, tuple(args), dict(kwargs), like.name)
        node.meta = {ORIGINAL_OP: like.target, **like.meta, **meta}
        return node

    def item(self, several: Node, index: int) -> Node:
        return self.call(operator.getitem, (several, index), {}, several, val=several.meta["val"][index])
