"""What `@main` takes and gives, and what its sizes must satisfy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch

from fxhlo_maps.hlo import Shape, TensorType, sizes
from fxhlo_maps.hlo.builder import Guard

WEIGHT_ROLES = ("parameter", "buffer", "constant")


@dataclass(frozen=True)
class Slot:
    """One argument or result of `@main`.

    The role of an argument is "parameter", "buffer", "constant", "random_state", "input" or "size". The role of a
    result is "output", "update" (the new value of the argument that it `replaces`), "size" or "status".
    """

    name: str
    role: str
    dtype: torch.dtype
    sizes: Shape = field(repr=False)
    replaces: str | None = None
    # For a scalar that stands for a Python number or a size: its value, over the program's named sizes.
    number: Any = field(default=None, repr=False)
    # The model's own 64-bit dtype, where the target has made `dtype` a narrower one.
    narrowed_from: torch.dtype | None = None

    @property
    def model_dtype(self) -> torch.dtype:
        return self.narrowed_from or self.dtype

    @property
    def shape(self) -> tuple[int | str, ...]:
        """Static sizes as ints, and the others by name, such as "batch" or "2*n"."""
        return tuple(size if isinstance(size, int) else str(size) for size in self.sizes)

    @property
    def shape_label(self) -> str | None:
        """The named sizes behind a type's `?`, as the module's text gives them."""
        return None if sizes.is_static(self.sizes) else f"[{', '.join(map(str, self.sizes))}]"

    def __repr__(self) -> str:
        role = f"replaces {self.replaces}" if self.replaces else self.role
        return f"{self.name}: {TensorType(self.sizes, self.dtype)} ({role})"

    def substituted(self, values: Mapping[sympy.Symbol, Any]) -> "Slot":
        shape = tuple(sizes.substituted(size, values) for size in self.sizes)
        return replace(self, sizes=shape, number=sizes.substituted(self.number, values))


@dataclass(frozen=True)
class Signature:
    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    # The least and greatest value of each named size that the inputs determine; None where there is no bound.
    ranges: Mapping[str, tuple[int | None, int | None]] = field(default_factory=dict)
    guards: tuple[Guard, ...] = ()

    def __repr__(self) -> str:
        spans = [f"{'' if low is None else low}..{'' if high is None else high}" for low, high in self.ranges.values()]
        sections = {
            "arguments": self.arguments,
            "results": self.results,
            "sizes": [f"{name} in {span}" for name, span in zip(self.ranges, spans)],
            "guards": [guard.condition for guard in self.guards],
        }
        return "\n".join(
            f"{title}:" + "".join(f"\n  {row}" for row in rows) for title, rows in sections.items() if rows
        )

    @property
    def state(self) -> dict[str, int]:
        """The arguments that carry over from call to call, each with the position of the result that updates it."""
        kept = {slot.name for slot in self.arguments if slot.role != "input"}
        return {slot.replaces: index for index, slot in enumerate(self.results) if slot.replaces in kept}

    @property
    def updates(self) -> dict[int, int]:
        """The position of each result that replaces an argument, and of that argument. Weights win a shared name."""
        positions = {slot.name: index for index, slot in reversed(list(enumerate(self.arguments)))}
        return {index: positions[slot.replaces] for index, slot in enumerate(self.results) if slot.replaces}


def size_symbol(name: str) -> sympy.Symbol:
    """The symbol for a named size in a signature. It assumes no sign, so that no guard simplifies away."""
    return sympy.Symbol(name, integer=True)
