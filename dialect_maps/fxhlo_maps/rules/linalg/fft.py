"""Fourier transforms.

The `torch.fft` functions have rules of their own, because their definitions compare sizes and so would pin them.
"""

import math
from collections.abc import Callable, Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axes
from fxhlo_maps.hlo import Size, TensorType, Value, sizes
from fxhlo_maps.numerics.fourier import complex_to_complex, complex_to_real, real_to_complex
from fxhlo_maps.registry import rule

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten._fft_c2c)
def fft_c2c(x: Value, dim: Axes, normalization: int, forward: bool) -> Value:
    return complex_to_complex(x, dim, forward, normalization)


@rule(aten._fft_r2c)
def fft_r2c(x: Value, dim: Axes, normalization: int, onesided: bool) -> Value:
    return real_to_complex(x, dim, normalization, onesided)


@rule(aten._fft_c2r)
def fft_c2r(x: Value, dim: Axes, normalization: int, last_dim_size: Size) -> Value:
    return complex_to_real(
        _resized(x, dim[-1], sizes.floor_divide(last_dim_size, 2) + 1), dim, last_dim_size, normalization
    )


@rule(prims.fft_c2c)
def unscaled_c2c(x: Value, *, dim: Axes, forward: bool) -> Value:
    return fft_c2c(x, dim, 0, forward)


@rule(prims.fft_r2c)
def unscaled_r2c(x: Value, *, dim: Axes, onesided: bool) -> Value:
    return fft_r2c(x, dim, 0, onesided)


@rule(prims.fft_c2r)
def unscaled_c2r(x: Value, *, dim: Axes, last_dim_size: Size) -> Value:
    return fft_c2r(x, dim, 0, last_dim_size)


def _resized(x: Value, axis: int, length: Size) -> Value:
    """Cropped, or padded with zeros."""
    return hlo.pad_axis(x, 0, axis, 0, length - x.shape[axis])


def _transform(family: str, forward: bool) -> Callable[..., Value]:
    """The rule for a function and its 2-d and n-d forms. `family` tells which of input and output are complex."""

    def apply(
        x: Value,
        lengths: Sequence[Size] | Size | None,
        dim: Sequence[int] | int | None,
        norm: str | None,
        *,
        out: TensorType,
    ) -> Value:
        if isinstance(lengths, int) or sizes.is_symbolic(lengths):
            lengths = [lengths]
        if dim is None:
            dim = range(-len(lengths) if lengths is not None else -x.rank, 0)
        axes = [axis % x.rank for axis in ([dim] if isinstance(dim, int) else dim)]
        x = x.to(out.dtype.to_complex() if x.dtype.is_complex or family == "c2r" else out.dtype.to_real())
        for axis, length in zip(axes, lengths or []):
            if length != -1 and not (family == "c2r" and axis == axes[-1]):
                x = _resized(x, axis, length)
        normalization = 1 if norm == "ortho" else 2 * (forward == (norm == "forward"))
        if family == "c2r":
            return fft_c2r(hlo.conj(x) if forward else x, axes, normalization, out.shape[axes[-1]])
        if x.dtype.is_complex or not axes:
            return complex_to_complex(x.to(out.dtype), axes, forward, normalization)
        spectrum = real_to_complex(x, axes, normalization, onesided=family == "r2c")
        return spectrum if forward else hlo.conj(spectrum)

    return apply


_TRANSFORMS = {
    "fft": ("c2c", True),
    "ifft": ("c2c", False),
    "rfft": ("r2c", True),
    "ihfft": ("r2c", False),
    "hfft": ("c2r", True),
    "irfft": ("c2r", False),
}
for _name, _kind in _TRANSFORMS.items():
    rule(*(getattr(aten, f"fft_{_name}{form}") for form in ("", "2", "n")))(_transform(*_kind))


def _rotated(x: Value, dim: Sequence[int] | None, new_start: Callable[[Size], Size]) -> Value:
    for axis in range(x.rank) if dim is None else [axis % x.rank for axis in dim]:
        start = new_start(x.shape[axis])
        x = hlo.concatenate(
            [hlo.slice_axis(x, axis, start, x.shape[axis] - start), hlo.slice_axis(x, axis, 0, start)], axis
        )
    return x


@rule(aten.fft_fftshift)
def fftshift(x: Value, dim: Sequence[int] | None) -> Value:
    return _rotated(x, dim, lambda length: sizes.ceil_divide(length, 2))


@rule(aten.fft_ifftshift)
def ifftshift(x: Value, dim: Sequence[int] | None) -> Value:
    return _rotated(x, dim, lambda length: sizes.floor_divide(length, 2))


def _frequencies(cycles: Value, n: int, spacing: float, dtype: torch.dtype) -> Value:
    step = 1 / (n * spacing) if n * spacing else math.copysign(math.inf, spacing)
    return (hlo.widen(cycles.to(dtype)) * step).to(dtype)


@rule(aten.fft_fftfreq)
def fftfreq(n: int, spacing: float, *, out: TensorType) -> Value:
    cycles = hlo.arange(n)
    return _frequencies(hlo.select(cycles < (n + 1) // 2, cycles, cycles - n), n, spacing, out.dtype)


@rule(aten.fft_rfftfreq)
def rfftfreq(n: int, spacing: float, *, out: TensorType) -> Value:
    return _frequencies(hlo.arange(n // 2 + 1), n, spacing, out.dtype)
