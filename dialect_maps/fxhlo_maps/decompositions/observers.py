"""The fused observer and fake quantiser that `torch.ao` gives a model for quantisation-aware training."""

from typing import Any

import torch
from torch import Tensor

from fxhlo_maps.decompositions.table import decomposition
from fxhlo_maps.errors import UnsupportedError

aten = torch.ops.aten

LEAST_SCALE = 6.1e-5  # below it, torch widens the range


def _grid(low: Tensor, high: Tensor, first: int, last: int, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and the zero point for an observed range, which is stretched to hold 0."""
    steps, is_centred = last - first, (low < 0) & (high > 0) & is_symmetric
    below, above = -(steps // 2 + 1), steps // 2
    step = torch.maximum(low / below, high / above).double()
    low = torch.where(is_centred, (step * below).float(), low).clamp(max=0)
    high = torch.where(is_centred, (step * above).float(), high).clamp(min=0)
    scale = ((high.double() - low) / steps).float()
    scale = torch.where((1 / scale).isinf(), 0.1, scale)
    under, over = -low.double() / scale, high.double() / scale
    zero = torch.where(abs(first) + under < abs(last) + over, first + under, last - over)  # by the smaller terms
    zero = torch.where(is_centred, (first + last) / 2, zero)
    return scale.clamp(min=LEAST_SCALE), zero.clamp(first, last).round()


@decomposition(aten._fused_moving_avg_obs_fq_helper.default)
def observe_and_round(
    x: Tensor,
    is_observing: Tensor,
    is_rounding: Tensor,
    low: Tensor,
    high: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    rate: float,
    first: int,
    last: int,
    axis: int,
    per_channel: bool = False,
    is_symmetric: bool = False,
) -> Any:
    if per_channel and low.shape != (x.shape[axis],):
        raise UnsupportedError("its observer gets its shape at the first call; call the model once before the import")
    is_observing, is_rounding = (flag.reshape(()) != 0 for flag in (is_observing, is_rounding))
    rows = x.movedim(axis, 0).reshape(x.shape[axis], -1) if per_channel else x.reshape(1, -1)
    for running, seen in ((low, rows.amin(1)), (high, rows.amax(1))):
        seen = seen.float().reshape(running.shape)
        moved = torch.where(running.isinf(), seen, running + rate * (seen - running))
        running.copy_(torch.where(is_observing, moved, running))
    for kept, new in zip((scale, zero_point), _grid(low, high, first, last, is_symmetric)):
        kept.copy_(torch.where(is_rounding, new.to(kept.dtype).reshape(kept.shape), kept))
    if per_channel:
        rounded, inside = aten.fake_quantize_per_channel_affine_cachemask(x, scale, zero_point, axis, first, last)
        return torch.where(is_rounding, rounded, x), inside | ~is_rounding
    return aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
        x, scale, zero_point, is_rounding, first, last
    )
