"""Makes state of what a model updates by assignment, as in `self.total = self.total + x` or `self.calls += 1`.

`torch.export` keeps that only for a buffer of the outermost module, so any other model would act at every call as at
its first. Here each assignment becomes a write in place at the end of the call.
"""

import builtins
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxhlo.adapters import storage
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.patching import intercepted
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Captured
from fxhlo.capture.graphs import placeholders
from fxhlo.capture.tied_weights import overlap
from fxhlo.python_state import holders
from fxhlo.python_state.changes import Change
from fxhlo.python_state.likeness import written_weights
from fxhlo.python_state.snapshot import Snapshot, is_dense
from fxhlo.python_state.unknown import require_known
from fxhlo.signature import Role

aten = torch.ops.aten

# The dtype of the tensor that stands for each kind of Python number
NUMBERS = {
    bool: torch.bool,
    torch.SymBool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float64,
}


class Carrier:
    """An assigned buffer is always carried over. Anything else is, once a trace shows that it is read."""

    def __init__(self, real: Snapshot) -> None:
        self._real = real
        self.tensors: dict[str, torch.Tensor] = {}  # by name, what holds each value between calls
        self.numbers: dict[str, Change] = {}
        self.takes_flags = False
        self._written: list[torch.Tensor] = []
        self.latest: list[Change] = []  # what was added last, and so is to blame if the next trace fails

    def add_shared(self, dtypes: Mapping[str, torch.dtype]) -> None:
        """Those that another trace makes state."""
        for name in [name for name in dtypes if name in self._real.slots]:
            slot = self._real.slots[name]
            if isinstance(slot.value, torch.Tensor):
                self.tensors[name] = slot.value
            else:
                self.tensors[name] = torch.tensor(slot.value, dtype=dtypes[name], device="cpu")
                self.numbers[name] = Change(slot, slot.value, slot.value)

    def add_tensors(self, changes: Sequence[Change], captured: Captured) -> bool:
        """Those that the call reads and then replaces. Tells whether there were any."""
        self.latest = [
            change
            for change in changes
            if change.name not in self.tensors and self.is_replaceable(change)
            if self.is_read(self.real_value(change), captured)
        ]
        self.tensors |= {change.name: self.real_value(change) for change in self.latest}
        return bool(self.latest)

    def add_written(self, captured: Captured, seen: Snapshot) -> bool:
        """Those that the call writes to in place, and that it had `seen` as they really are."""
        known = {id(tensor) for tensor in (*self._written, *self.tensors.values())}
        real = [
            each.example for each in captured.sources if each.role is Role.CONSTANT and id(each.example) not in known
        ]
        if not any(id(tensor) in seen.objects for tensor in real):
            return False
        found = [each for each in written_weights(captured) if id(each) in seen.objects.keys() - known]
        self._written += found
        slots = self._real.slots.values() if found else ()
        self.latest += [Change(slot, each, each) for each in found for slot in slots if slot.value is each]
        return bool(found)

    def add_numbers(self, name: str, changes: Sequence[Change]) -> bool:
        """The number of this name, and its like in other layers."""
        keys = [change.slot.key for change in changes if change.name == name]
        dtypes = number_types(changes)
        found = {
            change.name: change
            for change in changes
            if change.slot.key in keys and change.name in dtypes.keys() - self.tensors.keys()
            if not isinstance(change.slot.holder, holders.Fixed)
            if self.takes_flags or type(change.old) is not bool
        }
        for change in found.values():
            self.tensors[change.name] = torch.tensor(change.old, dtype=dtypes[change.name], device="cpu")
        self.numbers |= found
        self.latest = list(found.values())
        return name in found

    def add_flags(self, changes: Sequence[Change]) -> bool:
        """A flag that the first call clears may be what keeps it from reading the rest of the state."""
        return any(self.add_numbers(change.name, changes) for change in changes if type(change.old) is bool)

    def real_value(self, change: Change) -> Any:
        """What the slot held before the model was lent fakes."""
        slot = self._real.slots.get(change.name)
        return self.tensors.get(change.name, change.old) if slot is None else slot.value

    @staticmethod
    def is_read(tensor: torch.Tensor, captured: Captured) -> bool:
        pairs = zip(captured.sources, placeholders(captured.graph))
        return any(node.users and _is_tensor(source.example, tensor) for source, node in pairs)

    def is_replaceable(self, change: Change) -> bool:
        """A write in place reaches every tensor in the same memory, where an assignment reaches only one name."""
        if not fits(change.old, change.new) or not isinstance(real := self.real_value(change), torch.Tensor):
            return False
        sharers = self._by_storage.get(storage.storage_identity(real), [])
        is_inherited = change.name not in self._real.slots
        users = self._instances[change.slot.holder.kind] if is_inherited else 1  # type: ignore[attr-defined]
        return users == 1 and sum(other is real or overlap(real, other) for other in sharers) == 1

    @functools.cached_property
    def _by_storage(self) -> dict[int, list[torch.Tensor]]:
        found: dict[int, list[torch.Tensor]] = {}
        for slot in self._real.slots.values():
            if is_dense(slot.value):
                found.setdefault(storage.storage_identity(slot.value), []).append(slot.value)
        return found

    @functools.cached_property
    def _instances(self) -> Counter[type]:
        return Counter(map(type, self._real.objects.values()))

    def lend_tensors(self, snapshot: Snapshot) -> bool:
        """The model gets fakes for those that change, since a trace takes a real tensor's value for a constant."""
        held = {id(tensor) for tensor in (*self.tensors.values(), *self._written)}
        for slot in snapshot.slots.values() if held else ():
            if id(slot.value) in held:
                slot.put(aten.alias.default(slot.value))
        return bool(held)

    def lend_numbers(self, snapshot: Snapshot) -> contextlib.ExitStack:
        """The model gets each as a number that was read from a tensor, which torch can trace."""
        patches = contextlib.ExitStack()
        for name, change in self.numbers.items():
            # An attribute that an object so far has only from its class has no slot yet.
            snapshot.slots.get(name, change.slot).put(aten.alias.default(self.tensors[name]).item())
        for name, symbolic in {"min": torch.sym_min, "max": torch.sym_max}.items() if self.numbers else ():
            patches.enter_context(intercepted(builtins, name, functools.partial(_extreme, symbolic)))
        return patches

    def write_back(self, changes: Sequence[Change], outputs: Any) -> tuple[Any, list[Change]]:
        """Gives the outputs, made safe from these writes, and the changes that remain."""
        writes, remaining = [], []
        require_known([change.new for change in changes if change.name in self.tensors])
        for change in changes:
            if change.name in self.numbers and _fits_number(change.new, self.tensors[change.name]):
                tensor = self.tensors[change.name]
                writes.append((change, tensor, torch.full((), change.new, dtype=tensor.dtype, device="cpu")))
            elif (change.name in self.tensors or _is_lent_buffer(change)) and self.is_replaceable(change):
                # Copied first: two tensors may have changed places, and an output may be the earlier state.
                writes.append((change, change.old, change.new.detach().clone()))
            else:
                remaining.append(change)
        outputs = pytree.tree_map_only(torch.Tensor, torch.clone, outputs) if writes else outputs
        for change, old, new in writes:
            (old.detach() if old.requires_grad else old).copy_(new)
            change.slot.put(change.old)
        return outputs, remaining

    def named(self, captured: Captured) -> Captured:
        """The tracer took what is carried for constants."""
        sources = list(captured.sources)
        for name, tensor in self.tensors.items():
            for index, source in enumerate(sources):
                if source.role is Role.CONSTANT and _is_tensor(source.example, tensor):
                    sources[index] = source._replace(name=name, role=Role.BUFFER)
        return replace(captured, sources=sources)


def number_types(changes: Sequence[Change]) -> dict[str, torch.dtype]:
    """For each number or flag that has changed, the dtype that would carry it."""
    return {
        change.name: torch.float64 if type(change.old) is float else NUMBERS[type(change.new)]
        for change in changes
        if type(change.old) in (bool, int, float) and type(change.new) in NUMBERS and abs(change.old) < 2**63
        if (type(change.old) is bool) == (type(change.new) in (bool, torch.SymBool))
    }


def fits(old: Any, new: Any) -> bool:
    if not (is_dense(old) and is_dense(new)):
        return False
    return old.dtype == new.dtype and [*map(internals.expression, old.shape)] == [*map(internals.expression, new.shape)]


def _is_tensor(example: Any, tensor: torch.Tensor) -> bool:
    return isinstance(example, torch.Tensor) and storage.identity(example) == storage.identity(tensor)


def _fits_number(number: Any, tensor: torch.Tensor) -> bool:
    return NUMBERS.get(type(number)) in (tensor.dtype, torch.int64)


def _is_lent_buffer(change: Change) -> bool:
    table = change.slot.parent
    return table is not None and table.key == internals.BUFFERS and type(change.old) is internals.FakeTensor


def _extreme(symbolic: Callable[..., Any], builtin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_symbolic = len(args) > 1 and not kwargs and any(isinstance(each, internals.SYMBOLIC) for each in args)
    is_plain = all(type(each) in NUMBERS for each in args)
    return functools.reduce(symbolic, args) if is_symbolic and is_plain else builtin(*args, **kwargs)
