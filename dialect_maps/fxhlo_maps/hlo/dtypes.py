"""Element types, named by torch dtypes, and their MLIR and NumPy forms."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo.sizes import Shape

_FORMS: dict[torch.dtype, tuple[str, Any]] = {
    # Torch only stores and reinterprets these pairs. They come first, so that a byte of a module is read as uint8.
    torch.float4_e2m1fn_x2: ("ui8", np.uint8),
    torch.bool: ("i1", np.bool_),
    torch.int8: ("i8", np.int8),
    torch.int16: ("i16", np.int16),
    torch.int32: ("i32", np.int32),
    torch.int64: ("i64", np.int64),
    torch.uint8: ("ui8", np.uint8),
    torch.uint16: ("ui16", np.uint16),
    torch.uint32: ("ui32", np.uint32),
    torch.uint64: ("ui64", np.uint64),
    torch.float8_e4m3fn: ("f8E4M3FN", ml_dtypes.float8_e4m3fn),
    torch.float8_e4m3fnuz: ("f8E4M3FNUZ", ml_dtypes.float8_e4m3fnuz),
    torch.float8_e5m2: ("f8E5M2", ml_dtypes.float8_e5m2),
    torch.float8_e5m2fnuz: ("f8E5M2FNUZ", ml_dtypes.float8_e5m2fnuz),
    torch.float8_e8m0fnu: ("f8E8M0FNU", ml_dtypes.float8_e8m0fnu),
    torch.bfloat16: ("bf16", ml_dtypes.bfloat16),
    torch.float16: ("f16", np.float16),
    torch.float32: ("f32", np.float32),
    torch.float64: ("f64", np.float64),
    torch.complex64: ("complex<f32>", np.complex64),
    torch.complex128: ("complex<f64>", np.complex128),
}
DTYPES = tuple(_FORMS)
SIGNED_OF_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
UNSIGNED_OF_WIDTH = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}

NARROWER = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}


class TensorType(NamedTuple):
    shape: Shape
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    def mlir(self) -> str:
        axes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in self.shape)
        return f"tensor<{axes}{_forms(self.dtype)[0]}>"


def _forms(dtype: torch.dtype) -> tuple[str, Any]:
    if dtype not in _FORMS:
        raise UnsupportedError(f"StableHLO has no element type for {dtype}")
    return _FORMS[dtype]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(_forms(dtype)[1])


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that eager computes in: float32 for every narrower float."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def lowest(dtype: torch.dtype) -> bool | int | float:
    """The identity of maximum."""
    return -math.inf if dtype.is_floating_point else dtype != torch.bool and torch.iinfo(hlo.stored(dtype)).min


def highest(dtype: torch.dtype) -> bool | int | float:
    """The identity of minimum."""
    return math.inf if dtype.is_floating_point else dtype == torch.bool or torch.iinfo(hlo.stored(dtype)).max


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A row-major array of the tensor's values, sharing its memory where it can."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if widened(tensor.dtype) == tensor.dtype:
        return tensor.numpy()
    return tensor.view(SIGNED_OF_WIDTH[tensor.itemsize]).numpy().view(numpy_dtype(tensor.dtype))


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A tensor holding a copy of the array, bfloat16 and float8 included."""
    dtype = next((dtype for dtype, (_, kind) in reversed(_FORMS.items()) if array.dtype == kind), None)
    if dtype is None:
        raise UnsupportedError(f"torch has no dtype for {array.dtype}")
    array = np.array(array, order="C")
    return torch.from_numpy(array if widened(dtype) == dtype else array.view(f"i{dtype.itemsize}")).view(dtype)
