"""One argument or result of `@main`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any

import sympy
import torch

from fxhlo_maps.hlo import Shape, TensorType, sizes

Sizes = dict[sympy.Symbol, Any]  # the values of named sizes


class Role(StrEnum):
    """In the order in which they stand in `@main`, except that an int input which shapes depend on is a `SIZE`."""

    PARAMETER = auto()
    BUFFER = auto()
    CONSTANT = auto()
    RANDOM_STATE = auto()
    INPUT = auto()
    OUTPUT = auto()
    UPDATE = auto()  # the new value of an argument
    SIZE = auto()  # an argument that a shape needs, or a result that measures one
    STATUS = auto()  # which data check has failed

    def __repr__(self) -> str:
        return repr(self.value)


WEIGHTS = (Role.PARAMETER, Role.BUFFER, Role.CONSTANT)
STORED = (*WEIGHTS, Role.RANDOM_STATE)


@dataclass(frozen=True)
class Slot:
    name: str
    role: Role
    dtype: torch.dtype
    sizes: Shape = field(repr=False)
    replaces: str | None = None  # for an update: the name of its argument
    # For a scalar that stands for a Python number or a size: its value, over the program's named sizes.
    number: Any = field(default=None, repr=False)
    # The model's own 64-bit dtype, where the target has made `dtype` a narrower one.
    narrowed_from: torch.dtype | None = None
    # In a bounded module: the static shape that `@main` has here, if `sizes` are not static.
    padded_shape: tuple[int, ...] | None = None

    @property
    def model_dtype(self) -> torch.dtype:
        return self.narrowed_from or self.dtype

    @property
    def is_weight(self) -> bool:
        return self.role in WEIGHTS

    @property
    def is_parameter(self) -> bool:
        return self.role is Role.PARAMETER

    @property
    def fixed_size(self) -> int | None:
        """The value of a size, once that is known. It is then no concern of the module's, but stays an argument."""
        return self.number if self.role is Role.SIZE and isinstance(self.number, int) else None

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
        padding = "" if self.padded_shape is None else f" in {list(self.padded_shape)}"
        return f"{self.name}: {TensorType(self.sizes, self.dtype)}{padding} ({role})"

    def padded_to(self, shape: Sequence[int]) -> "Slot":
        return self if sizes.is_static(self.sizes) else replace(self, padded_shape=tuple(shape))

    def substituted(self, values: Mapping[sympy.Symbol, Any]) -> "Slot":
        shape = tuple(sizes.substituted(size, values) for size in self.sizes)
        return replace(self, sizes=shape, number=sizes.substituted(self.number, values))


def size_symbol(name: str) -> sympy.Symbol:
    """The symbol for a named size in a signature. It assumes no sign, so that no guard simplifies away."""
    return sympy.Symbol(name, integer=True)


def size_slot(symbol: sympy.Symbol) -> Slot:
    """The argument of a bounded module that holds a named size."""
    return Slot(symbol.name, Role.SIZE, torch.int64, (), number=symbol)
