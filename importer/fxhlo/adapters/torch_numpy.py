"""`torch._numpy`, which has NumPy's functions in torch's ops."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch._numpy
from torch._numpy import _dtypes, _dtypes_impl
from torch._numpy._ndarray import ndarray as Array

from fxhlo.adapters.patching import assigned, intercepted

__all__ = ["Array"]


def functions() -> Any:
    return torch._numpy


@contextlib.contextmanager
def as_numpy() -> Iterator[None]:
    """With NumPy's default dtypes, whatever Dynamo's settings are, and NumPy's own objects for dtypes."""

    def named(original: Any, self: Any, kind: Any) -> None:
        is_numpys = isinstance(kind, np.dtype) or (isinstance(kind, type) and issubclass(kind, np.generic))
        original(self, np.dtype(kind).name if is_numpys else kind)

    defaults = _dtypes_impl.DefaultDTypes(torch.float64, torch.complex128, torch.int64)
    with assigned(_dtypes_impl, "_default_dtypes", defaults), intercepted(_dtypes.DType, "__init__", named):
        yield
