"""Constants as NumPy arrays. An axis along which one repeats has no stride, and so costs nothing."""

import re
from typing import Any

import ml_dtypes
import numpy as np
import torch
from jax.extend.mlir import ir
from jax.interpreters import mlir

from fxhlo.transforms import editing
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.hlo.builder import current, emit

DTYPES = {hlo.numpy_dtype(dtype): dtype for dtype in hlo.DTYPES}


def compact(array: np.ndarray) -> np.ndarray:
    """With one element along each axis that repeats. It broadcasts to the whole."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def bits(array: np.ndarray) -> np.ndarray:
    """For comparing elements: it tells 0.0 from -0.0, and a NaN is itself."""
    return array.view(f"{'V' if array.itemsize > 8 else 'u'}{array.itemsize}")


def without_repeats(array: np.ndarray) -> np.ndarray:
    """As `compact`, but by the elements themselves."""
    array = compact(array)
    for axis in (axis for axis, size in enumerate(array.shape) if size > 1):
        first, last = (array.take([at], axis) for at in (0, -1))
        if np.array_equal(bits(first), bits(last)) and (bits(array) == bits(first)).all():
            array = first
    return array


def elements_of(operation: Any) -> Any:
    """A constant's attribute. None for another op, and for complex numbers, whose attribute Python cannot hold."""
    is_plain = operation.name == "stablehlo.constant" and not isinstance(
        operation.result.type.element_type, ir.ComplexType
    )
    return operation.attributes["value"] if is_plain else None


def read(constant: Any) -> np.ndarray:
    """The elements of a `stablehlo.constant`."""
    dtype = editing.dtype_of(constant.result)
    if not dtype.is_complex and (hlo.widened(dtype) == dtype or dtype == torch.float16):
        return np.asarray(elements_of(constant))
    # Python has no buffer for the other types, so they are read from their text.
    text = constant.get_asm(use_local_scope=True, assume_verified=True).partition("dense<")[2].partition(">")[0]
    part = hlo.numpy_dtype(dtype.to_real())
    if text.startswith('"'):
        flat = np.frombuffer(bytes.fromhex(text[3:-1]), part)
    else:
        flat = np.array([_number(word, part) for word in re.findall(r"[^][(),\s]+", text)], part)
    flat, shape = flat.view(hlo.numpy_dtype(dtype)), constant.result.type.shape
    return np.broadcast_to(flat.reshape(()), shape) if flat.size == 1 else flat.reshape(shape)


def _number(word: str, dtype: np.dtype) -> Any:
    return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype) if word.startswith("0x") else float(word)


def constant(array: np.ndarray) -> Value:
    """One op, however large the array is."""
    kind, few = TensorType(array.shape, DTYPES[array.dtype]), compact(array)
    if few.size == 1 and array.dtype.kind != "c":
        one = mlir.ir_attribute(np.array(few).reshape(())).get_splat_value()
        return emit("constant", [], kind, value=ir.DenseElementsAttr.get_splat(current().type(kind), one))
    return emit("constant", [], kind, value=mlir.ir_attribute(np.array(array, order="C")))


def broadcast_constant(array: np.ndarray) -> Value:
    """A constant that holds no axis along which the array repeats, broadcast to the whole."""
    few = compact(array)
    axes = [axis for axis, size in enumerate(few.shape) if size != 1]
    return hlo.broadcast_in_dim(constant(few.reshape([few.shape[axis] for axis in axes])), array.shape, axes)


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16
