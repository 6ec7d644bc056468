"""Runs torch code on fake tensors, to record the ops that it calls or to learn what one op gives.

A dispatch mode is all that this needs: sizes stay expressions inside the recorded arguments, so it costs a fraction of
`make_fx`.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from fxhlo.adapters import storage
from fxhlo.adapters import torch_internals as internals
from fxhlo.capture import locations
from fxhlo.capture.decisions import Decisions
from fxhlo.capture.graphs import leaves, map_leaves, type_of
from fxhlo.capture.results import RESULTS
from fxhlo_maps import schemas
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType, sizes
from fxhlo_maps.hlo.builder import Guard
from fxhlo_maps.schemas import Op

_CPU = torch.device("cpu")


def call_key(args: Any) -> Any:
    """Equal for arguments that any function must treat alike. Tensors are given as `TensorType`s."""
    if isinstance(args, dict):
        return tuple([(name, call_key(item)) for name, item in args.items()])
    if isinstance(args, list | tuple) and not isinstance(args, TensorType):
        return tuple([call_key(item) for item in args])
    if isinstance(args, torch.Tensor):
        return id(args)
    return repr(args) if isinstance(args, bool | float | complex) else args  # 1, 1.0 and True are not alike


class Tracer:
    """One for each import. It gathers the guards that the code it runs relies on."""

    def __init__(
        self,
        examples: Mapping[sympy.Symbol, int],
        ranges: Mapping[sympy.Symbol, internals.Range],
        stays_whole: Callable[[Op], bool],
    ) -> None:
        self.examples, self.ranges, self.stays_whole = examples, ranges, stays_whole
        self.decisions = Decisions(of_decompositions=True)
        self.assumed: list[Guard] = []  # what else a graph holds only for
        self._guards_seen = 0
        self._layout_guards: set[int] = set()
        self._results: dict[Any, Any] = {}
        self._aliases: dict[Any, list[int | None]] = {}

    @functools.cached_property
    def sandbox(self) -> internals.ShapeSandbox:
        return internals.ShapeSandbox(self.examples, self.ranges)

    def fake(self, leaf: Any, device: torch.device = _CPU) -> Any:
        """A stand-in for a `TensorType` or a size. Call this while the sandbox is active."""
        if isinstance(leaf, TensorType):
            return torch.empty([self.sandbox.number(size) for size in leaf.shape], dtype=leaf.dtype, device=device)
        return device if isinstance(leaf, torch.device) else self.sandbox.number(leaf)

    def record(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], autocast: Any = None
    ) -> Graph | None:
        """The ops that a call makes, with a placeholder for each `TensorType`, or None if it gives NotImplemented."""
        recorder = Recorder(self)
        device = torch.device(autocast.device) if autocast else _CPU

        def argument(leaf: Any) -> Any:
            fake = self.fake(leaf, device)
            if isinstance(leaf, TensorType):
                recorder.track(fake, recorder.graph.placeholder("x"))
            return fake

        # Autocast acts on the ops inside a composite, so they must pass through the dispatcher one by one.
        with internals.without_autocast() if autocast is None else autocast, self.sandbox.active(autocast is None):
            fake_args, fake_kwargs = map_leaves(argument, (tuple(args), dict(kwargs)))
            with recorder, self.decisions.watching() if self.examples else contextlib.nullcontext():
                result = locations.run(function, fake_args, fake_kwargs)
        if result is NotImplemented:
            return None
        recorder.graph.output(map_leaves(recorder.reference, result))
        return recorder.graph

    def result(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The fake result of one op."""
        key = (op, call_key(args), call_key(kwargs))
        if key not in self._results:
            with internals.without_autocast(), self.sandbox.active():
                self._results[key] = self.run_op(op, *map_leaves(self.fake, (tuple(args), dict(kwargs))))
        return self._results[key]

    def run_op(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        before = self.sandbox.guard_count()
        with self.decisions.ignoring():
            result = op.decompose(*args, **kwargs) if schemas.is_composite(op) and op not in RESULTS else NotImplemented
            if result is NotImplemented:
                result = (RESULTS.get(op) or op)(*args, **kwargs)
        self._layout_guards.update(range(before, self.sandbox.guard_count()))
        return result

    def new_guards(self) -> list[Any]:
        """The conditions met since the last call of this.

        Working out one op's result asks whether sizes differ, from 1 or from each other, only to choose strides. Those
        are left out, or they would refuse a batch of 1 that the lowering handles.
        """
        if "sandbox" not in vars(self):
            return []
        first, guards = self._guards_seen, self.sandbox.guards()
        self._guards_seen = len(guards)
        return [
            guard
            for index, guard in enumerate(guards[first:], first)
            if not (index in self._layout_guards and isinstance(guard, sympy.Ne))
        ]

    def aliased_inputs(self, node: Node, at: Mapping[sympy.Symbol, int] = {}) -> list[Node | None]:
        """For each result of a composite op, the input whose memory it shares. That can depend on strides.

        Sizes are as in the example, unless they are in `at`.
        """
        inputs = [leaf for leaf in leaves((node.args, node.kwargs)) if _is_tensor(leaf)]
        call = map_leaves(functools.partial(self._example, {**self.examples, **at}), (node.args, node.kwargs))
        key = (node.target, call_key(call))
        if key not in self._aliases:
            with internals.without_autocast(), self.sandbox.active():
                args, kwargs = map_leaves(lambda leaf: leaf.fake() if isinstance(leaf, _Strided) else leaf, call)
                tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, internals.FakeTensor)]
                try:
                    results = leaves(self.run_op(node.target, args, kwargs))
                except RuntimeError:
                    if at:
                        raise
                    # The sizes that were made up for those from data do not fit together, so go by the trace.
                    tensors, results = [each.meta["val"] for each in inputs], leaves(node.meta["val"])
            owners = {storage.storage_identity(tensor): index for index, tensor in enumerate(tensors)}
            self._aliases[key] = [
                owners.get(storage.storage_identity(result)) if isinstance(result, torch.Tensor) else None
                for result in results
            ]
        return [None if index is None else inputs[index] for index in self._aliases[key]]

    def _example(self, values: Mapping[sympy.Symbol, int], leaf: Any) -> Any:
        if _is_tensor(leaf):
            tensor = leaf.meta["val"]
            shape, strides = (tuple(self._example(values, n) for n in each) for each in (tensor.shape, tensor.stride()))
            return _Strided(shape, strides, tensor.dtype, tensor.device)
        size = internals.expression(leaf.meta["val"] if isinstance(leaf, Node) else leaf)
        # Any size above 1 will do for one that comes from data.
        return sizes.substituted(size, {symbol: values.get(symbol, 2) for symbol in sizes.symbols_in(size)})


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Node) and isinstance(leaf.meta.get("val"), torch.Tensor)


@dataclass(frozen=True)
class _Strided:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def fake(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Recorder(internals.TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.graph = Graph()
        self.nodes: dict[int, Node] = {}
        self.alive: list[Any] = []  # so that no identity is used twice

    def track(self, result: Any, node: Node) -> None:
        node.meta["val"] = result
        if isinstance(result, torch.Tensor):
            self.nodes[storage.identity(result)] = node
            self.alive.append(result)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self.track(item, self.graph.call_function(operator.getitem, (node, index)))

    def reference(self, leaf: Any) -> Any:
        if isinstance(leaf, internals.FakeTensor):
            if storage.identity(leaf) not in self.nodes:
                raise UnsupportedError("the decomposition uses a tensor that no recorded op made")
            return self.nodes[storage.identity(leaf)]
        return internals.expression(leaf)  # a real tensor stays in the graph as a constant

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schemas.is_composite(op) and not self.tracer.stays_whole(op):
            with self:
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if torch.Tag.inplace_view in op.tags:
            self._freeze_shape(args[0])
        result = self.tracer.run_op(op, args, kwargs)
        if any(isinstance(leaf, (torch.Tensor, *internals.SYMBOLIC)) for leaf in leaves(result)) or result is None:
            self.track(result, self.graph.call_function(op, *map_leaves(self.reference, (args, kwargs))))
        return result

    def _freeze_shape(self, tensor: torch.Tensor) -> None:
        """The tensor is about to change shape, and the nodes so far must keep the old one."""
        for node in self.graph.nodes:
            if any(each is tensor for each in leaves(node.meta["val"])):
                node.meta["val"] = map_leaves(
                    lambda each: tensor.detach() if each is tensor else each, node.meta["val"]
                )


def argument_types(nest: Any) -> Any:
    """The arguments of a node, as `Tracer` takes them."""
    return map_leaves(lambda leaf: type_of(leaf.meta["val"]) if isinstance(leaf, Node) else leaf, nest)
