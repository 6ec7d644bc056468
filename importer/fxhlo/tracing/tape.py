"""Records ops under the sides of decisions. Code that is run again to reach another side adds no op twice."""

import bisect
import enum
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from fxhlo.adapters import autograd, storage, tracing
from fxhlo.adapters import torch_internals as internals
from fxhlo.capture import Source, predicates
from fxhlo.capture.graphs import leaves, map_leaves, symbols_of, type_of
from fxhlo.capture.predicates import WHEN, When, when
from fxhlo.capture.tracing import Tracer, call_key
from fxhlo.python_state.likeness import draws_numbers
from fxhlo.tracing.plan import Plan, Site
from fxhlo.tracing.recorder import ModelRecorder
from fxhlo.tracing.sharing import Sharing
from fxhlo.tracing.tables import Tables
from fxhlo_maps import schemas
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.schemas import Op

aten = torch.ops.aten

VARIES = "fxhlo_varies"  # the key in a node's metadata
_ITEMS = (aten.item.default, aten._local_scalar_dense.default)


class Varies(enum.IntEnum):
    """With what a value changes from call to call."""

    NEVER = 0
    WITH_DATA = 1
    AT_RANDOM = 2


@dataclass
class Tape:
    """All that has added to the graph since one region began."""

    site: Site
    events: list[tuple[Hashable, Any]] = field(default_factory=list)
    position: int = 0


class Scope(NamedTuple):
    """Of a decision or a loop."""

    site: Site
    start: int  # how many nodes there were when its region began


@dataclass(frozen=True)
class _Argument:
    """Stands for a result that is one of the op's arguments."""

    position: int


class TapeRecorder(ModelRecorder):
    def __init__(self, tracer: Tracer, model: torch.nn.Module, plan: Plan) -> None:
        super().__init__(tracer, model, plan.has_autograd)
        self.plan, self.facts, self.sharing = plan, tracing.Facts(tracer.sandbox), Sharing()
        self.tables = Tables(plan, self.sources)
        self.tapes: list[Tape] = []
        self.scopes: list[Scope] = []  # by number
        self.is_inside = False  # of an event, so that what else happens is a part of it
        self.gives_answers = True  # to torch's questions about data, which a composite op asks of unrecorded parts
        self.crosses_sides = False  # while a join or the backward pass reads what a branch has made
        self.readers: dict[sympy.Symbol, Node] = {}  # of each number that comes from data
        self.settled: dict[int, tuple[bool, str]] = {}  # the decisions with one good side: it, and the other's error
        self.sometimes: set[int] = set()  # the leaves that a backward pass reaches only on some paths
        self.changed: set[int] = set()  # see `note_change`
        self.partly_differentiated: dict[int, Site] = {}  # the joins of which only one side requires a gradient
        self.written: set[int] = set()  # storages
        self.replaced: dict[Op, Callable[..., Any]] = {}  # what runs in the place of some ops
        self.constant: Callable[[Node], Any] = lambda node: None  # the number in one that never varies
        self._when: When = ()
        self._steps: list[tuple[int, When]] = [(-1, ())]  # from which of autograd's steps on each `when` held
        self._varies: dict[int, Varies] = {}  # by storage
        self._crossing: set[Node] = set()  # of the backward pass, whose zeros are right for a side that is not taken
        self._born: dict[int, int] = {}

    @property
    def when(self) -> When:
        return self._when

    @when.setter
    def when(self, sides: When) -> None:
        self._when = sides
        self._steps.append((autograd.last_autograd_step() + 1, sides))

    def when_of_step(self, step: int) -> When:
        return self._steps[bisect.bisect(self._steps, step, key=operator.itemgetter(0)) - 1][1]

    @property
    def loop(self) -> Site | None:
        return next((self.scopes[side.number].site for side in reversed(self.when) if side.taken is None), None)

    @property
    def is_replaying(self) -> bool:
        return not self.is_inside and any(tape.position < len(tape.events) for tape in self.tapes)

    def comes_next(self, key: Hashable) -> bool:
        """In code that is run again."""
        pending = (tape.events[tape.position] for tape in reversed(self.tapes) if tape.position < len(tape.events))
        return not self.is_inside and any(expected == key for expected, _ in itertools.islice(pending, 1))

    def once(self, key: Hashable, happen: Callable[[], Any], tapes: Sequence[Tape] | None = None) -> Any:
        """What `happen` gives or, in code that is run again, what it gave then."""
        if self.is_inside:
            return happen()
        if not (tapes := self.tapes if tapes is None else tapes):
            self.is_inside = True
            try:
                self.add_assertions()
                return happen()
            finally:
                self.is_inside = False
        tape = tapes[-1]
        if tape.position == len(tape.events):
            tape.events.append((key, self.once(key, happen, tapes[:-1])))
        expected, value = tape.events[tape.position]
        tape.position += 1
        if key != expected:
            self.plan.drop(tape.site)  # the code does other things when it is run again from the same state
        return value

    def add_assertions(self) -> None:
        for condition in self.facts.assumed():
            self.emit(aten._assert_scalar.default, self.number(condition), f"expected {condition}")

    def emit(self, op: Op, *args: Any, like: torch.Tensor | None = None) -> Any:
        """Add a node that no call of the model's stands for. With `like`, gives a new tensor of that kind for it."""
        node = self.graph.call_function(op, map_leaves(self.reference, args))
        with autograd.unrecorded(), torch.no_grad():
            result = None if like is None else torch.empty_like(like)
        self.track(result, node)
        return result

    def stand_in(self, source: Source) -> Any:
        if isinstance(fake := super().stand_in(source), torch.Tensor):
            self._varies[storage.storage_identity(fake)] = Varies.WITH_DATA
            self.sharing.sources.add(storage.storage_identity(fake))
        return fake

    def reference(self, leaf: Any) -> Any:
        found = super().reference(leaf)
        if not isinstance(found, Node):
            return self.number(found)
        if isinstance(leaf, torch.Tensor):
            self.sharing.note_read(leaf)
            left = [side for side in when(found) if side not in self.when and side.number not in self.settled]
            if left and not (self.crosses_sides or found in self._crossing):
                # It has left its branch by some way that no join sees, such as a library's cache.
                self.plan.drop(self.scopes[left[0].number].site)
        return found

    def number(self, expression: Any) -> Any:
        """A node for one that comes from data, so that the graph shows what it depends on."""
        if not (symbols := self.facts.from_data(expression)) or not symbols <= self.readers.keys():
            return expression
        readers = [self.readers[symbol] for symbol in sorted(symbols, key=str)]
        node = self.graph.call_function(predicates.number, (expression, *readers))
        self.track(self.tracer.sandbox.number(expression), node)
        return node

    def varies(self, nest: Any) -> Varies:
        def one(leaf: Any) -> Varies:
            value = leaf.meta.get("val") if isinstance(leaf, Node) else leaf
            if isinstance(value, internals.FakeTensor) and value.layout == torch.strided:
                return self._varies.get(storage.storage_identity(value), Varies.WITH_DATA)
            if isinstance(leaf, Node):
                return leaf.meta.get(VARIES, Varies.WITH_DATA)
            symbols = getattr(internals.expression(leaf), "free_symbols", ())
            read = (self.readers[each].meta[VARIES] if each in self.readers else Varies.WITH_DATA for each in symbols)
            return max(read, default=Varies.NEVER)

        return max(map(one, leaves(nest)), default=Varies.NEVER)

    def track(self, result: Any, node: Node) -> None:
        is_tensor = isinstance(result, torch.Tensor)
        earlier = self.nodes.get(storage.identity(result)) if is_tensor else None
        if node.op == "call_function":
            node.meta |= {"val": result} | ({WHEN: self.when} if self.when else {})
            self._crossing |= {node} if self.crosses_sides else set()
            least = Varies.AT_RANDOM if draws_numbers(node) else Varies.WITH_DATA if self.loop else Varies.NEVER
            node.meta[VARIES] = max(least, self.varies((node.args, node.kwargs)))
            read = self.facts.from_data(sympy.Tuple(*symbols_of([node]))) - self.readers.keys()
            self.tables.note(node, read)
            for symbol in read:
                if self.loop and not isinstance(result, internals.SYMBOLIC):
                    self.plan.drop(self.loop)  # a shape cannot change from one run of a body to the next
                if not isinstance(result, list | tuple):
                    self.readers[symbol] = node
                    self.plan.reads_sizes |= bool(symbol.is_integer)
        super().track(result, node)
        if is_tensor and node.op == "call_function":
            self._note_tensor(result, node, earlier)

    def _note_tensor(self, tensor: torch.Tensor, node: Node, earlier: Node | None) -> None:
        if tensor.layout != torch.strided:
            if autograd.step_being_differentiated() is None:
                raise UnsupportedError(f"the result of {node.target} is sparse, as no StableHLO tensor is")
            raise UnsupportedError(
                "a gradient is sparse, as no StableHLO tensor is; for an embedding, use sparse=False"
            )
        tracing.forget_value(tensor)
        self._born.setdefault(memory := storage.storage_identity(tensor), len(self.graph.nodes))
        self._varies.setdefault(memory, node.meta[VARIES])
        if earlier is not None and when(earlier) != self.when:  # an op that gives its argument, which outlives the side
            self.nodes[storage.identity(tensor)] = earlier

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a subclass that wraps tensors, and makes ops on those of this one
        if getattr(op, "namespace", "") == "prim":  # such as `device`, which C++ asks for now and then
            return op(*args, **kwargs or {})
        if op in self.replaced and not self.is_inside:
            with self:
                result = self.replaced[op](*map_leaves(self.without_data, args), **kwargs or {})
            if result is not NotImplemented:
                return result
        if op is aten.detach.default and not self.is_inside:  # whether torch calls it depends on who holds a tensor
            if self.is_replaying:
                return self.alias(self.reference(self.without_data(args[0])))
            return self.once(op, lambda: self._record(op, types, args, {}), tapes=())
        given, live = leaves((args, kwargs or {})), []

        def happen() -> Any:
            live.append(result := self._record(op, types, args, kwargs or {}))
            return map_leaves(lambda leaf: self._kept(leaf, given), result), next(iter(reversed(self.graph.nodes)))

        kept, changed = self.once((op, call_key(map_leaves(_kind, (args, kwargs or {})))) if self.tapes else op, happen)
        if live:
            return live[0]
        if schemas.has_schema(op) and torch.Tag.inplace_view in op.tags:
            self.rebind(args[0], changed)
            return op(*args, **kwargs or {})
        return _replayed(kept, lambda each: given[each.position] if isinstance(each, _Argument) else self.alias(each))

    def _kept(self, leaf: Any, given: Sequence[Any]) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        own = next((at for at, each in enumerate(given) if each is leaf), None)
        return self.nodes[storage.identity(leaf)] if own is None else _Argument(own)

    def rebind(self, tensor: torch.Tensor, node: Node) -> None:
        self._freeze_shape(tensor)
        self.nodes[storage.identity(tensor)] = node

    def alias(self, node: Node) -> torch.Tensor:
        """Another tensor for this node, to which autograd can give a history of its own."""
        with autograd.unrecorded(), autograd.below_autograd():
            self.alive.append(fake := node.meta["val"].detach())
        self.nodes[storage.identity(fake)] = node
        return fake

    def _record(self, op: Op, types: Any, args: Any, kwargs: Any) -> Any:
        if op in _ITEMS and isinstance(args[0], internals.FakeTensor) and self.is_fixed(args[0]):
            return self.constant(self.reference(args[0]))
        if schemas.writes(op):
            self._before_write(op, args, kwargs)
        if not schemas.is_composite(op):
            return super().__torch_dispatch__(op, types, args, kwargs)
        self.gives_answers = False
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        except tracing.NEEDS_DATA:
            pass
        finally:
            self.gives_answers = True
        with self:  # its parts show what it reads
            return op.decompose(*args, **kwargs)

    def note_change(self, tensor: torch.Tensor) -> None:
        """Of its attributes, its hooks or its history."""
        self.changed.add(storage.identity(tensor))
        for scope in (self.scopes[side.number] for side in self.when[-1:]):
            if self._born.get(storage.storage_identity(tensor), 0) <= scope.start:
                self.plan.drop(scope.site)

    def is_fixed(self, tensor: torch.Tensor) -> bool:
        return not self.loop and self.varies(tensor) == Varies.NEVER

    def _before_write(self, op: Op, args: Any, kwargs: Any) -> None:
        bound, given = schemas.bind(op, args, kwargs), leaves((args, kwargs))
        written = leaves([bound[each.name] for each in schemas.parameters(op) if each.written])
        for tensor in (each for each in written if isinstance(each, internals.FakeTensor)):
            memory, changes_view = storage.storage_identity(tensor), torch.Tag.inplace_view in op.tags
            scope = self.scopes[self.when[-1].number] if self.when else None
            if scope and self._born.get(memory, 0) <= scope.start:
                # Autograd's history is not put back for the other side.
                has_history = self.plan.has_autograd and any(getattr(each, "requires_grad", False) for each in given)
                if has_history and torch.is_grad_enabled():
                    self.plan.drop(scope.site)
            if scope and changes_view and when(self.nodes[storage.identity(tensor)]) != self.when:
                self.plan.pin(scope.site)  # the other side would have the node of this tensor too
            if not changes_view:
                self.sharing.note_write(tensor)
                self.tables.note_write(memory)
                self.written.add(memory)
                draws = Varies.AT_RANDOM if torch.Tag.nondeterministic_seeded in op.tags else Varies.NEVER
                self._varies[memory] = max(self.varies(given), Varies(bool(self.when)), draws)


def _kind(leaf: Any) -> Any:
    return type_of(leaf) if isinstance(leaf, (torch.Tensor, *internals.SYMBOLIC)) else leaf


def _replayed(kept: Any, tensor: Callable[[Any], torch.Tensor]) -> Any:
    return map_leaves(lambda leaf: tensor(leaf) if isinstance(leaf, Node | _Argument) else leaf, kept)
