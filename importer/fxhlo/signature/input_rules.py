"""What a call's inputs must satisfy beyond their types: fixed values, strides, and being plain tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxhlo_maps.errors import InputError
from fxhlo_maps.hlo import TensorType

# These make, copy or print a tensor, and take no part in what is computed from it.
_HARMLESS_OVERRIDES = {
    *"__new__ __init__ __init_subclass__ __dict__ __weakref__ __repr__ __str__ __format__ __hash__".split(),
    *"__deepcopy__ __reduce__ __reduce_ex__ __getstate__ __setstate__ __setattr__ name".split(),
}


@dataclass(frozen=True)
class InputRules:
    """Inputs go by name."""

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
                    f"{name}: expected {expected!r}, which is fixed in this program, but got {shown(inputs[name])}"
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


def shown(argument: Any) -> str:
    if isinstance(argument, torch.Tensor):
        return str(TensorType(tuple(argument.shape), argument.dtype))
    return (
        repr(argument)
        if argument is None or isinstance(argument, int | float | str)
        else f"a {type(argument).__name__}"
    )
