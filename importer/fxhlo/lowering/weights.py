"""A module's weights, and where the model keeps those that are only read, so that each call takes them as they are."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fxhlo.adapters.torch_internals import MODULE_TABLES
from fxhlo.capture.fidelity import is_composite
from fxhlo.capture.tied_weights import extent
from fxhlo.python_state.holders import Elements, Items
from fxhlo.python_state.snapshot import Slot, Snapshot, is_dense


class Entry(NamedTuple):
    """One place in one of a model's dicts or lists, and what it held at import."""

    path: str
    table: Any
    key: Any
    held: Any

    def now(self) -> Any:
        try:
            return self.table[self.key]
        except LookupError:
            return None


class Table(NamedTuple):
    """A module's dict of submodules or of parameters, and how many it had at import."""

    path: str
    table: dict[str, Any]
    length: int


@dataclass(frozen=True)
class Origins:
    tensors: Mapping[str, torch.Tensor]  # the user's own objects, by the name of the weight
    entries: Mapping[str, list[Entry]] = field(default_factory=dict)  # a tied weight has several
    # What else makes the model the one that was imported: its submodules, and the parameters that it lacks.
    frame: Sequence[Entry] = ()
    tables: Sequence[Table] = ()

    def given(self, tensors: Mapping[str, torch.Tensor]) -> "Origins":
        """With these tensors, which no model holds, in place of those of the same names."""
        return replace(
            self,
            tensors={name: tensors.get(name, tensor) for name, tensor in self.tensors.items()},
            entries={name: entries for name, entries in self.entries.items() if name not in tensors},
            frame=() if tensors else self.frame,
            tables=() if tensors else self.tables,
        )


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, torch.Tensor]  # every parameter, buffer and constant, and the random state, as at import
    holders: Mapping[str, str]  # for each state_dict name, the tensor that holds it: tied names share one
    origins: Origins = field(default_factory=lambda: Origins({}))
    unread: frozenset[str] = frozenset()  # neither arguments nor constants, so they may take any values

    def updated(self, tensors: Mapping[str, torch.Tensor]) -> "Weights":
        return replace(self, tensors={**self.tensors, **tensors})

    def joined(self, other: "Weights") -> "Weights":
        """Also following the weights of another trace of the same model."""
        ours, theirs = self.origins, other.origins
        tensors, entries = {**theirs.tensors, **ours.tensors}, {**theirs.entries, **ours.entries}
        read = (self.tensors.keys() - self.unread) | (other.tensors.keys() - other.unread)
        unread = (self.unread | other.unread) - read
        return replace(self, origins=replace(ours, tensors=tensors, entries=entries), unread=unread)


def find_origins(
    model: Any, tensors: Mapping[str, torch.Tensor], holders: Mapping[str, str], names: Collection[str]
) -> Origins:
    """Of the weights with these `names`. `holders` maps each state_dict name to the weight that holds it."""
    own, entries = {name: tensors[name] for name in names}, dict[str, list[Entry]]()
    for path, name in ({name: name for name in names} | dict(holders)).items():
        if name in own and (way := _way_to(model, path)) and _is_same_memory(way[-1].held, own[name]):
            entries.setdefault(name, []).extend(way)
            own[name] = way[-1].held
    if model is None or not names:
        return Origins(own, entries)
    if elsewhere := {extent(own[name]): name for name in own if name not in entries}:
        for slot in Snapshot(model).slots.values():
            if is_dense(slot.value) and (name := elsewhere.pop(extent(slot.value), "")):
                entries[name], own[name] = _way_from_a_variable(slot), slot.value
    frame, tables = [], []
    for path, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        members = vars(module)
        for table in (each for each in (members, *map(members.get, MODULE_TABLES)) if isinstance(each, dict)):
            composites = {key: each for key, each in table.items() if is_composite(each)}
            frame += [Entry(f"{path}.{key}".lstrip("."), table, key, each) for key, each in composites.items()]
        for table in (each for each in map(members.get, ("_modules", "_parameters")) if isinstance(each, dict)):
            tables.append(Table(path, table, len(table)))
            held = {key: each for key, each in table.items() if not isinstance(each, torch.Tensor)}
            frame += [Entry(f"{path}.{key}".lstrip("."), table, key, each) for key, each in held.items()]
    return Origins(own, entries, frame, tables)


def _way_from_a_variable(slot: Slot) -> list[Entry]:
    """For a tensor in a list, a helper object or a closure's module. Only the last step and submodules are watched."""
    way, link = [], slot
    while link.parent is not None:
        is_step = link is slot or isinstance(link.value, torch.nn.Module)
        if is_step and isinstance(link.holder, Items | Elements):
            way.append(Entry(link.name, link.holder.owner, link.key, link.value))
        link = link.parent
    return way


def _way_to(model: Any, path: str) -> list[Entry]:
    """The submodules down to a tensor, and then the tensor. Empty if the path leads to none."""
    way, owner, keys = [], model, path.split(".")
    for depth, key in enumerate(keys, 1):
        members = vars(owner) if isinstance(owner, torch.nn.Module) else {}
        tables = [members.get(kind, {}) for kind in ("_modules", "_parameters", "_buffers")] + [members]
        table = next((each for each in tables if isinstance(each, dict) and key in each), None)
        if table is None:
            return []
        owner = table[key]
        way.append(Entry(".".join(keys[:depth]), table, key, owner))
    return way if isinstance(owner, torch.Tensor) else []


def _is_same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (a.layout == torch.strided and a.untyped_storage() is b.untyped_storage())
