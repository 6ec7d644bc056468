"""A user's own back end, as a function from a portable artifact and a list of arrays to a list of arrays."""

import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fxhlo.backends.protocol import Loaded, NumpyBackend, ProtocolError
from fxhlo.transforms import serializing
from fxhlo_maps import hlo


class Function(NumpyBackend):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def load(self, module: Any) -> Loaded:
        return functools.partial(self.run, serializing.portable(module))

    def run(self, artifact: bytes, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return _as_arrays(self.function(artifact, list(arrays)))


def _as_arrays(results: Any) -> list[np.ndarray]:
    results = results if isinstance(results, list | tuple) else [results]
    arrays = [hlo.to_numpy(each) if isinstance(each, torch.Tensor) else np.asarray(each) for each in results]
    known = {hlo.numpy_dtype(dtype) for dtype in hlo.DTYPES}
    for result, array in zip(results, arrays):
        if array.dtype not in known:
            raise ProtocolError(
                f"a back end must give a list of arrays of numbers, but this one gave {reprlib.repr(result)}"
            )
    return arrays
