"""A module's weights, and where the model keeps those that are only read, so that each call takes them as they are."""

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


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, torch.Tensor]  # every parameter, buffer and constant, and the random state, as at import
    holders: Mapping[str, str]  # for each state_dict name, the tensor that holds it: tied names share one
    origins: Origins = field(default_factory=lambda: Origins({}))

    def updated(self, tensors: Mapping[str, torch.Tensor]) -> "Weights":
        return replace(self, tensors={**self.tensors, **tensors})


def find_origins(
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
