"""Checks one call against the signature, and works out the sizes that it gives."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from fxhlo.signature.input_rules import shown
from fxhlo.signature.signature import Signature
from fxhlo.signature.slots import Sizes, Slot, size_symbol
from fxhlo_maps.errors import BoundError, InputError, UntracedError
from fxhlo_maps.hlo import TensorType, sizes

MOST_VARIANTS = 64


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
            raise UntracedError(
                f"{slot.name}: expected {expected}, but got {shown(argument)} ({where} must be {size}{known})"
            )
    check_sizes(signature, values, origins)
    return values


def _value(values: Sizes, name: str) -> Any:
    return next(value for symbol, value in values.items() if symbol.name == name)


def _check_kind(slot: Slot, argument: Any) -> None:
    if slot.number is not None:
        if type(argument) is not int:
            raise InputError(f"{slot.name}: expected an int, but got {shown(argument)}")
        if not -(2**63) <= argument < 2**63:
            raise InputError(f"{slot.name}: {argument} does not fit in 64 bits")
        return
    expected = f"{slot.name}: expected {TensorType(slot.sizes, slot.model_dtype)}"
    if not isinstance(argument, torch.Tensor):
        raise InputError(f"{expected}, a torch tensor, but got {shown(argument)}")
    if argument.dtype not in (slot.dtype, slot.narrowed_from):
        raise InputError(f"{expected}, but got {shown(argument)} (wrong dtype)")
    if argument.dim() != len(slot.sizes):
        raise InputError(f"{expected}, but got {shown(argument)} (rank {argument.dim()} instead of {len(slot.sizes)})")


def chosen_sizes(signature: Signature, fixed: Mapping[str, Any]) -> Sizes:
    """The sizes that a user has fixed by name."""
    if signature.bounds is not None:
        raise InputError("the program is bounded; specialize the dynamic one, and then bound what is left")
    for name, value in fixed.items():
        if name not in signature.ranges:
            raise InputError(f"the program has no size named {name}; it has {', '.join(signature.ranges) or 'none'}")
        if type(value) is not int:
            raise InputError(f"{name}: expected an int, but got {value!r}")
    values = {size_symbol(name): value for name, value in fixed.items()}
    check_sizes(signature, values, {})
    return values


def chosen_bounds(signature: Signature, given: Mapping[str, Any]) -> list[dict[str, int]]:
    """Each combination of the bounds that a user has given by name, the smallest first."""
    if signature.bounds is not None:
        raise InputError("the program is bounded already; call bounded on the dynamic one")
    names, choices = [*signature.ranges, *map(str, signature.measured.values())], {}
    for name, value in given.items():
        if name not in names:
            raise InputError(f"the program has no size named {name}; it has {', '.join(names) or 'none'}")
        bounds = list(value) if isinstance(value, list | tuple | range) else [value]
        if not bounds or any(type(bound) is not int for bound in bounds):
            raise InputError(f"{name}: expected an int or a list of ints, but got {value!r}")
        if min(bounds) < (least := max(signature.ranges.get(name, (1,))[0] or 1, 1)):
            raise InputError(f"{name}: its bound must be at least {least}, not {min(bounds)}")
        choices[name] = sorted(set(bounds))
    if (count := math.prod(map(len, choices.values()))) > MOST_VARIANTS:
        raise InputError(f"these lists of bounds would make {count} modules, and the most is {MOST_VARIANTS}")
    ordered = [name for name in names if name in choices]
    combinations = sorted(itertools.product(*map(choices.__getitem__, ordered)), key=math.prod)
    return [dict(zip(ordered, combination)) for combination in combinations]


def check_sizes(signature: Signature, values: Sizes, origins: Mapping[str, str]) -> None:
    """Enforce the ranges, the bounds, and each guard whose sizes are all among `values`."""

    def told(symbol: sympy.Symbol) -> str:
        return f"{symbol} = {values[symbol]}" + (f" ({origins[symbol.name]})" if symbol.name in origins else "")

    for symbol, value in values.items():
        low, high = signature.ranges.get(symbol.name, (None, None))
        if (low is not None and value < low) or (high is not None and value > high):
            span = f"at least {low}" if high is None else f"at most {high}" if low is None else f"from {low} to {high}"
            causes = (f" ({each.reason})" for each in signature.guards if fails(each.condition, {symbol: value}))
            raise UntracedError(f"{told(symbol)}, but the program needs it to be {span}{next(causes, '')}")
    for symbol, value in values.items():
        if value > (bound := (signature.bounds or {}).get(symbol.name, value)):
            raise BoundError(f"{told(symbol)}, but its bound is {bound}")
    for guard in signature.guards:
        if fails(guard.condition, values):
            involved = ", ".join(map(told, sorted(sizes.symbols_in(guard.condition) & values.keys(), key=str)))
            raise UntracedError(f"{involved}, but the program needs {_readable(guard.condition)} ({guard.reason})")


def fails(condition: sizes.Condition, values: Sizes) -> bool:
    try:
        return sizes.substituted(condition, values) is False
    except (ZeroDivisionError, AssertionError):  # torch's `Mod` asserts what held for sizes of 2 and more
        return True


def _readable(condition: sympy.Basic) -> str:
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if condition.is_Relational else str(condition)
