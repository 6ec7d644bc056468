"""Makes the traced calls of a model, and sees what each changes in Python."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.storage import storage_identity
from fxhlo.capture import locations
from fxhlo.python_state import changes, others
from fxhlo.python_state.carrying import Carrier
from fxhlo.python_state.draws import Draws
from fxhlo.python_state.holders import ABSENT, Array, Elements, Holder, Items
from fxhlo.python_state.snapshot import Snapshot, is_dense
from fxhlo.python_state.unknown import Origin, Unknown, noticing_dependence, require_known
from fxhlo_maps.errors import UnsupportedError


def owner_of(model: Any) -> torch.nn.Module | None:
    """The module whose weights a model has: itself, or the one that it is a method or a partial call of."""
    while isinstance(model, functools.partial):
        model = model.func
    owner = model if isinstance(model, torch.nn.Module) else getattr(model, "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) else None


class Calls:
    def __init__(self, model: Any) -> None:
        self.model, self.owner = model, owner_of(model)
        self.real = Snapshot(model)  # before any trace
        self.seen = self.real  # as the latest call began
        self.carrier, self.draws = Carrier(self.real), Draws()
        self.carrier.add_shared(others.current().carried)
        self.renewed: set[str] = set()  # what a later call changes again
        self.changes: list[changes.Change] = []  # those of the latest call that were not carried over
        self.in_detail: list[changes.Change] = []

    @contextlib.contextmanager
    def undone(self) -> Iterator[Snapshot]:
        """For use inside a trace. Torch lends the model fake weights there, and complains of what it finds changed."""
        start = Snapshot(self.model, arrays_from=self.real)
        try:
            dropped = others.current().dropped
            make_unknown(start, dropped)
            for slot in (slot for name, slot in dropped.items() if name not in start.slots):
                slot.put(Unknown(Origin(slot.name)))  # which the model lacks as yet
            is_lent = self.carrier.lend_tensors(start) or bool(dropped)
            yield Snapshot(self.model, arrays_from=start) if is_lent else start
        finally:
            for holder in start.changed_holders():
                if not isinstance(holder, Array):  # the graph's constants may lie in one
                    holder.write(holder.contents)

    def once(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self.undone() as start:
            return self.make(call, args, kwargs, start)

    def make(self, call: Callable[..., Any], args: Any, kwargs: Any, start: Snapshot) -> Any:
        """`start` is the model as it is now."""
        with self.carrier.lend_numbers(start):
            self.seen = before = Snapshot(self.model, arrays_from=start) if self.carrier.numbers else start
            memory = [(x, storage_identity(x)) for x in before.objects.values() if is_dense(x)]
            containers = _containers_in([*args, *kwargs.values()])
            with noticing_dependence(), self.draws.withheld(before):
                require_known(outputs := locations.run(call, args, kwargs))
        _refuse_lost_changes(containers, outputs)
        for tensor in (tensor for tensor, storage in memory if storage_identity(tensor) != storage):
            name = next(name for name, slot in before.slots.items() if slot.value is tensor)
            raise UnsupportedError(f"it assigns to {name}.data, which this trace cannot follow; use {name}.copy_(...)")
        outputs, self.changes = self.carrier.write_back(changes.since(before, self.model), outputs)
        self.in_detail = changes.in_detail(self.changes, before)
        return outputs


def make_unknown(snapshot: Snapshot, names: Collection[str]) -> None:
    for name in sorted(snapshot.slots.keys() & names) if names else ():
        value = snapshot.slots[name].value
        is_traced = issubclass(type(value), (torch.Tensor, *internals.SYMBOLIC))
        snapshot.slots[name].put(Unknown(Origin(name), object if is_traced else value.__class__))


def _containers_in(nest: Any) -> list[Holder]:
    """Every list and dict inside this list, tuple or dict, as it is now."""
    found: list[Holder] = []
    for item in nest.values() if isinstance(nest, dict) else nest:
        if issubclass(type(item), dict | list | tuple):
            found += [(Items if isinstance(item, dict) else Elements)(item), *_containers_in(item)]
    return found


def _refuse_lost_changes(arguments: list[Holder], outputs: Any) -> None:
    """A program writes to its caller's tensors, and leaves the lists and dicts that hold them as they are."""
    changed = [holder for holder in arguments if holder.has_changed()]
    returned = {id(holder.owner) for holder in _containers_in([outputs])} if changed else ()
    for holder in (holder for holder in changed if id(holder.owner) not in returned):
        now, then = holder.read(), holder.contents
        key = next((key for key in {**then, **now} if now.get(key, ABSENT) is not then.get(key, ABSENT)), "")
        raise UnsupportedError(
            f"it changes the item {key!r} of a {type(holder.owner).__name__} among its arguments, which a program "
            f"would leave as it was. Write to the tensor in place, or return the {type(holder.owner).__name__}"
        )
