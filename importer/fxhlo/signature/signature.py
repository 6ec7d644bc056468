"""What `@main` takes and gives, what its sizes must satisfy, and how that maps to a call of the model."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import sympy
import torch

from fxhlo.signature.input_rules import InputRules
from fxhlo.signature.slots import STORED, Role, Sizes, Slot
from fxhlo.signature.structure import Structure
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import Guard
from fxhlo_maps.hlo.dtypes import NARROWER


@dataclass(frozen=True)
class Signature:
    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    updates: Mapping[int, int]  # the position of each result that replaces an argument, and of that argument
    # The least and greatest value of each named size that the inputs determine; None where there is no bound.
    ranges: Mapping[str, tuple[int | None, int | None]]
    guards: tuple[Guard, ...]
    structure: Structure = field(compare=False)
    input_rules: InputRules = field(compare=False)
    fixed_outputs: Mapping[str, Any] = field(compare=False)  # those that are not computed, such as None
    # The most that each named size may be, measured ones too, if the module is padded to that.
    bounds: Mapping[str, int] | None = None

    def __repr__(self) -> str:
        spans = [f"{'' if low is None else low}..{'' if high is None else high}" for low, high in self.ranges.values()]
        sections = {
            "arguments": self.arguments,
            "results": self.results,
            "sizes": [f"{name} in {span}" for name, span in zip(self.ranges, spans)],
            "bounds": [f"{name} <= {bound}" for name, bound in (self.bounds or {}).items()],
            "guards": [guard.condition for guard in self.guards],
        }
        return "\n".join(
            f"{title}:" + "".join(f"\n  {row}" for row in rows) for title, rows in sections.items() if rows
        )

    @cached_property
    def stored(self) -> tuple[Slot, ...]:
        """The first arguments, which a program holds."""
        return tuple(slot for slot in self.arguments if slot.role in STORED)

    @cached_property
    def inputs(self) -> tuple[Slot, ...]:
        """The next arguments, which the caller gives."""
        return self.arguments[len(self.stored) :][: len(self.input_names) - len(self.input_rules.fixed)]

    @cached_property
    def derived_sizes(self) -> tuple[Slot, ...]:
        """The last arguments, which follow from the inputs' shapes or from what is `measured`."""
        return self.arguments[len(self.stored) + len(self.inputs) :]

    @cached_property
    def input_names(self) -> list[str]:
        """Of all the leaves of the model's arguments, the fixed ones too."""
        return self.structure.input_names()

    @cached_property
    def outputs(self) -> dict[str, int]:
        """The position of each result that the model returns."""
        return {slot.name: index for index, slot in enumerate(self.results) if slot.role is Role.OUTPUT}

    @cached_property
    def state(self) -> dict[str, int]:
        """The arguments that carry over from call to call, each with the position of the result that updates it."""
        return {self.arguments[at].name: index for index, at in self.updates.items() if at < len(self.stored)}

    @cached_property
    def written(self) -> dict[str, int]:
        """The inputs that the model writes to, likewise."""
        return {self.arguments[at].name: index for index, at in self.updates.items() if at >= len(self.stored)}

    @cached_property
    def measured(self) -> dict[int, sympy.Symbol]:
        """The sizes that depend on data, by the position of the result that gives each."""
        return {index: slot.number for index, slot in enumerate(self.results) if slot.role is Role.SIZE}

    @property
    def has_status(self) -> bool:
        return any(slot.role is Role.STATUS for slot in self.results[-1:])

    @property
    def draws(self) -> bool:
        return any(slot.role is Role.RANDOM_STATE for slot in self.stored[-1:])

    @property
    def is_dynamic(self) -> bool:
        """Whether the module has to be refined for each set of sizes."""
        return self.bounds is None and any(slot.role is Role.SIZE or slot.shape_label for slot in self.arguments)

    @property
    def is_plain(self) -> bool:
        """Whether tensors go in and come out just as they are, with no state and no condition beyond their kinds."""
        passing = (*self.inputs, *self.derived_sizes, *self.results)
        return (
            self.input_rules == InputRules()
            and self.bounds is None
            and self.input_names == list(self.structure.parameters)
            and len(self.outputs) == len(self.results)
            and not self.fixed_outputs
            and all(slot.number is None and slot.narrowed_from is None for slot in passing)
        )

    def named_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.input_names, self.structure.flatten(args, kwargs)))

    def key(self, values: Sizes) -> Hashable:
        """Equal for sizes that give the same static module. An int input that no shape depends on is left out."""
        if self.bounds is not None:
            return ()
        slots = [slot.substituted(values) for slot in self.arguments[len(self.stored) :]]
        return tuple(slot.number if slot.role is Role.SIZE else slot.sizes for slot in slots)

    def specialized(self, values: Sizes) -> Self:
        guards = [Guard(sizes.substituted(condition, values), reason) for condition, reason in self.guards]
        return replace(
            self,
            arguments=tuple(slot.substituted(values) for slot in self.arguments),
            results=tuple(slot.substituted(values) for slot in self.results),
            ranges={name: span for name, span in self.ranges.items() if name not in map(str, values)},
            guards=tuple(guard for guard in guards if guard.condition is not True),
        )

    def bounded(self, bounds: Mapping[str, int], arguments: Sequence[Slot], results: Sequence[Slot]) -> Self:
        return replace(self, arguments=tuple(arguments), results=tuple(results), bounds=bounds)

    def narrowed(self) -> Self:
        def narrow(slot: Slot) -> Slot:
            is_wide = slot.dtype in NARROWER
            return replace(slot, dtype=NARROWER[slot.dtype], narrowed_from=slot.dtype) if is_wide else slot

        return replace(self, arguments=tuple(map(narrow, self.arguments)), results=tuple(map(narrow, self.results)))

    def with_status(self) -> Self:
        return replace(self, results=(*self.results, STATUS))


STATUS = Slot(Role.STATUS.value, Role.STATUS, torch.int32, ())
RANDOM_STATE = Role.RANDOM_STATE.value  # the name of that argument


def order(slot: Slot) -> int:
    """Sorts arguments into their places. Those that are not stored keep their order."""
    return STORED.index(slot.role) if slot.role in STORED else len(STORED)


def updates_of(arguments: Sequence[Slot], results: Sequence[Slot], state: Mapping[str, int]) -> dict[int, int]:
    """`Signature.updates`, given its `state`. Any other update is an input's."""
    positions = {(slot.name, slot.role in STORED): index for index, slot in enumerate(arguments)}
    return {
        index: positions[slot.replaces, state.get(slot.replaces) == index]
        for index, slot in enumerate(results)
        if slot.replaces
    }
