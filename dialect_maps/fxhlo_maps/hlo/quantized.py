"""StableHLO's quantised types. Outside these two ops, a quantised tensor is its integers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jax.extend.mlir import ir

from fxhlo_maps.hlo.builder import current, emit
from fxhlo_maps.hlo.dtypes import TensorType
from fxhlo_maps.hlo.value import Value


class Uniform(NamedTuple):
    """The integer `q` stands for `(q - zero_point) * scale`. With an `axis`, each position on it has its own pair."""

    storage: torch.dtype
    low: int
    high: int
    scales: Sequence[float]
    zero_points: Sequence[int]
    axis: int | None = None

    def mlir(self) -> str:
        storage = f"{'i' if self.storage.is_signed else 'u'}{8 * self.storage.itemsize}<{self.low}:{self.high}>"
        pairs = ",".join(
            f"{float(np.float32(scale)):.17e}:{zero}" for scale, zero in zip(self.scales, self.zero_points)
        )
        parameters = f"f32, {pairs}" if self.axis is None else f"f32:{self.axis}, {{{pairs}}}"
        return f"!quant.uniform<{storage}:{parameters}>"


def _as_quantized(name: str, x: Value, uniform: Uniform) -> Value:
    builder = current()
    kind = ir.RankedTensorType.get(builder.type(x.type).shape, ir.Type.parse(uniform.mlir()))
    producer = x.handle.owner
    if getattr(producer, "name", "") == "stablehlo.bitcast_convert" and producer.operands[0].type == kind:
        return Value(producer.operands[0], x.shape, uniform.storage)
    operation = ir.Operation.create(f"stablehlo.{name}", [kind], [x.handle], loc=builder.location, ip=builder.scope.end)
    return Value(operation.result, x.shape, uniform.storage)


def uniform_quantize(x: Value, uniform: Uniform) -> Value:
    """From float32 to the storage integers."""
    quantized = _as_quantized("uniform_quantize", x, uniform)
    return emit("bitcast_convert", [quantized], quantized.type)


def uniform_dequantize(x: Value, uniform: Uniform) -> Value:
    """From the storage integers to float32."""
    quantized = _as_quantized("bitcast_convert", x, uniform)
    return emit("uniform_dequantize", [quantized], TensorType(x.shape, torch.float32))


def known_numbers(operand: Any) -> list[Any] | None:
    """The elements of a number or of a constant, or None for a value that is not known at import."""
    if not isinstance(operand, Value):
        return [operand] if isinstance(operand, int | float) else None
    if getattr(operand.handle.owner, "name", "") != "stablehlo.constant":
        return None
    return np.array(ir.DenseElementsAttr(operand.handle.owner.attributes["value"])).ravel().tolist()
