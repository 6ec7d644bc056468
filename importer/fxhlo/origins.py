"""Where a model keeps the weights that a program only reads, so that each call can take them as they then are."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch


class Entry(NamedTuple):
    """One place in one of a module's dicts, and what it held at import."""

    path: str
    table: dict[str, Any]
    key: str
    held: Any


@dataclass(frozen=True)
class Origins:
    tensors: Mapping[str, torch.Tensor]  # the user's own objects, by the name of the weight
    entries: Mapping[str, list[Entry]] = field(default_factory=dict)  # a tied weight has several

    def given(self, tensors: Mapping[str, torch.Tensor]) -> "Origins":
        """With these tensors, which no model holds, in place of those of the same names."""
        return replace(
            self,
            tensors={name: tensors.get(name, tensor) for name, tensor in self.tensors.items()},
            entries={name: entries for name, entries in self.entries.items() if name not in tensors},
        )


def find(
    model: Any, tensors: Mapping[str, torch.Tensor], holders: Mapping[str, str], names: Collection[str]
) -> Origins:
    """Of the weights with these `names`. `holders` maps each state_dict name to the weight that holds it."""
    own, entries = {name: tensors[name] for name in names}, dict[str, list[Entry]]()
    for path, name in ({name: name for name in names} | dict(holders)).items():
        if name in own and (way := _way_to(model, path)) and _is_same_memory(way[-1].held, own[name]):
            entries.setdefault(name, []).extend(way)
            own[name] = way[-1].held
    return Origins(own, entries)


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
