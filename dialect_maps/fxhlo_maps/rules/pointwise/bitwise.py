"""Ops on bits and on truth values."""

from collections.abc import Callable

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Operand, Value
from fxhlo_maps.hlo.elementwise import known_number
from fxhlo_maps.registry import elementwise

aten, prims = torch.ops.aten, torch.ops.prims


@elementwise(aten.bitwise_and, aten.__and__, aten.logical_and, prims.bitwise_and)
def bitwise_and(x: Value, y: Value) -> Value:
    return x & y


@elementwise(aten.bitwise_or, aten.__or__, aten.logical_or, prims.bitwise_or)
def bitwise_or(x: Value, y: Value) -> Value:
    return x | y


@elementwise(aten.bitwise_xor, aten.__xor__, aten.logical_xor, prims.bitwise_xor)
def bitwise_xor(x: Value, y: Value) -> Value:
    return x ^ y


@elementwise(aten.bitwise_not, aten.logical_not, prims.bitwise_not)
def bitwise_not(x: Value) -> Value:
    return ~x


def _shifted(shift: Callable[[Value, Value], Value], x: Value, by: Value, beyond: Operand) -> Value:
    """StableHLO does not say what a shift gives that is negative or as long as the type. Eager gives `beyond`."""
    bits = 8 * hlo.stored(x.dtype).itemsize
    if known_number(by) in range(bits):
        return shift(x, by)
    inside = (by >= 0) & (by < bits)
    return hlo.select(inside, shift(x, hlo.select(inside, by, 0)), beyond)


@elementwise(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left)
def shift_left(x: Value, by: Value) -> Value:
    return _shifted(hlo.shift_left, x, by, 0)


@elementwise(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic)
def shift_right(x: Value, by: Value) -> Value:
    return _shifted(hlo.shift_right, x, by, -(x < 0).to(x.dtype))
