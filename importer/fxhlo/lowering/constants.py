"""Keeps large constants out of a module until somebody wants to see it.

MLIR, its bytecode and XLA would each hold copies. So a module names such a tensor by a custom call, which becomes
a constant when the module is dumped, and a last argument when we run it: see `transforms.large_constants`.
"""

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value

LARGE_BYTES = 2**26
LARGE_CONSTANT = "fxhlo.constant"


def constant(name: str, tensor: torch.Tensor) -> Value:
    if tensor.nbytes < LARGE_BYTES or hlo.stored(tensor.dtype) != tensor.dtype:
        return hlo.constant(tensor, tensor.dtype)
    return hlo.custom_call(LARGE_CONSTANT, [], [TensorType(tuple(tensor.shape), tensor.dtype)], {"name": name})[0]
