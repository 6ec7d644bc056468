"""Which tensors of a graph share memory."""

import operator
from typing import Any

import torch
from torch.fx import Node

from fxhlo.adapters.torch_internals import example_value
from fxhlo.capture.graphs import leaves
from fxhlo.capture.tracing import Tracer
from fxhlo_maps import schemas

aten = torch.ops.aten

# A literal is a new tensor on each call, although its op is declared a view.
_COPIES = {aten.lift_fresh.default}
_UNDECLARED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}


def changes_view(op: schemas.Op) -> bool:
    """Whether an in-place op, such as `squeeze_`, changes how its tensor sees memory and leaves the memory alone."""
    return schemas.writes(op) and torch.Tag.inplace_view in op.tags


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether, in the example call, a step along one axis falls within the memory that the finer axes span."""
    axes = [(example_value(step), example_value(size)) for step, size in zip(tensor.stride(), tensor.shape)]
    if any(step is None or not size for step, size in axes):
        return False  # it is empty, or its sizes come from data
    span = 1
    for step, size in sorted(axis for axis in axes if axis[1] > 1):
        if step < span:
            return True
        span += step * (size - 1)
    return False


def written_tensors(node: Node) -> list[Any]:
    arguments = schemas.bind(node.target, node.args, node.kwargs)
    return leaves([arguments[each.name] for each in schemas.parameters(node.target) if each.written])


def producer(node: Node) -> tuple[Node, int | None]:
    """The call that made a tensor, and its position if the call made several."""
    return node.args if node.target is operator.getitem else (node, None)


class Aliases:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._bases: dict[Node, Node | None] = {}

    def base(self, node: Node) -> Node | None:
        """The tensor that this one is a view of, or is the same as."""
        if node not in self._bases:
            is_tensor = node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
            base = self._base(*producer(node)) if is_tensor else None
            self._bases[node] = base if isinstance(base, Node) else None
        return self._bases[node]

    def _base(self, call: Node, index: int | None) -> Any:
        op = call.target
        if schemas.writes(op):
            return written_tensors(call)[index or 0]
        if schemas.is_composite(op):
            return self.tracer.aliased_inputs(call)[index or 0]
        is_view = op in _UNDECLARED_VIEWS or (schemas.returns_view(op) and op not in _COPIES)
        return call.args[0] if is_view else None

    def root(self, node: Node) -> Node:
        """The tensor that owns this one's memory."""
        while (base := self.base(node)) is not None:
            node = base
        return node
