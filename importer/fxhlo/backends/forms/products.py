"""Matrix products for which XLA has no quick kernel."""

import math
from typing import Any

import torch
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms import editing
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

_FEWEST_ELEMENTS = 2**14


def dot_general(op: Any, a: Value, b: Value) -> Value | None:
    """For one row of half precision, XLA would first copy the whole matrix to float32. Its reductions do not."""
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    if a.dtype not in (torch.bfloat16, torch.float16) or b.dtype != a.dtype or numbers.lhs_batching_dimensions:
        return None
    summed = list(numbers.rhs_contracting_dimensions)
    if len(summed) != 1 or math.prod(a.shape) != b.shape[summed[0]] or b.numel < _FEWEST_ELEMENTS:
        return None
    row = hlo.broadcast_in_dim(hlo.flatten(hlo.widen(a)), b.shape, summed)
    total = hlo.reduce_sum(hlo.widen(b) * row, summed)
    return hlo.reshape(total, op.result.type.shape).to(editing.dtype_of(op.result))
