"""Distributions that follow from uniform and normal numbers."""

from typing import Any

import torch
from torch import Tensor

from fxhlo_maps.decompositions.table import decomposition
from fxhlo_maps.errors import UnsupportedError

aten, prims = torch.ops.aten, torch.ops.prims


def _refuse_generator(generator: torch.Generator | None) -> None:
    if generator is not None:
        raise UnsupportedError("an explicit generator is not supported: the program has its own random state")


@decomposition(aten.multinomial)
def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    _refuse_generator(generator)
    is_valid = ((weights >= 0) & weights.isfinite()).all() & (weights > 0).any(-1).all()
    torch._assert_async(is_valid, "the weights must be finite, not negative, and not all zero")
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    if replacement:
        totals = weights.double().cumsum(-1)  # in 64 bits, a weight of zero gets no share of the rounding
        points = torch.rand(*weights.shape[:-1], count, dtype=torch.float64) * totals[..., -1:]
        return torch.searchsorted(totals, points, right=True)
    # A race of exponential clocks, each with its weight as its rate: the first to ring are the sample.
    waits = -torch.log1p(-torch.rand_like(weights))
    return torch.where(weights > 0, weights / waits, -1).topk(count).indices


@decomposition(prims.uniform)
def uniform(
    shape: Any, *, low: float, high: float, dtype: torch.dtype, generator: Any = None, **placement: Any
) -> Tensor:
    _refuse_generator(generator)
    return aten.uniform(torch.empty(shape, dtype=dtype), low, high)


@decomposition(prims.normal)
def normal(
    shape: Any, *, mean: float, std: float, dtype: torch.dtype, generator: Any = None, **placement: Any
) -> Tensor:
    _refuse_generator(generator)
    return torch.randn(shape, dtype=dtype) * std + mean


@decomposition(aten.native_dropout)
def dropout(x: Tensor, chance: float, train: bool | None) -> Any:
    """Eager takes None for True, and torch's decomposition takes it for False."""
    return aten.native_dropout(x, chance, True) if train is None else NotImplemented


@decomposition(aten.rrelu_with_noise_functional)
def random_leaky_relu(
    x: Tensor, noise: Tensor, low: Any = 1 / 8, high: Any = 1 / 3, training: bool = False, generator: Any = None
) -> tuple[Tensor, Tensor]:
    if not training:
        return aten.leaky_relu(x, (low + high) / 2), noise.clone()
    _refuse_generator(generator)
    slopes = torch.where(x <= 0, aten.uniform(x, low, high), 1)
    return x * slopes, slopes


@decomposition(aten.rrelu_with_noise.default)
def random_leaky_relu_writing_noise(x: Tensor, noise: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result, slopes = random_leaky_relu(x, noise, *args, **kwargs)
    noise.copy_(slopes)
    return result


@decomposition(aten.rrelu_with_noise_)
def random_leaky_relu_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(random_leaky_relu_writing_noise(x, *args, **kwargs))


@decomposition(aten._sample_dirichlet)
def dirichlet(concentrations: Tensor, generator: Any = None) -> Tensor:
    _refuse_generator(generator)
    parts, limits = torch._standard_gamma(concentrations.double()), torch.finfo(concentrations.dtype)
    return (parts / parts.sum(-1, keepdim=True)).to(concentrations.dtype).clamp(limits.tiny, 1 - limits.eps / 2)
