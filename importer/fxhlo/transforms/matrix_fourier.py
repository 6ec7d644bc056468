"""The Fourier transform without the `fft` op or complex types: real matrix products, in O(n log n) steps."""

import numpy as np

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

Parts = tuple[Value, Value]  # real and imaginary
_LARGEST_MATRIX = 64


def transform(real: Value, imaginary: Value) -> Parts:
    """Forward, along the last axis."""
    shape, n = real.shape, real.shape[-1]
    if n <= _LARGEST_MATRIX:
        c, s = _constant(_roots(np.outer(range(n), range(n)), n), real)
        return hlo.matmul(real, c) - hlo.matmul(imaginary, s), hlo.matmul(real, s) + hlo.matmul(imaginary, c)
    radix = max(size for size in range(1, _LARGEST_MATRIX + 1) if n % size == 0)
    if radix == 1:
        return _by_convolution(real, imaginary)
    # One Cooley-Tukey step: down the columns of a grid, and then along its rows.
    grid = [hlo.sizes.product(shape[:-1]), radix, n // radix]
    columns = transform(*(hlo.swap_axes(hlo.reshape(x, grid), 1, 2) for x in (real, imaginary)))
    turned = _times(columns, _roots(np.outer(range(n // radix), range(radix)), n))
    rows = transform(*(hlo.swap_axes(x, 1, 2) for x in turned))
    real, imaginary = (hlo.reshape(hlo.swap_axes(x, 1, 2), shape) for x in rows)
    return real, imaginary


def _by_convolution(real: Value, imaginary: Value) -> Parts:
    """For a length with no small factor: a convolution with a chirp (Bluestein), padded to a power of two."""
    n, last = real.shape[-1], real.rank - 1
    padded = 1 << (2 * n - 1).bit_length()
    position = np.arange(padded)
    chirp = _roots(np.minimum(position, padded - position) ** 2, 2 * n)
    signal = [hlo.pad_axis(x, 0, last, 0, padded - n) for x in _times((real, imaginary), chirp[:n])]
    real, imaginary = _times(transform(*signal), np.fft.fft(chirp.conj()) / padded)
    imaginary, real = (hlo.slice_axis(x, last, 0, n) for x in transform(imaginary, real))  # swapped parts invert it
    return _times((real, imaginary), chirp[:n])


def _roots(exponents: np.ndarray, order: int) -> np.ndarray:
    """exp(-2πi exponents / order), exact at the quarter turns."""
    quarters, rest = np.divmod(4 * exponents, order)
    return np.array([1, -1j, -1, 1j])[quarters % 4] * np.exp(-0.5j * np.pi * rest / order)


def _constant(numbers: np.ndarray, like: Value) -> Parts:
    return hlo.constant(numbers.real, like.dtype), hlo.constant(numbers.imag, like.dtype)


def _times(x: Parts, numbers: np.ndarray) -> Parts:
    (real, imaginary), (c, s) = x, _constant(numbers, x[0])
    return real * c - imaginary * s, real * s + imaginary * c
