"""Batch norm, brought to one form whichever kernel eager would pick."""

from typing import Any

import torch
from torch import Tensor

from fxhlo_maps.decompositions.table import decomposition

aten = torch.ops.aten


@decomposition(aten.native_batch_norm.out, aten._native_batch_norm_legit.out)
def batch_norm_into(*args: Any, out: Tensor, save_mean: Tensor, save_invstd: Tensor) -> tuple[Tensor, ...]:
    """It writes to its running statistics too, so the op that returns what it writes is not functional."""
    return tuple(map(Tensor.copy_, (out, save_mean, save_invstd), aten.native_batch_norm(*args)))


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


@decomposition(aten.batch_norm_update_stats.default)
def update_statistics(x: Tensor, running_mean: Any, running_variance: Any, momentum: float) -> Any:
    if running_mean is not None or running_variance is not None:
        return NotImplemented  # it would write to them, which its schema does not admit
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
    return mean.to(x.dtype), variance.to(x.dtype)
