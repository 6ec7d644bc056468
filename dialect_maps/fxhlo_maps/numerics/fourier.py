"""Discrete Fourier transforms over any axes, of static or dynamic length.

`normalization` is torch's code: the plain sum is divided by the number of points to the power `normalization / 2`.
"""

import math
from collections.abc import Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, Value, sizes

# The static length that a transform of dynamic length is built from.
_BLOCK = 256


def complex_to_complex(x: Value, axes: Sequence[int], forward: bool, normalization: int) -> Value:
    points = sizes.product(x.shape[axis] for axis in axes)
    # The inverse as a conjugate, since StableHLO's own would divide by the length.
    x = _forward(x, axes) if forward else hlo.conj(_forward(hlo.conj(x), axes))
    return _scaled(x, points, -normalization / 2)


def real_to_complex(x: Value, axes: Sequence[int], normalization: int, onesided: bool) -> Value:
    """With `onesided`, the last of `axes` keeps only the frequencies that are not negative."""
    *others, last = axes
    length = x.shape[last]
    rows = hlo.move_axis(x, last, -1)
    if isinstance(length, int) and onesided and 0 not in x.shape:
        spectrum = hlo.fft(rows, "RFFT", [length])
    else:
        spectrum = _forward(rows.to(x.dtype.to_complex()), [x.rank - 1])
        kept = sizes.floor_divide(length, 2) + 1 if onesided else length
        spectrum = _with_real_ends(hlo.slice_axis(spectrum, x.rank - 1, 0, kept), length)
    spectrum = _forward(hlo.move_axis(spectrum, -1, last), others)
    return _scaled(spectrum, sizes.product(x.shape[axis] for axis in axes), -normalization / 2)


def complex_to_real(x: Value, axes: Sequence[int], length: Size, normalization: int) -> Value:
    """The inverse. The last of `axes` holds `length // 2 + 1` frequencies, and gets `length` samples."""
    *others, last = axes
    half = _with_real_ends(hlo.move_axis(complex_to_complex(x, others, False, normalization), last, -1), length)
    if isinstance(length, int) and 0 not in x.shape:
        rows = _scaled(hlo.fft(half, "IRFFT", [length]), length, 1 - normalization / 2)
    else:
        frequency = hlo.arange(length)
        whole = hlo.take(half, hlo.minimum(frequency, length - frequency), x.rank - 1)
        whole = hlo.select(frequency * 2 > length, whole, hlo.conj(whole))
        rows = _scaled(hlo.real(_forward(whole, [x.rank - 1])), length, -normalization / 2)
    return hlo.move_axis(rows, -1, last)


def _with_real_ends(spectrum: Value, length: Size) -> Value:
    """A real signal's mean and Nyquist frequency are real. Eager ignores the rest; not every back end does."""
    frequency = hlo.arange(spectrum.shape[-1])
    is_real = (frequency == 0) | (frequency * 2 == length)
    return hlo.complex(hlo.real(spectrum), hlo.select(is_real, 0, hlo.imag(spectrum)))


def _scaled(x: Value, points: Size, exponent: float) -> Value:
    if exponent == 0 or points == 1:
        return x
    if isinstance(points, int):
        factor = hlo.as_value(points**exponent, x.dtype.to_real())
    else:
        factor = hlo.power(hlo.as_value(points, torch.float64), exponent).to(x.dtype.to_real())
    return hlo.complex(hlo.real(x) * factor, hlo.imag(x) * factor) if x.dtype.is_complex else x * factor


def _forward(x: Value, axes: Sequence[int]) -> Value:
    if 0 in x.shape:
        return x
    static = [axis for axis in axes if isinstance(x.shape[axis], int)]
    for start in range(0, len(static), 3):  # StableHLO transforms the last one to three axes
        group = sorted(static[start : start + 3])
        order = [axis for axis in range(x.rank) if axis not in group] + group
        spectrum = hlo.fft(hlo.transpose(x, order), "FFT", [x.shape[axis] for axis in group])
        x = hlo.transpose(spectrum, map(order.index, range(x.rank)))
    for axis in axes:
        if axis not in static:
            x = hlo.move_axis(_any_length(hlo.move_axis(x, axis, -1)), -1, axis)
    return x


def _any_length(x: Value) -> Value:
    """Transform the last axis, whose length is dynamic, where StableHLO's op needs a static one.

    By jk = (j² + k² - (k - j)²) / 2 the transform is a convolution with a chirp (Bluestein), which may be padded to
    whole blocks. That takes three transforms where one would do, so they run in float64 to keep eager's accuracy.
    """
    n, last = x.shape[-1], x.rank - 1
    hlo.require(n >= 1, "a Fourier transform needs at least one point")
    blocks = sizes.ceil_divide(2 * n - 1, _BLOCK)
    padded = blocks * _BLOCK

    def chirp(position: Value) -> Value:
        return _root_of_unity(position * position, 2 * n)

    position, weights = hlo.arange(padded), chirp(hlo.arange(n))
    kernel = hlo.conj(chirp(hlo.minimum(position, padded - position)))
    signal = hlo.pad_axis(x.to(torch.complex128) * weights, 0, last, 0, padded - n)
    product = _whole_blocks(signal, blocks) * _whole_blocks(kernel, blocks)
    convolved = hlo.conj(hlo.slice_axis(_whole_blocks(hlo.conj(product), blocks), last, 0, n))
    return _scaled(convolved * weights, padded, -1).to(x.dtype)


def _whole_blocks(x: Value, blocks: Size) -> Value:
    """One Cooley-Tukey step: a matrix product across the blocks, then static transforms along them."""
    grid = hlo.reshape(x, (*x.shape[:-1], blocks, _BLOCK))
    block = hlo.iota([blocks, 1], 0)
    matrix = _root_of_unity(block * hlo.arange(blocks), blocks)
    across = hlo.swap_axes(hlo.dot_general(grid, matrix, ([x.rank - 1], [0])), -1, -2)
    along = hlo.fft(across * _root_of_unity(block * hlo.arange(_BLOCK), blocks * _BLOCK), "FFT", [_BLOCK])
    return hlo.reshape(hlo.swap_axes(along, -1, -2), x.shape)


def _root_of_unity(exponent: Value, order: Size) -> Value:
    """exp(-2πi exponent / order). Whole turns are taken off in integers, where that is exact."""
    angle = hlo.remainder(exponent, order).to(torch.float64) * (-2 * math.pi / hlo.as_value(order, torch.float64))
    return hlo.complex(hlo.cos(angle), hlo.sin(angle))
