"""Functions that XLA computes an element at a time."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value


def rsqrt(op: Any, x: Value) -> Value | None:
    """The same two steps, which LLVM vectorises."""
    return 1 / hlo.sqrt(x) if x.dtype in (torch.float32, torch.float64) else None
