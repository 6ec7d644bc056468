"""The fake results of ops for which torch's own do not serve."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxhlo_maps.schemas import Op

aten = torch.ops.aten


def _like(x: torch.Tensor, *settings: Any) -> torch.Tensor:
    return torch.empty_like(x)


def _with_mask(x: torch.Tensor, *settings: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def _losses(x: torch.Tensor, target: torch.Tensor, weight: Any = None, reduction: int = 1, *settings: Any) -> Any:
    """For dynamic sizes, torch's fake kernel takes the reduction for another argument."""
    return x.new_empty([x.shape[0], *x.shape[2:]] if x.dim() > 1 and not reduction else [])


def _alignments(scores: torch.Tensor, targets: torch.Tensor, *settings: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """With room for the longest transcript that the targets could hold."""
    frames, batch, _ = scores.shape
    return scores.new_empty(batch), scores.new_empty(batch, frames, 2 * targets.shape[-1] + 1)


def _least_squares(a: torch.Tensor, b: torch.Tensor, rcond: Any = None, *, driver: str | None = None) -> Any:
    """The drivers differ in which results they give. There are residuals as if the matrix had full rank."""
    (rows, columns), driver = a.shape[-2:], driver or ("gelsy" if a.is_cpu else "gels")
    holds_vectors = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    batch, sides = (
        (a.shape[:-2], []) if holds_vectors else (torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), [b.shape[-1]])
    )
    real = functools.partial(a.new_empty, dtype=a.dtype.to_real())
    residuals = real([*batch, *(sides or [1])] if driver != "gelsy" and rows > columns else [0])
    rank = a.new_empty([0] if driver == "gels" else a.shape[:-2], dtype=torch.int64)
    values = real([*a.shape[:-2], torch.sym_min(rows, columns)] if driver in ("gelsd", "gelss") else [0])
    return a.new_empty([*batch, columns, *sides]), residuals, rank, values


def _histogram(x: torch.Tensor, bins: Any = 100, **settings: Any) -> tuple[torch.Tensor, torch.Tensor]:
    count = bins.shape[0] - 1 if isinstance(bins, torch.Tensor) else bins
    return x.new_empty(count), x.new_empty(count + 1)


def _recurrent(original: Callable[..., Any], x: torch.Tensor, *rest: Any) -> Any:
    """Torch finds a recurrent layer's shapes by running every step, which is slow and fixes the length."""
    time = 1 if rest[-1] else 0  # the last argument is `batch_first`
    if isinstance(x.shape[time], int) and x.shape[time] <= 1:
        return original(x, *rest)
    first, *state = original(x.narrow(time, 0, 1), *rest)
    return first.new_empty(x.shape[time], x.shape[1 - time], first.shape[2]).transpose(0, time), *state


RECURRENT = dict.fromkeys((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), _recurrent)
# For the ops that have a lowering, and in torch no fake kernel, a wrong one, or one that asks whether they are empty.
RESULTS: dict[Op, Callable[..., Any]] = {
    aten.cross_entropy_loss.default: _losses,
    aten._ctc_loss.Tensor: _alignments,
    aten._ctc_loss_backward.Tensor: lambda grad, scores, *settings: scores.new_empty(scores.shape),
    aten.linalg_lstsq.default: _least_squares,
    **{op: functools.partial(_recurrent, op.decompose) for op in RECURRENT},
    aten.histogram.bin_ct: _histogram,
    aten.histogram.bins_tensor: _histogram,
    aten.multilabel_margin_loss_backward.default: lambda grad, x, *settings: x.new_empty(x.shape),
    aten.nll_loss_nd.default: _losses,
    aten.roll.default: lambda x, *settings: x.new_empty(x.shape),
    aten._sample_dirichlet.default: _like,
    aten.fake_quantize_per_tensor_affine.default: _like,
    aten.fake_quantize_per_tensor_affine.tensor_qparams: _like,
    aten.fake_quantize_per_channel_affine.default: _like,
    aten.fake_quantize_per_tensor_affine_cachemask.default: _with_mask,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _with_mask,
    aten.fake_quantize_per_channel_affine_cachemask.default: _with_mask,
}
