"""Batch norm, brought to one form whichever kernel eager would pick."""

from typing import Any

import torch
from torch import Tensor

from fxhlo_maps.decompositions.table import decomposition

aten = torch.ops.aten


@decomposition(aten.batch_norm)
def batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    if not training:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)[0]
    if x.numel() == 0:
        return x.clone()
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, True, momentum, eps)[0]
    return aten._native_batch_norm_legit(x, weight, bias, mean, variance, True, momentum, eps)[0]
