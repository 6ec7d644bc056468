"""Evenly spaced values whose number is a dynamic size. Torch's own functions take only a plain int for it."""

import math
from typing import Any

import torch
from torch import Tensor


def _positions(count: Any, options: dict[str, Any]) -> Tensor | None:
    """None unless the result is to be plain floats, of single or double precision."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    is_plain = dtype in (torch.float32, torch.float64) and options.keys() <= {"dtype", "device"}
    is_dynamic = isinstance(count, torch.SymInt)
    return torch.arange(count, dtype=dtype, device=options.get("device")) if is_plain and is_dynamic else None


def linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    """As in eager, the second half counts back from the end, which is then exact."""
    are_real = all(isinstance(each, int | float | torch.SymInt | torch.SymFloat) for each in (start, end))
    if not are_real or (at := _positions(steps, options)) is None:
        return NotImplemented
    first, last, gaps = (at.new_zeros(()) + each for each in (start, end, steps - 1))
    step = (last - first) / gaps.clamp(min=1)
    return torch.where((at < steps // 2) | (at == 0), first + step * at, last - step * (gaps - at))


def hamming_window(
    window_length: Any, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Any:
    if (at := _positions(window_length, options)) is None:
        return NotImplemented
    length = at.new_zeros((), dtype=torch.float64) + window_length
    step = (2 * math.pi / (length if periodic else length - 1)).to(at.dtype)
    return torch.where(length == 1, 1, alpha - beta * (at * step).cos())


def hann_window(window_length: Any, periodic: bool = True, **options: Any) -> Any:
    return hamming_window(window_length, periodic, 0.5, 0.5, **options)


def frequencies(n: Any, d: float = 1.0, **options: Any) -> Any:
    if (at := _positions(n, options)) is None:
        return NotImplemented
    return torch.where(at < (n + 1) // 2, at, at - n) * _resolution(at, n, d)


def real_frequencies(n: Any, d: float = 1.0, **options: Any) -> Any:
    return NotImplemented if (at := _positions(n // 2 + 1, options)) is None else at * _resolution(at, n, d)


def _resolution(like: Tensor, n: Any, d: float) -> Tensor:
    return (1 / ((like.new_zeros((), dtype=torch.float64) + n) * d)).to(like.dtype)
