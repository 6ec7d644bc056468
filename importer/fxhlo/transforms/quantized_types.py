"""Takes `!quant.uniform` types past the tools that cannot handle them: XLA, and StableHLO's shape refinement."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from fxhlo.transforms.modules import operations_in
from fxhlo_maps.hlo.builder import run_passes

_CAST = "stablehlo.bitcast_convert"
# jaxlib has no bindings for these types.
_UNIFORM = re.compile(
    r"!quant\.uniform<(?P<sign>[iu])(?P<bits>8|16|32)(<(?P<low>-?\d+):(?P<high>-?\d+)>)?"
    r":f32(:(?P<axis>\d+))?, \{?(?P<pairs>[^{}]+)\}?>"
)
_STANDS_IN = "fxhlo.cast"
_DETOUR_STEPS = 3


def make_arithmetic(module: Any) -> None:
    """Write out quantising and dequantising as the specification defines them.

    StableHLO's own pass reads unsigned storage as signed, and fails on a quantised axis that is not the last.
    """
    for producer in list(filter(_gives_storage, operations_in(module.operation))):
        kind, source = _Uniform(producer.result.type), producer.operands[0]
        with module.context, producer.location, ir.InsertionPoint(producer):
            stored = _cast(source, kind.storage) if producer.name == _CAST else kind.quantize(source)
        for user in [use.owner.operation for use in producer.result.uses]:
            with module.context, user.location, ir.InsertionPoint(user):
                new = _cast(stored, user.result.type) if user.name == _CAST else kind.dequantize(stored)
            user.result.replace_all_uses_with(new)
            user.erase()
        producer.erase()


def _gives_storage(operation: Any) -> bool:
    """Whether this makes a quantised value that is used as ours are: dequantised, or read as integers."""
    if operation.name not in (_CAST, "stablehlo.uniform_quantize") or _is_quantized(operation.operands[0]):
        return False
    users = [use.owner.operation for use in operation.result.uses]
    return bool(_UNIFORM.fullmatch(str(operation.result.type.element_type))) and all(
        user.name in (_CAST, "stablehlo.uniform_dequantize") and not _is_quantized(user.result) for user in users
    )


def _is_quantized(value: Any) -> bool:
    return str(value.type.element_type).startswith("!quant.")


def _cast(value: Any, kind: Any) -> Any:
    return value if value.type == kind else stablehlo.bitcast_convert(kind, value)


class _Uniform:
    """The arithmetic of one quantised tensor type."""

    def __init__(self, kind: Any) -> None:
        (parts,) = [match.groupdict() for match in _UNIFORM.finditer(str(kind.element_type))]
        limits = np.iinfo(f"{parts['sign']}{int(parts['bits']) // 8}")
        pairs = [pair.partition(":") for pair in parts["pairs"].split(",")]
        self.scales, self.zero_points = [float(pair[0]) for pair in pairs], [int(pair[2] or 0) for pair in pairs]
        self.limits = int(parts["low"] or limits.min), int(parts["high"] or limits.max)
        self.axes = [] if parts["axis"] is None else [int(parts["axis"])]
        with kind.context, ir.Location.unknown():
            self.storage, self.floats = (
                ir.RankedTensorType.get(kind.shape, mlir.dtype_to_ir_type(np.dtype(dtype)))
                for dtype in (limits.dtype, np.float32)
            )

    def quantize(self, value: Any) -> Any:
        scales, zero_points = self._parameters(value)
        steps = stablehlo.add(stablehlo.divide(value, scales), zero_points)
        low, high = map(_floats, self.limits)
        return stablehlo.convert(self.storage, stablehlo.round_nearest_even(stablehlo.clamp(low, steps, high)))

    def dequantize(self, stored: Any) -> Any:
        scales, zero_points = self._parameters(stored)
        return stablehlo.multiply(stablehlo.subtract(stablehlo.convert(self.floats, stored), zero_points), scales)

    def _parameters(self, like: Any) -> list[Any]:
        """The scales and the zero points, in the shape of this value."""
        constants = [_floats(numbers if self.axes else numbers[0]) for numbers in (self.scales, self.zero_points)]
        if self.floats.has_static_shape:
            return [stablehlo.broadcast_in_dim(self.floats, each, self.axes) for each in constants]
        one = ir.RankedTensorType.get([1], ir.IntegerType.get_signless(32))
        sizes = [stablehlo.reshape(one, stablehlo.get_dimension_size(like, axis)) for axis in range(self.floats.rank)]
        shape = stablehlo.concatenate(sizes, 0)
        return [stablehlo.dynamic_broadcast_in_dim(self.floats, each, shape, self.axes) for each in constants]


def _floats(numbers: Any) -> Any:
    return stablehlo.constant(mlir.ir_attribute(np.array(numbers, np.float32)))


@contextlib.contextmanager
def casts_hidden(module: Any) -> Iterator[None]:
    """Refinement crashes on a cast to or from a quantised type. Inside the block, each is a detour through float32."""
    casts = [
        cast
        for cast in operations_in(module.operation, _CAST)
        if _is_quantized(cast.operands[0]) or _is_quantized(cast.result)
    ]
    for cast in casts:
        with module.context, cast.location, ir.InsertionPoint(cast):
            end = _detour(cast.operands[0], cast.result.type)
            end.owner.attributes[_STANDS_IN] = ir.UnitAttr.get()
        cast.result.replace_all_uses_with(end)
        cast.erase()
    yield
    if casts:
        _restore_casts(module)


def _detour(value: Any, kind: Any) -> Any:
    """Only its types count. `popcnt` is there because refinement never folds it."""
    if _is_quantized(value):
        return stablehlo.popcnt(stablehlo.convert(kind, stablehlo.uniform_dequantize(value)))
    floats = ir.RankedTensorType.get(kind.shape, ir.F32Type.get())
    return stablehlo.uniform_quantize(kind, stablehlo.convert(floats, stablehlo.popcnt(value)))


def _restore_casts(module: Any) -> None:
    for end in operations_in(module.operation):
        if _STANDS_IN in end.attributes:
            source = end.result
            for _ in range(_DETOUR_STEPS):
                source = source.owner.operands[0]
            with module.context, end.location, ir.InsertionPoint(end):
                end.result.replace_all_uses_with(stablehlo.bitcast_convert(end.result.type, source))
    run_passes(module, "trivial-dce")
