"""Replaces each write by the op that returns the new value, without tracing the graph again.

A write to a view is carried up to the tensor that owns the memory. Any other view of that memory is taken afresh when
it is next read. Only memory that is written to, or addressed by `as_strided`, is followed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fxhlo.adapters.torch_internals import UnsupportedOperatorException, expression
from fxhlo.capture.graphs import REREAD, Rewriter, attribute, map_leaves, placeholders, result_type, site_of
from fxhlo.capture.tracing import Tracer, argument_types
from fxhlo.passes.aliasing import Aliases, changes_view, overlaps_itself, producer, written_tensors
from fxhlo_maps import schemas
from fxhlo_maps.decompositions.aliasing import is_invertible, read_storage, resize_storage, write_through
from fxhlo_maps.errors import UnsupportedError

aten = torch.ops.aten

_STORAGE_VIEWS = {aten.as_strided.default, aten.as_strided_.default, torch.ops.prims.as_strided.default}
_STORAGE_SCATTERS = {aten.as_strided_scatter.default, torch.ops.prims.as_strided_scatter.default}
_RESIZES = {aten.resize_.default, aten.resize_as_.default, aten.resize.default, aten.resize_as.default}
STORAGE_READS = {*_STORAGE_VIEWS, *_STORAGE_SCATTERS, *_RESIZES, aten.as_strided_copy.default}
# These mean the same however often they reach one element.
_FILLS = {aten.fill_, aten.zero_, aten.masked_fill_, aten.index_fill_, aten.index_put_}


@dataclass(eq=False)
class Followed:
    """One tensor of the eager program."""

    value: Node  # in the new graph; out of date if `writes` is behind the root's
    base: Followed | None = None
    view: Node | None = None  # how this was taken from the base
    viewed: Node | None = None  # the base's value among the arguments of that view
    writes: int = 0
    owner: Node | None = None  # for a root, the node whose strides say how it lies in memory

    @property
    def root(self) -> Followed:
        tensor = self
        while tensor.base:
            tensor = tensor.base
        return tensor

    def view_arguments(self, base: Any) -> Any:
        """The args and kwargs that take the same view of another base."""
        call, _ = producer(self.view)
        return map_leaves(lambda leaf: base if leaf is self.viewed else leaf, (call.args, call.kwargs))


def _rewritable(op: schemas.Op) -> bool:
    """The walker reports any other write as unsupported."""
    return schemas.writes(op) and schemas.functional_form(op) is not None


class Functionalizer(Rewriter):
    def __init__(self, source: Graph, tracer: Tracer) -> None:
        super().__init__()
        self.source, self.tracer, self.aliases = source, tracer, Aliases(tracer)
        self.copies: dict[Node, Any] = {}
        self.tensors: dict[Node, Followed] = {}
        self.addressed: set[Node] = set()
        # For each input that is followed: its placeholder, and the node that has its present shape and strides.
        self.given: dict[Followed, tuple[Node, Node]] = {}
        # For each root that is followed, the last node at which that matters.
        self.followed_until = {
            self.aliases.root(tensor): node
            for node in filter(self.concerns, source.nodes)
            for tensor in (written_tensors(node) if schemas.writes(node.target) else node.args[:1])
            if isinstance(tensor, Node)
        }
        self.open_roots: dict[Followed, Node] = {}
        # For each call, the value and count of writes that its followed inputs had at the time.
        self.taken: dict[Node, dict[Node, tuple[Node, int]]] = {}

    @staticmethod
    def concerns(node: Node) -> bool:
        return _rewritable(node.target) or node.target in STORAGE_READS

    def run(self) -> tuple[tuple[int, ...], bool, tuple[int, ...]]:
        """Returns the fields of `Prepared` that follow the graph."""
        for node in self.source.nodes:
            self.reach(node)
            if node.op == "placeholder":
                self.copies[node] = self.placeholder(node)
            elif node.op == "get_attr":
                self.copies[node] = attribute(node)
            elif node.op == "call_function":
                self._visit(node)
            if node in self.followed_until:
                self.tensors[node] = Followed(self.copies[node], owner=node)
                self.open_roots[self.tensors[node]] = self.followed_until[node]
                if node.op == "placeholder":
                    self.given[self.tensors[node]] = node, node
        for placeholder, changed in self.given.values():
            if _layout(placeholder) != _layout(changed):
                raise _refusal(changed, "changes the shape or strides of an input or a weight")
        inputs = dict(enumerate(placeholders(self.source)))
        written = {index: self.tensors[node].root for index, node in inputs.items() if node in self.tensors}
        written = {index: tensor for index, tensor in written.items() if tensor.writes}
        outputs = self._current(self.source.output_node().args[0])
        self.graph.output((outputs, [tensor.value for tensor in written.values()]) if written else outputs)
        return tuple(written), bool(self.addressed), tuple(i for i, node in inputs.items() if node in self.addressed)

    def reach(self, node: Node) -> None:
        """Called before each node is rewritten."""

    def _current(self, nest: Any) -> Any:
        def value(leaf: Any) -> Any:
            if not isinstance(leaf, Node):
                return leaf
            return self._read(self.tensors[leaf]) if leaf in self.tensors else self.copies[leaf]

        return map_leaves(value, nest)

    def _visit(self, node: Node) -> None:
        call, index = producer(node)
        op = node.target
        if op in _RESIZES:
            self._resize(node)
        elif op in _STORAGE_SCATTERS:
            self._scatter_to_storage(node)
        elif op in STORAGE_READS:
            self._address(node, *schemas.bind(op, node.args, node.kwargs).values())
        elif _rewritable(op):
            (self._change_view if changes_view(op) else self._assign)(node)
        elif index is not None and _rewritable(call.target):
            self.tensors[node] = self.tensors[written_tensors(call)[index]]
        else:
            self._copy(node, op)
            if self.taken.get(call):
                self._follow(node, self.aliases.base(node))

    def _copy(self, node: Node, op: schemas.Op) -> None:
        self.copies[node] = self.call(op, self._current(node.args), self._current(node.kwargs), node)
        followed = {source: self.tensors[source] for source in node.all_input_nodes if source in self.tensors}
        self.taken[node] = {
            source: (tensor.value, tensor.writes)
            for source, tensor in followed.items()
            if node <= self.open_roots[tensor.root]
        }

    def _follow(self, node: Node, base: Node | None) -> None:
        if base in self.taken[producer(node)[0]]:
            parent, view = self.tensors[base], self.copies[node]
            self.tensors[node] = Followed(view, parent, view, *self.taken[producer(node)[0]][base])

    def _storage(self, tensor: Node, shape: Any, strides: Any, offset: Any) -> tuple[Followed, tuple[Any, ...]]:
        """`as_strided` ignores the view that it is given and addresses the root's memory, with these arguments."""
        root = self.tensors[tensor].root
        self.addressed.add(root.owner)
        _, steps, first = _layout(root.owner)
        return root, (
            [first, *steps],
            *self._current((shape, strides, _layout(tensor)[2] if offset is None else offset)),
        )

    def _address(self, node: Node, tensor: Node, *layout: Any) -> None:
        root, arguments = self._storage(tensor, *layout)
        self.copies[node] = view = self.call(read_storage, (root.value, *arguments), {}, node)
        if schemas.returns_view(node.target):
            self.tensors[node] = Followed(view, root, view, root.value, root.writes)
        if changes_view(node.target):
            self._rebind(tensor, node)

    def _scatter_to_storage(self, node: Node) -> None:
        tensor, new, *layout = schemas.bind(node.target, node.args, node.kwargs).values()
        root, arguments = self._storage(tensor, *layout)
        write = (root.value, self._current(new), read_storage, (..., *arguments), dict[str, Any](), None)
        result = self.call(write_through, write, {}, node, val=root.value.meta["val"])
        if self.tensors[tensor] is not root:
            result = self.call(read_storage, (result, *self._storage(tensor, *_layout(tensor))[1]), {}, node)
        self.copies[node] = result

    def _resize(self, node: Node) -> None:
        """Memory can grow only if no other tensor shares it. If one does, the result is a view of what is there."""
        source, (shape, strides, _) = node.args[0], _layout(node)
        tensor, in_place = self.tensors[source], changes_view(node.target)
        shared = tensor in self.given or {each for each in self.tensors.values() if each.root is tensor} != {tensor}
        if in_place and shared:
            self._address(node, source, shape, strides, None)
            return
        self.addressed.add(source)
        arguments = (self._read(tensor), _layout(source)[1], shape, strides)
        self.copies[node] = self.call(resize_storage, arguments, {}, node)
        if in_place:
            self.tensors[node], tensor.value, tensor.owner = tensor, self.copies[node], node

    def _change_view(self, node: Node) -> None:
        self._copy(node, schemas.functional_form(node.target))
        self._follow(node, node.args[0])
        self._rebind(node.args[0], node)

    def _rebind(self, tensor: Node, changed: Node) -> None:
        if self.tensors[tensor] in self.given:
            self.given[self.tensors[changed]] = self.given.pop(self.tensors[tensor])[0], changed
        self.tensors[tensor] = self.tensors[changed]

    def _assign(self, node: Node) -> None:
        op = schemas.functional_form(node.target)
        destinations = written_tensors(node)
        outs = {each.name for each in schemas.parameters(node.target) if schemas.is_out(each)}
        args = self._current(node.args)
        kwargs = self._current({name: argument for name, argument in node.kwargs.items() if name not in outs})
        if node.target is torch.ops.aten.bernoulli_.float and len(args) == 1:  # its functional form has no default
            kwargs.setdefault("p", 0.5)
        takes_dtype = any(each.name == "dtype" and each.keyword_only for each in schemas.parameters(op))
        if outs and takes_dtype and kwargs.get("dtype") is None:
            kwargs["dtype"] = destinations[0].meta["val"].dtype
        try:
            example = self.tracer.result(op, *argument_types((args, kwargs)))
        except UnsupportedOperatorException:  # it has no fake kernel, and export ran the real one
            example = node.meta["val"]
        result = self.call(op, args, kwargs, node, val=example)
        several = not isinstance(result.meta["val"], torch.Tensor)
        for index, destination in enumerate(destinations):
            if node.target.overloadpacket not in _FILLS and overlaps_itself(destination.meta["val"]):
                raise _refusal(node, "writes to a view in which several elements share one address")
            self._write(self.tensors[destination], self.item(result, index) if several else result, node)
        if not several:
            self.tensors[node] = self.tensors[destinations[0]]

    def _write(self, tensor: Followed, value: Node, like: Node) -> None:
        old, new = result_type(tensor.value), result_type(value)
        if new.dtype != old.dtype:
            cast = self.tracer.result(aten.to.dtype, (new, old.dtype), {})
            value = self.call(aten.to.dtype, (value, old.dtype), {}, like, val=cast)
        resizes = len(new.shape) != len(old.shape) or any(
            a != b for a, b in zip(new.shape, old.shape) if type(a) is type(b) is int
        )
        if resizes and (tensor.base or tensor.root in [self.tensors.get(node) for node in placeholders(self.source)]):
            raise _refusal(like, "resizes an input, a weight or a view")
        written, root = [(tensor, value)], tensor.root
        while tensor.base:
            call, index = producer(tensor.view)
            base = self._read(tensor.base)
            arguments = (base, value, call.target, *tensor.view_arguments(...), index)
            tensor, value = tensor.base, self.call(write_through, arguments, {}, like, val=base.meta["val"])
            written = [*written, (tensor, value)] if is_invertible(call.target) else [(tensor, value)]
        writes = root.writes + 1
        for tensor, value in written:
            tensor.value, tensor.writes = value, writes

    def _read(self, tensor: Followed) -> Node:
        if tensor.base and tensor.writes != tensor.root.writes:
            call, index = producer(tensor.view)
            args, kwargs = tensor.view_arguments(self._read(tensor.base))
            value = self.call(call.target, args, kwargs, call)
            tensor.value = value if index is None else self.item(value, index)
            value.meta[REREAD] = tensor.value.meta[REREAD] = True
            tensor.writes = tensor.root.writes
        return tensor.value


def _layout(node: Node) -> tuple[list[Any], list[Any], Any]:
    """A tensor's shape, strides and storage offset."""
    tensor = node.meta["val"]
    return map_leaves(expression, (list(tensor.shape), list(tensor.stride()), tensor.storage_offset()))


def _refusal(node: Node, problem: str) -> UnsupportedError:
    site = site_of(node)
    return UnsupportedError(
        f"{site.op} {problem}, which a module cannot express" + f" ({site.source})" * bool(site.file)
    )
