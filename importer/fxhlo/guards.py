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
# These make, copy or print a tensor, and take no part in what is computed from it.
_HARMLESS_OVERRIDES = {
    *"__new__ __init__ __init_subclass__ __dict__ __weakref__ __repr__ __str__ __format__ __hash__".split(),
    *"__deepcopy__ __reduce__ __reduce_ex__ __getstate__ __setstate__ __setattr__ name".split(),
}


@dataclass(frozen=True)
class InputRules:
    """What a call must satisfy beyond the signature. Inputs go by name."""

    fixed: Mapping[str, Any] = field(default_factory=dict)  # values that were traced into the graph
    # A program that uses `as_strided`, or writes to what only some strides make a view, holds only for inputs that lie
    # in memory as the examples did.
    axis_orders: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    offsets: Mapping[str, int] = field(default_factory=dict)
    gaps: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # see `gaps_in`; absent where there are none

    def check(self, inputs: Mapping[str, Any]) -> None:
        for name, argument in inputs.items():
            if problem := why_not_plain(argument):
                raise InputError(f"{name}: {problem}")
        for name, expected in self.fixed.items():
            if type(inputs[name]) is not type(expected) or repr(inputs[name]) != repr(expected):
                raise InputError(
                    f"{name}: expected {expected!r}, which is fixed in this program, but got {_shown(inputs[name])}"
                )
        for name, order in self.axis_orders.items():
            tensor, gaps = inputs[name], self.gaps.get(name, [0] * len(order))
            pairs = zip(tensor.shape, gaps_in(tensor.shape, tensor.stride(), order), gaps)
            is_moved = tensor.storage_offset() != self.offsets.get(name, tensor.storage_offset())
            if is_moved or (tensor.numel() and any(size > 1 and gap != expected for size, gap, expected in pairs)):
                raise InputError(
                    f"{name}: the program uses as_strided, or writes to what may be a view or a copy, as the results "
                    "of reshape and contiguous are, so this must lie in memory as the example did"
                )


def gaps_in(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """For each axis, 0 if it steps just past the axes after it in `order`, 1 if further, and -1 if less far."""
    gaps, span = [0] * len(shape), 1
    for axis in reversed(order):
        if shape[axis] > 1:
            gaps[axis] = (strides[axis] > span) - (strides[axis] < span)
            span = max(span, strides[axis] * shape[axis])
    return tuple(gaps)


def why_not_plain(argument: Any) -> str | None:
    """What a subclass of `Tensor` changes about its ops, if anything. A program runs those of a plain tensor."""
    kind = type(argument)
    if kind is torch.Tensor or not issubclass(kind, torch.Tensor):
        return None
    for base in (base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__):
        for name, member in vars(base).items():
            is_own = hasattr(torch.Tensor, name) and member is not getattr(torch.nn.Parameter, name)
            if is_own and name not in _HARMLESS_OVERRIDES and (callable(member) or hasattr(member, "__get__")):
                return (
                    f"a {kind.__name__} overrides {name}, which a program cannot follow; "
                    "if a plain tensor gives the same results, pass tensor.as_subclass(torch.Tensor)"
                )
    return None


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
        if fails(guard.condition, values):
            involved = ", ".join(map(told, sorted(sizes.symbols_in(guard.condition) & values.keys(), key=str)))
            raise InputError(f"{involved}, but the program needs {_readable(guard.condition)} ({guard.reason})")


def fails(condition: sizes.Condition, values: Sizes) -> bool:
    try:
        return sizes.substituted(condition, values) is False
    except (ZeroDivisionError, AssertionError):  # torch's `Mod` asserts what held for sizes of 2 and more
        return True


def _readable(condition: sympy.Basic) -> str:
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if condition.is_Relational else str(condition)
