"""Values made from nothing: constants, filled tensors and ranges."""

import cmath
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax.interpreters import mlir

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import current, emit
from fxhlo_maps.hlo.dtypes import TensorType, is_integer, numpy_dtype, to_numpy, widened
from fxhlo_maps.hlo.sizes import Size
from fxhlo_maps.hlo.value import Operand, Value


def constant(values: Any, dtype: torch.dtype) -> Value:
    """A stored tensor, from a tensor, an array or nested lists."""
    array = to_numpy(values) if isinstance(values, torch.Tensor) else np.asarray(values)
    with np.errstate(over="ignore"):
        array = array.astype(numpy_dtype(dtype), order="C", copy=False)
    return emit("constant", [], TensorType(array.shape, dtype), value=mlir.ir_attribute(array))


def as_value(operand: Operand, dtype: torch.dtype) -> Value:
    """A number, a size or a value, as a value of this dtype."""
    if isinstance(operand, Value):
        return operand.to(dtype)
    number = sizes.plain(operand)
    if sizes.is_symbolic(number):
        return hlo.evaluate(number).to(dtype)
    made = current().scope.made
    key = (repr(number), dtype)  # repr tells 0.0 from -0.0
    if key not in made:
        made[key] = constant(_cast(number, dtype), dtype)
    return made[key]


def _cast(number: Any, dtype: torch.dtype) -> Any:
    """Cast as eager does: integers wrap around, and narrow floats are reached through float32."""
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_complex:
        return complex(number)
    if is_integer(dtype):
        if not cmath.isfinite(number):
            raise UnsupportedError(f"{number} does not fit {dtype}")
        return np.uint64(int(number.real) % 2**64)
    with np.errstate(over="ignore"):
        return numpy_dtype(widened(dtype)).type(number.real)


def full(shape: Sequence[Size], fill: Operand, dtype: torch.dtype) -> Value:
    return hlo.broadcast_to(as_value(fill, dtype), shape)


def full_like(x: Value, fill: Operand) -> Value:
    return full(x.shape, fill, x.dtype)


def iota(shape: Sequence[Size], axis: int, dtype: torch.dtype = torch.int64) -> Value:
    """Each element's position along `axis`."""
    result = TensorType(tuple(map(sizes.plain, shape)), dtype)
    if sizes.is_static(result.shape):
        return emit("iota", [], result, iota_dimension=f"{axis} : i64")
    return emit("dynamic_iota", [hlo.size_vector(shape)], result, iota_dimension=f"{axis} : i64")


def arange(length: Size, dtype: torch.dtype = torch.int64) -> Value:
    return iota([length], 0, dtype)
