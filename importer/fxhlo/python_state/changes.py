"""What differs between two snapshots of a model."""

import collections
import copy
import dis
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from fxhlo.adapters import torch_internals as internals
from fxhlo.capture.tied_weights import extent
from fxhlo.python_state import holders
from fxhlo.python_state.holders import Holder
from fxhlo.python_state.snapshot import Slot, Snapshot, nested_in
from fxhlo.python_state.unknown import Unknown

_LINES_SHOWN = 3
_CONTAINERS = (list, set, dict)


class Change(NamedTuple):
    """A container that has gained or lost items, or an array, has changed as a whole."""

    slot: Slot  # in the later snapshot
    old: Any
    new: Any

    @property
    def name(self) -> str:
        return self.slot.name


def since(before: Snapshot, model: Any) -> list[Change]:
    if not before.changed_holders():
        return []
    after = Snapshot(model)
    names = {(id(slot.holder), slot.key): name for name, slot in after.slots.items()}
    found, seen = [], set()
    for scope, root in after.roots():
        waiting = collections.deque([(root, before.scopes[scope], root.holder)] if scope in before.scopes else [])
        while waiting:
            parent, old, new = waiting.popleft()
            if _has_changed_whole(old, new):
                found.append(Change(parent, old.owner, new.owner))
                continue
            for key in {**old.contents, **new.contents}:
                slot = parent.child(new, key)
                slot = slot._replace(name=names.get((id(new), key), slot.name))
                was, now = slot._replace(holder=old).value, slot.value
                parts = before.parts.get(id(was), []), after.parts.get(id(now), [])
                if type(was) is type(now) and parts[0] and len(parts[0]) == len(parts[1]) and _is_data(was, now):
                    if (id(was), id(now)) not in seen or isinstance(now, tuple):
                        seen.add((id(was), id(now)))
                        waiting.extend((slot, *pair) for pair in zip(*parts))
                elif not _is_same(was, now):
                    found.append(Change(slot, was, now))
    return found


def in_detail(found: list[Change], before: Snapshot) -> list[Change]:
    """With copies of the containers as they are now. A dict that has only grown has changed at each new key."""
    detailed = []
    for change in found:
        held = before.parts.get(id(change.new), [])[:1] if issubclass(type(change.new), dict) else []
        if held and all(change.new.get(key, holders.ABSENT) is x for key, x in held[0].contents.items()):
            added = (key for key in held[0].read() if key not in held[0].contents)
            detailed += [Change(change.slot.child(held[0], key), holders.ABSENT, change.new[key]) for key in added]
        else:
            detailed.append(change._replace(new=copy.copy(change.new)) if type(change.new) in _CONTAINERS else change)
    return detailed


def _is_data(old: Any, new: Any) -> bool:
    """Two methods of one object, unlike two lists, are not alike just because they hold the same."""
    if issubclass(type(new), torch.Tensor):
        return old is new
    return not hasattr(type(new), "__self__") or old == new


def _has_changed_whole(old: Holder, new: Holder) -> bool:
    if isinstance(new, holders.Array):
        return (old.contents, old.owner.shape, old.owner.dtype) != (new.contents, new.owner.shape, new.owner.dtype)
    if isinstance(new, holders.Memo):
        return old.contents != new.contents
    return not new.has_fields and old.contents.keys() != new.contents.keys()


def _is_same(old: Any, new: Any) -> bool:
    if old is new or (type(old) is type(new) and type(new) in (Unknown, weakref.ref)):
        return True
    if issubclass(type(old), torch.Tensor) and issubclass(type(new), torch.Tensor):
        # Also a fresh view of it all, which `self.table = self.table.to(x.device)` gives.
        return old.layout == new.layout == torch.strided and extent(old) == extent(new)
    if type(old) is not type(new):
        return False
    if isinstance(new, internals.SYMBOLIC):  # a size of another call shows in the graph, if it is used
        return internals.example_value(old) is not None and internals.example_value(old) == internals.example_value(new)
    return isinstance(new, int | float | complex | str | bytes | np.generic | torch.device) and repr(old) == repr(new)


def described(slot: Slot, snapshot: Snapshot) -> str:
    """Its name, with the lines that assign to it or, if none does, those that read it."""
    lines = lines_that("STORE", slot, snapshot) or lines_that("LOAD", slot, snapshot)
    return f"{slot.name} (at {', '.join(lines[:_LINES_SHOWN])})" if lines else slot.name


def lines_that(verb: str, slot: Slot, snapshot: Snapshot) -> list[str]:
    """Where the model's code has a LOAD or a STORE of the variable or attribute that this slot is, or lies in."""
    while slot.parent and not _is_spelled_out(slot):
        slot = slot.parent
    kinds = ("ATTR", "GLOBAL", "DEREF", *(("FAST",) if isinstance(slot.holder, holders.Fixed) else ()))
    steps = (
        (code, step)
        for outer in snapshot.codes
        for code in nested_in(outer)
        if slot.key in (*code.co_names, *code.co_freevars, *code.co_varnames)
        for step in dis.get_instructions(code)
        if step.argval == slot.key and step.opname in [f"{verb}_{kind}" for kind in kinds]
    )
    return list(dict.fromkeys(f"{code.co_filename}:{step.positions.lineno}" for code, step in steps if step.positions))


def _is_spelled_out(slot: Slot) -> bool:
    is_weight = slot.parent is not None and slot.parent.key in internals.MODULE_TABLES
    return is_weight or slot.holder.has_fields or isinstance(slot.holder, holders.Fixed)
