"""Keeps a broadcast out of a reduction along it, on XLA's CPU back end.

YNNPACK's threads overwrite each other's partial results there, now and then: github.com/google/XNNPACK/pull/11243.
"""

import math
from typing import Any

from fxhlo.transforms import editing
from fxhlo.transforms.editing import op_names
from fxhlo.transforms.elementwise import ELEMENTWISE
from fxhlo.transforms.modules import operations_in
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

_KEEP_AXES = op_names("slice pad concatenate reverse reduce_window")


def keep_from_reductions(module: Any) -> None:
    repeated: dict[Any, set[int]] = {}  # the axes along which a value may be only a broadcast
    with editing.editing(module):
        for op in filter(editing.is_outside_reductions, operations_in(module.operation)[:-1]):
            if len(op.results) != 1:
                continue
            given = [repeated.get(x, set()) for x in op.operands if x.type.rank]
            if (
                given
                and (axes := given[0] & _folded_axes(op))
                and any(op.operands[0].type.shape[at] != 1 for at in axes)
            ):
                with editing.before(op):
                    op.operands[0] = computed(editing.value(op.operands[0])).handle
            elif axes := _repeated(op, given):
                repeated[op.result] = axes


def computed(x: Value) -> Value:
    """The same value, by two cheap ops that YNNPACK does not take and LLVM does not see through.

    A barrier would not do: under JAX's options, XLA drops it too early.
    """
    if x.dtype.is_floating_point:
        return hlo.select(hlo.is_nan(x), math.nan, x)
    return hlo.select(x == 0, 0, x) if hlo.is_integer(x.dtype) else x


def _folded_axes(op: Any) -> set[int]:
    if op.name == "stablehlo.reduce_window":
        return {axis for axis, size in enumerate(op.attributes["window_dimensions"]) if size > 1}
    return set(op.attributes["dimensions"]) if op.name == "stablehlo.reduce" else set()


def _repeated(op: Any, given: list[set[int]]) -> set[int]:
    name, shape = op.name.removeprefix("stablehlo."), op.result.type.shape
    every = set(range(len(shape)))
    if name == "constant":
        return every
    if name == "iota":
        return every - {op.attributes["iota_dimension"].value}
    if name == "broadcast_in_dim":
        sources = enumerate(zip(op.attributes["broadcast_dimensions"], op.operands[0].type.shape))
        return every - {axis for at, (axis, size) in sources if size != 1 and at not in given[0]}
    if not any(given):
        return set()
    if op.name in ELEMENTWISE:
        return set.intersection(*given)
    if name == "transpose":
        return {axis for axis, source in enumerate(op.attributes["permutation"]) if source in given[0]}
    if name == "reduce":
        kept = sorted(set(range(op.operands[0].type.rank)) - _folded_axes(op))
        return {axis for axis, source in enumerate(kept) if source in given[0]}
    if name == "reshape":
        return every if any(op.operands[0].type.shape[at] != 1 for at in given[0]) else set()
    return set.union(*given) if op.name in _KEEP_AXES else set()
