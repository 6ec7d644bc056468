"""What is known of each value of the dynamic module: its padded form, and for a size its formula."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jax.extend.mlir import ir

from fxhlo.transforms import editing
from fxhlo.transforms.bounding.extents import Extents
from fxhlo.transforms.bounding.padded import Axis, Padded, bound_of, static_axis
from fxhlo.transforms.editing import producer
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import Size, Value, sizes
from fxhlo_maps.hlo.builder import current

_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "stablehlo.add": operator.add,
    "stablehlo.subtract": operator.sub,
    "stablehlo.multiply": operator.mul,
    "stablehlo.minimum": sizes.minimum,
    "stablehlo.maximum": sizes.maximum,
}


class Tensors:
    def __init__(self, extents: Extents) -> None:
        self.extents, self.axis = extents, extents.axis
        self.padded: dict[Any, Padded] = {}  # the values of static shape stand for themselves
        self.formulas: dict[Any, list[Size]] = {}

    def __getitem__(self, handle: Any) -> Padded:
        if handle in self.padded:
            return self.padded[handle]
        return Padded(_value(handle), tuple(map(static_axis, handle.type.shape)))

    def copy(self, operation: Any, operands: Sequence[Padded], *results: Sequence[Axis]) -> list[Padded]:
        """The same op on other operands, with these axes for each result, or for all."""
        copy = operation.clone(current().scope.end).operation
        set_operands(copy, operands)
        shapes = results * len(copy.results) if len(results) == 1 else results
        return [retyped(handle, axes) for handle, axes in zip(copy.results, shapes, strict=True)]

    def sizes(self, handle: Any) -> list[Size]:
        """The elements of a shape operand. This undoes `hlo.size_vector`."""
        if handle not in self.formulas:
            self.formulas[handle] = [*map(sizes.plain, self._read(producer(handle)))]
        return self.formulas[handle]

    def _read(self, operation: Any) -> list[Size]:
        name, operands = (operation.name, operation.operands) if operation else ("an argument", [])
        if name == "stablehlo.constant":
            return np.asarray(ir.DenseElementsAttr(operation.attributes["value"])).ravel().tolist()
        if name == "stablehlo.get_dimension_size":
            return [self[operands[0]].shape[operation.attributes["dimension"].value]]
        if name in ("stablehlo.concatenate", "stablehlo.reshape", "stablehlo.convert"):
            return [size for operand in operands for size in self.sizes(operand)]
        if name in _ARITHMETIC:
            return [*map(_ARITHMETIC[name], *map(self.sizes, operands))]
        if dividend := _dividend_of_modulo(operation):
            return [*map(sizes.modulo, self.sizes(dividend), self.sizes(operands[1]))]
        if name == "stablehlo.divide":
            exact = producer(operands[0])
            if _is(exact, "subtract") and _dividend_of_modulo(rest := producer(exact.operands[1])):
                whole, divisor = self.sizes(exact.operands[0]), self.sizes(operands[1])
                if (self.sizes(_dividend_of_modulo(rest)), self.sizes(rest.operands[1])) == (whole, divisor):
                    return [*map(sizes.floor_divide, whole, divisor)]
            return [*map(self._truncated, *map(self.sizes, operands))]
        raise UnsupportedError(f"its shape comes from {name}")

    def _truncated(self, a: Size, b: Size) -> Size:
        if self.extents.span(b).low < 0:
            raise UnsupportedError(f"its shape is divided by {b}, which may be negative")
        if self.extents.span(a).low >= 0:
            return sizes.floor_divide(a, b)
        return sizes.floor_divide(sizes.maximum(a, 0), b) - sizes.floor_divide(sizes.maximum(-a, 0), b)


def retyped(handle: Any, axes: Sequence[Axis]) -> Padded:
    handle.set_type(ir.RankedTensorType.get([*map(bound_of, axes)], handle.type.element_type))
    return Padded(_value(handle), tuple(axes))


def set_operands(operation: Any, operands: Sequence[Padded]) -> None:
    for position, x in enumerate(operands):
        operation.operands[position] = x.value.handle


def _value(handle: Any) -> Value:
    """A quantised tensor only ever goes to another cast, so any dtype serves for it."""
    is_quantized = str(handle.type.element_type).startswith("!quant.")
    return Value(handle, tuple(handle.type.shape), torch.uint8 if is_quantized else editing.dtype_of(handle))


def _is(operation: Any, name: str) -> bool:
    return operation is not None and operation.name == f"stablehlo.{name}"


def _dividend_of_modulo(operation: Any) -> Any:
    """`a`, if this is `(a % b + b) % b`."""
    total: Any = producer(operation.operands[0]) if _is(operation, "remainder") else None
    inner: Any = producer(total.operands[0]) if _is(total, "add") else None
    return inner.operands[0] if _is(inner, "remainder") else None
