"""Functions whose own code would fix a dynamic size or read a value, written so that it stays a symbol."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters import tracing
from fxhlo.adapters.patching import intercepted
from fxhlo.capture import grids
from fxhlo.capture.graphs import leaves
from fxhlo_maps.rules.linalg.distances import MOST_ROWS_BY_DIFFERENCES


@contextlib.contextmanager
def keeping_sizes() -> Iterator[None]:
    of_tensors: dict[str, Any] = {  # each is a function and a method
        "kron": _where_dynamic(_kron),
        "masked_select": _select,
        "cov": _covariance,
        "corrcoef": _correlation,
        "tensor_split": _where_dynamic(_split),
    }
    of_dynamic_sizes: dict[tuple[Any, str], Any] = {
        (tracing.KERNELS, "cdist"): _cdist,
        (tracing.LAYER_KERNELS, "pad_sequence"): _pad_sequence,
        (torch, "istft"): _istft,
        (torch, "linspace"): grids.linspace,
        (torch, "hann_window"): grids.hann_window,
        (torch, "hamming_window"): grids.hamming_window,
        (torch.fft, "fftfreq"): grids.frequencies,
        (torch.fft, "rfftfreq"): grids.real_frequencies,
    }
    changes = (
        *(intercepted(owner, *form) for form in of_tensors.items() for owner in (torch, internals.FakeTensor)),
        *(intercepted(*place, _where_dynamic(form)) for place, form in of_dynamic_sizes.items()),
        intercepted(torch, "ctc_loss", _ctc_loss),
        tracing.with_symbolic_broadcasts(),
        tracing.with_plain_reshapes(),
        tracing.with_counts_from_zero(),
    )
    with contextlib.ExitStack() as undo:
        for change in changes:
            undo.enter_context(change)
        yield


def _where_dynamic(general: Callable[..., Any]) -> Callable[..., Any]:
    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        numbers = (size for x in leaves((args, kwargs)) for size in (x.shape if isinstance(x, Tensor) else [x]))
        is_dynamic = "out" not in kwargs and any(isinstance(size, torch.SymInt) for size in numbers)
        result = general(*args, **kwargs) if is_dynamic else NotImplemented
        return original(*args, **kwargs) if result is NotImplemented else result

    return call


def _select(original: Callable[..., Tensor], input: Tensor, mask: Tensor, **out: Any) -> Tensor:
    """Torch bounds the count by the input's size before it is broadcast."""
    is_alike = input.dim() == mask.dim() and all(map(internals.is_same_size, input.shape, mask.shape))
    return original(*((input, mask) if is_alike else torch.broadcast_tensors(input, mask)), **out)


def _ctc_loss(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Torch would write lists of lengths into the memory of a fake tensor."""
    return original(*(torch.tensor(each) if isinstance(each, Sequence) else each for each in args), **kwargs)


def _covariance(
    original: Callable[..., Tensor], input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None
) -> Tensor:
    if input.dim() > 2 or input.dtype == torch.bool:
        return original(input)  # which raises
    x, given = input if input.dim() == 2 else input.reshape(1, -1), [w for w in (fweights, aweights) if w is not None]
    weights = functools.reduce(torch.mul, given) if given else x.new_ones(x.shape[1], dtype=torch.int64)
    total = weights.sum()
    if given:
        are_valid = functools.reduce(torch.logical_and, [(each >= 0).all() for each in given], total != 0)
        torch._assert_async(are_valid, "the weights of a covariance must not be negative, nor all zero")
    lost = correction if aweights is None or not correction else correction * (weights * aweights).sum() / total
    centred = x - ((x * weights).sum(1) / total)[:, None]
    return (centred @ (centred * weights).mH / (total - lost).clamp(min=0)).squeeze()


def _correlation(original: Callable[..., Tensor], input: Tensor) -> Tensor:
    covariance = _covariance(original, input)
    if not covariance.dim():
        return covariance / covariance
    deviation = covariance.diagonal().real.sqrt()
    ratio = covariance / deviation[:, None] / deviation
    return torch.complex(ratio.real.clip(-1, 1), ratio.imag.clip(-1, 1)) if ratio.is_complex() else ratio.clip(-1, 1)


def _kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.dim(), other.dim())
    a, b = (x[(None,) * (rank - x.dim())] for x in (input, other))
    products = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return products.reshape([m * n for m, n in zip(a.shape, b.shape)])


def _cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Any:
    """Torch would choose between differences and a matrix product by the example's rows."""
    rows = [each.shape[-2] for each in (x, y) if each.dim() > 1]
    if p != 2 or compute_mode or len(rows) < 2 or all(isinstance(each, int) for each in rows):
        return NotImplemented
    if any(isinstance(each, int) and each > MOST_ROWS_BY_DIFFERENCES for each in rows):
        return torch.ops.aten.cdist(x, y, p, 1)  # always by the product
    return torch.ops.aten._cdist_forward(x, y, p, None)


def _split(input: Tensor, parts: Any = None, dim: int = 0, **by_name: Any) -> Any:
    if type(parts) is not int or parts < 1 or by_name or not input.dim():
        return NotImplemented
    size, spare = input.shape[dim] // parts, input.shape[dim] % parts
    return input.split([size + torch.sym_min(torch.sym_max(spare - part, 0), 1) for part in range(parts)], dim)


def _pad_sequence(rows: Sequence[Tensor], batch_first: bool, value: float, side: str) -> Tensor:
    longest, padded = functools.reduce(torch.sym_max, [row.shape[0] for row in rows]), []
    for row in rows:
        gaps = (0, longest - row.shape[0])[:: -1 if side == "left" else 1]
        padded.append(functional.pad(row.to(rows[0].dtype), (0, 0) * (row.dim() - 1) + gaps, value=value))
    return torch.stack(padded, 0 if batch_first else 1)


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """The op takes only a plain int for the length, and asks whether the frames reach it."""
    hop, width, bins = hop_length or n_fft // 4, win_length or n_fft, input.shape[-2]
    is_plain = input.is_complex() and input.dim() in (2, 3) and 0 < hop <= width <= n_fft and not return_complex
    fits = window is None or (window.shape == (width,) and not window.is_complex())
    if length is None or not (is_plain and fits and bins == n_fft // 2 + 1 and onesided is not False):
        return NotImplemented
    frames = torch.fft.irfft(input.mT, n_fft, norm="ortho" if normalized else None)
    window = frames.new_ones(width) if window is None else window
    window = functional.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    count, start = frames.shape[-2], n_fft // 2 if center else 0
    end = n_fft + hop * (count - 1)
    places = (
        torch.arange(count, device=input.device)[:, None] * hop + torch.arange(n_fft, device=input.device)
    ).flatten()

    def overlapped(x: Tensor) -> Tensor:
        room = x.new_zeros(*x.shape[:-2], start + length + n_fft + hop * count)
        return room.index_add(-1, places, x.flatten(-2)).narrow(-1, start, length)

    is_reached = torch.arange(length, device=input.device) + start < end
    envelope = torch.where(is_reached, overlapped((window * window).expand(count, -1)), 1)
    torch._assert_async((envelope.abs() >= 1e-11).all(), "the windows add up to zero at some sample")
    return overlapped(frames * window) / envelope
