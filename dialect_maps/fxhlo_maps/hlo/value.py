"""`Value`: a tensor in the module under construction, with the operators of an array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import sympy
import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.dtypes import TensorType
from fxhlo_maps.hlo.sizes import Shape, Size

Real: TypeAlias = bool | int | float | sympy.Basic
Scalar: TypeAlias = Real | complex


def _operator(name: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: getattr(hlo, name)(self, other)


def _reflected(name: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: getattr(hlo, name)(other, self)


def _comparison(direction: str) -> Any:
    return lambda self, other: hlo.compare(self, other, direction)


class Value:
    """Operators broadcast, but never promote: two values must share a dtype, and a number takes that dtype.

    `/` is StableHLO's division, which truncates integers.
    """

    __slots__ = ("broadcast_from", "dtype", "handle", "reshaped_from", "shape", "transposed_from")
    _op_priority = 100  # makes `size * value` ours rather than sympy's
    __array_ufunc__ = None  # and likewise for NumPy's scalars

    def __init__(self, handle: Any, shape: Shape, dtype: torch.dtype) -> None:
        self.handle = handle
        self.shape = shape
        self.dtype = dtype
        # The operand and the axes, if that is how this was made, so that a later op can fold the step away.
        self.reshaped_from: Value | None = None
        self.transposed_from: tuple[Value, list[int]] | None = None
        self.broadcast_from: tuple[Value, list[int]] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    def to(self, dtype: torch.dtype) -> Value:
        return hlo.convert(self, dtype)

    def __repr__(self) -> str:
        return f"Value({self.type})"

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth at import: use hlo.select or hlo.cond")

    def __neg__(self) -> Value:
        return hlo.negate(self)

    def __invert__(self) -> Value:
        return hlo.bitwise_not(self)

    def __abs__(self) -> Value:
        return hlo.abs(self)

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __eq__, __ne__ = _comparison("EQ"), _comparison("NE")
    __lt__, __le__ = _comparison("LT"), _comparison("LE")
    __gt__, __ge__ = _comparison("GT"), _comparison("GE")
    __hash__ = object.__hash__


Operand: TypeAlias = Value | Scalar
