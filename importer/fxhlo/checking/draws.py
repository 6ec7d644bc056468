"""Judges ops that draw random numbers, whose values are not eager's."""

import math

import torch

from fxhlo.checking import kinds, rounding
from fxhlo.checking.compare import Difference, compare, is_inexact, type_text, wide_dtype
from fxhlo.checking.replay import Step

aten = torch.ops.aten

# Their elements are independent, so that one tensor is a sample.
_ELEMENTWISE = {aten.dropout, aten.native_dropout, aten.rand, aten.rand_like, aten.randn, aten.randn_like}
_ELEMENTWISE |= {aten.randint, aten.randint_like, aten.bernoulli, aten.normal, aten.normal_functional, aten.uniform}
_FALSE_ALARM = 1e-9  # the chance of one for each tensor
_STRAY_SHARE = 0.02  # a sampler that rejects or rounds can go another way on a last digit


def difference(step: Step, ours: torch.Tensor, eagers: torch.Tensor, xlas: torch.Tensor | None) -> Difference:
    """`xlas` is XLA's result for the same module and seed, where another back end is under test."""
    if xlas is not None and (off := _from_the_same_bits(ours, xlas)).error:
        return off
    if (off := rounding.without_values(ours, eagers)).error or kinds.packet_of(step.node) not in _ELEMENTWISE:
        return off
    if eagers.is_complex() or _gap(ours, eagers) <= math.sqrt(math.log(2 / _FALSE_ALARM) / max(eagers.numel(), 1)):
        return Difference()
    return Difference(math.inf, math.inf, mismatch="the numbers do not follow eager's distribution")


def _from_the_same_bits(ours: torch.Tensor, xlas: torch.Tensor) -> Difference:
    """The generator is written out in integer ops, so every right back end draws the same."""
    if type_text(ours) != type_text(xlas):
        return compare(ours, xlas)
    margin, wide = math.sqrt(torch.finfo(xlas.dtype).eps) if is_inexact(xlas.dtype) else 0, wide_dtype(xlas.dtype)
    strays = ~torch.isclose(ours.to(wide), xlas.to(wide), rtol=margin, atol=margin**2, equal_nan=True)
    return compare(ours, xlas) if strays.sum() > _STRAY_SHARE * strays.numel() else Difference()


def _gap(a: torch.Tensor, b: torch.Tensor) -> float:
    """The Kolmogorov-Smirnov statistic. Values that differ by rounding alone count as one."""
    margin = 4 * torch.finfo(a.dtype).eps if is_inexact(a.dtype) else 0
    a, b = (x.cpu().flatten().double().sort().values for x in (a, b))
    ranks = torch.arange(1, len(a) + 1)
    leads = (
        ranks - torch.searchsorted(y, x + x.abs().nan_to_num(posinf=0) * margin, right=True)
        for x, y in ((a, b), (b, a))
    )
    return max(int(lead.max()) / len(a) for lead in leads) if len(a) else 0.0
