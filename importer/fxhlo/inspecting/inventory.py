"""The StableHLO ops that modules need, and the order in which to give them to a compiler."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fxhlo.inspecting.listing import CONTROL_FLOW, Listing, attributes_of
from fxhlo.transforms import large_constants, modules


@dataclass
class Uses:
    """Of one op. Each counter is by the number of its instances."""

    models: Counter[str] = field(default_factory=Counter)
    types: Counter[str] = field(default_factory=Counter)
    attributes: Counter[str] = field(default_factory=Counter)
    sources: Counter[tuple[str, str]] = field(default_factory=Counter)  # the ATen op, and `file:line`

    @property
    def count(self) -> int:
        return self.models.total()

    @property
    def dtypes(self) -> list[str]:
        return sorted(set(re.findall(r"tensor<(?:[\d?]+x)*(complex<\w+>|[\w!.]+)", " ".join(self.types))))


def add(inventory: dict[str, Uses], model: str, listing: Listing) -> None:
    constants = large_constants.named_in(listing.module)
    for operation in _operations(listing.module.operation):
        name = "stablehlo.constant" if operation in constants else operation.name
        uses, site = inventory.setdefault(name, Uses()), listing.site_of(operation)
        operands, results = (", ".join(str(x.type) for x in side) for side in (operation.operands, operation.results))
        uses.models[model] += 1
        uses.types[f"({operands}) -> {results or '()'}"] += 1
        if name != "stablehlo.constant" and (attributes := _attributes(operation)):
            uses.attributes[attributes] += 1
        uses.sources.update([(site.op, site.source)] if site.op or site.source else [])


def _operations(root: Any) -> Iterator[Any]:
    found = modules.operations_in(root)
    return (each for each in found if each.name.startswith("stablehlo.") and each.name != "stablehlo.return")


def _attributes(operation: Any) -> str:
    """With the ops of a body such as a reduction's, which a young compiler tells by pattern."""
    parts = [f"{name} = {attribute}" for name, attribute in attributes_of(operation)]
    if operation.regions and operation.name not in CONTROL_FLOW:
        inside = [each.name.removeprefix("stablehlo.") for each in _operations(operation)][:-1]  # it comes last
        parts.append(f"body = {' '.join(inside) or 'none'}")
    return ", ".join(parts)


def unlocking_order(missing: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    """From the ops that each model lacks: each op in turn, with the models that lack no other by then.

    The next op is the one that unlocks most. Among equals it is the one that brings models nearest to that.
    """
    lacking, order = {model: set(ops) for model, ops in missing.items() if ops}, {}
    while lacking:
        best = max(sorted(set().union(*lacking.values())), key=lambda op: _worth(op, lacking.values()))
        order[best] = [model for model, ops in lacking.items() if ops == {best}]
        lacking = {model: ops - {best} for model, ops in lacking.items() if ops != {best}}
    return order


def _worth(op: str, lacks: Iterable[Collection[str]]) -> tuple[int, float]:
    sizes = [len(ops) for ops in lacks if op in ops]
    return sizes.count(1), sum(1 / size for size in sizes)
