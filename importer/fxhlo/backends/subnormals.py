"""Keeps subnormal numbers on XLA's CPU back end, which takes them for 0 and has no option against that.

An op is carried out in float64, where those of float32 and bfloat16 are ordinary numbers, and its result is rounded as
the narrow type would round it. Values cross between the two as bits, since a cast would flush them.
"""

from typing import Any

import torch

from fxhlo.backends import underflow
from fxhlo.transforms import editing
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

_WIDE = dict.fromkeys((torch.float32, torch.bfloat16), torch.float64)


def keep(module: Any) -> None:
    with editing.editing(module):
        exact: dict[Any, Any] = {}  # for the result of an op that was carried, the same value in float64
        for operation in underflow.ops_to_carry(module):
            dtypes = [editing.dtype_of(each) for each in operation.results]
            if _WIDE.keys().isdisjoint([*dtypes, *map(editing.dtype_of, operation.operands)]):
                continue
            if operation.name == "stablehlo.rsqrt" and dtypes == [torch.float32] and operation.operands[0] not in exact:
                with editing.before(operation):
                    editing.replace(operation, [_inverse_root(editing.value(operation.operands[0])).handle])
                continue
            with editing.before(operation):
                operands = [_widened(editing.value(exact.get(each, each))) for each in operation.operands]
                pairs = list(map(_rounded, _carried(operation, operands, dtypes[0]), dtypes))
            exact |= {narrow.handle: wide.handle for narrow, wide in pairs}
            editing.replace(operation, [narrow.handle for narrow, _ in pairs])


def _carried(operation: Any, operands: list[Value], dtype: torch.dtype) -> list[Value]:
    if operation.name == "stablehlo.logistic":  # in eager it is 0 as soon as the exponential overflows
        return [1 / (1 + hlo.exp(-operands[0]).to(hlo.widened(dtype)).to(torch.float64))]
    if operation.name == "stablehlo.rsqrt":  # eager rounds the root before it divides
        return [1 / hlo.sqrt(operands[0]).to(hlo.widened(dtype)).to(torch.float64)]
    return editing.copy_of(operation, operands, _WIDE)


def _inverse_root(x: Value) -> Value:
    """In float32 after all: a subnormal number is scaled up by 2**150, and no result is subnormal."""
    bits = hlo.bitcast(x, torch.int32)
    steps = bits & torch.iinfo(torch.int32).max
    is_small, scaled = steps < 2**23, (steps + steps).to(x.dtype)
    root = hlo.sqrt(hlo.select(is_small, hlo.select(bits < 0, -scaled, scaled), x))
    return hlo.select(is_small, hlo.as_value(2.0**75, x.dtype), 1) / root


def _spacing(dtype: torch.dtype) -> float:
    """Every subnormal number is a multiple of this, and its bits say which."""
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


def _widened(x: Value) -> Value:
    if x.dtype not in _WIDE:
        return x
    bits = hlo.bitcast(x, hlo.SIGNED_OF_WIDTH[x.dtype.itemsize])
    steps = bits & torch.iinfo(bits.dtype).max
    small = steps.to(torch.float64) * _spacing(x.dtype)
    return hlo.select(steps < 1 / torch.finfo(x.dtype).eps, hlo.select(bits < 0, -small, small), x.to(torch.float64))


def _rounded(x: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """The nearest number of this dtype: as such, and in float64."""
    if dtype not in _WIDE:
        return x, x
    usual, is_small = x.to(torch.float32).to(dtype), abs(x) < torch.finfo(dtype).tiny
    steps = hlo.round_half_even(hlo.select(is_small, x, 0) * (1 / _spacing(dtype)))
    integer = hlo.SIGNED_OF_WIDTH[dtype.itemsize]
    bits = hlo.bitcast(usual, integer)
    bits = hlo.select(is_small, abs(steps).to(integer) | (bits & torch.iinfo(integer).min), bits)
    return hlo.bitcast(bits, dtype), hlo.select(is_small, steps * _spacing(dtype), usual.to(torch.float64))
