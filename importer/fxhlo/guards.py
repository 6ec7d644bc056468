"""Checks one call against the signature, and works out the sizes that it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from fxhlo.signature import Signature, Slot
from fxhlo_maps.errors import InputError
from fxhlo_maps.hlo import TensorType, sizes

Sizes = dict[sympy.Symbol, Any]


@dataclass(frozen=True)
class InputRules:
    """What a call must satisfy beyond the signature. Inputs go by name."""

    fixed: Mapping[str, Any] = field(default_factory=dict)  # values that were traced into the graph
    # A program that uses `as_strided` holds only for inputs that lie in memory as the examples did.
    axis_orders: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    offsets: Mapping[str, int] = field(default_factory=dict)

    def check(self, inputs: Mapping[str, Any]) -> None:
        for name, expected in self.fixed.items():
            if type(inputs[name]) is not type(expected) or repr(inputs[name]) != repr(expected):
                raise InputError(
                    f"{name}: expected {expected!r}, which is fixed in this program, but got {_shown(inputs[name])}"
                )
        for name, order in self.axis_orders.items():
            tensor = inputs[name]
            if not tensor.permute(order).is_contiguous() or tensor.storage_offset() != self.offsets.get(
                name, tensor.storage_offset()
            ):
                raise InputError(f"{name}: the program uses as_strided, so this must lie in memory as the example did")


def _shown(argument: Any) -> str:
    if isinstance(argument, torch.Tensor):
        return str(TensorType(tuple(argument.shape), argument.dtype))
    return (
        repr(argument)
        if argument is None or isinstance(argument, int | float | str)
        else f"a {type(argument).__name__}"
    )


def solve_sizes(signature: Signature, given: Sequence[tuple[Slot, Any]]) -> Sizes:
    """The value of every named size, from the user's tensors and ints."""
    facts = []  # (expression, actual size, slot, argument, where)
    for slot, argument in given:
        _check_kind(slot, argument)
        if slot.number is not None:
            facts.append((slot.number, argument, slot, argument, slot.name))
        else:
            axes = enumerate(zip(slot.sizes, argument.shape))
            facts += [(size, actual, slot, argument, f"axis {axis}") for axis, (size, actual) in axes]
    values: Sizes = {}
    origins: dict[str, str] = {}
    for size, actual, slot, _, where in sorted(facts, key=lambda fact: not isinstance(fact[0], sympy.Symbol)):
        if (linear := sizes.as_linear(size)) and linear.symbol not in values:
            values[linear.symbol] = (actual - linear.offset) // linear.scale
            origins[linear.symbol.name] = slot.name if where == slot.name else f"{where} of {slot.name}"
    for size, actual, slot, argument, where in facts:
        if sizes.substituted(size, values) != actual:
            names = sorted(symbol.name for symbol in sizes.symbols_in(size) & values.keys())
            known = "".join(f"; {name} = {_value(values, name)}, from {origins[name]}" for name in names)
            expected = size if slot.number is not None else TensorType(slot.sizes, slot.model_dtype)
            raise InputError(
                f"{slot.name}: expected {expected}, but got {_shown(argument)} ({where} must be {size}{known})"
            )
    check_sizes(signature, values, origins)
    return values


def _value(values: Sizes, name: str) -> Any:
    return next(value for symbol, value in values.items() if symbol.name == name)


def _check_kind(slot: Slot, argument: Any) -> None:
    if slot.number is not None:
        if type(argument) is not int:
            raise InputError(f"{slot.name}: expected an int, but got {_shown(argument)}")
        if not -(2**63) <= argument < 2**63:
            raise InputError(f"{slot.name}: {argument} does not fit in 64 bits")
        return
    expected = f"{slot.name}: expected {TensorType(slot.sizes, slot.model_dtype)}"
    if not isinstance(argument, torch.Tensor):
        raise InputError(f"{expected}, a torch tensor, but got {_shown(argument)}")
    if argument.dtype not in (slot.dtype, slot.narrowed_from):
        raise InputError(f"{expected}, but got {_shown(argument)} (wrong dtype)")
    if argument.dim() != len(slot.sizes):
        raise InputError(f"{expected}, but got {_shown(argument)} (rank {argument.dim()} instead of {len(slot.sizes)})")


def check_sizes(signature: Signature, values: Sizes, origins: Mapping[str, str]) -> None:
    """Enforce the ranges, and each guard whose sizes are all among `values`."""

    def told(symbol: sympy.Symbol) -> str:
        return f"{symbol} = {values[symbol]}" + (f" ({origins[symbol.name]})" if symbol.name in origins else "")

    for symbol, value in values.items():
        low, high = signature.ranges.get(symbol.name, (None, None))
        if (low is not None and value < low) or (high is not None and value > high):
            span = f"at least {low}" if high is None else f"at most {high}" if low is None else f"from {low} to {high}"
            raise InputError(f"{told(symbol)}, but the program needs it to be {span}")
    for guard in signature.guards:
        if sizes.substituted(guard.condition, values) is False:
            involved = ", ".join(map(told, sorted(sizes.symbols_in(guard.condition) & values.keys(), key=str)))
            raise InputError(f"{involved}, but the program needs {_readable(guard.condition)} ({guard.reason})")


def _readable(condition: sympy.Basic) -> str:
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if condition.is_Relational else str(condition)
