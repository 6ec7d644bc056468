"""Rewrites that express one op in simpler ones, for a back end that lacks it."""

import functools
import math
from typing import Any

import torch
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms import editing, matrix_fourier
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.numerics import elimination
from fxhlo_maps.numerics import matrices as mx

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_EXPONENT_BITS = 10  # enough for every power of two that float64 holds


def cholesky(operation: Any, a: Value) -> Value:
    if editing.flag(operation, "lower"):
        return elimination.cholesky(a)[0]
    return mx.adjoint(elimination.cholesky(mx.adjoint(a))[0])


def triangular_solve(operation: Any, a: Value, b: Value) -> Value:
    """By substitution, a row at a time."""
    left, lower, unit_diagonal = (editing.flag(operation, name) for name in ("left_side", "lower", "unit_diagonal"))
    form = stablehlo.TransposeAttr(operation.attributes["transpose_a"]).value
    a = hlo.conj(a) if form == "ADJOINT" else a
    if (form == "NO_TRANSPOSE") != left:
        a, lower = mx.transposed(a), not lower
    b = b if left else mx.transposed(b)
    n, rows = a.shape[-1], mx.row_numbers(a)

    def substitute(step: Value, x: Value) -> list[Value]:
        j = step if lower else n - 1 - step
        column = mx.column(a, j)
        known = mx.row(x, j) if unit_diagonal else mx.row(x, j) / mx.row(column, j)
        return [hlo.select(rows == j, known, hlo.select(rows > j if lower else rows < j, x - column * known, x))]

    (x,) = hlo.for_loop(n, substitute, [b])
    return x if left else mx.transposed(x)


def fft(operation: Any, x: Value, dtype: torch.dtype = torch.float64) -> Value:
    """By real matrix products in this dtype."""
    kind, lengths = stablehlo.FftTypeAttr(operation.attributes["fft_type"]).value, [*operation.attributes["fft_length"]]
    result = editing.value(operation.result)
    if 0 in x.shape or 0 in result.shape:
        return hlo.full_like(result, 0)
    last, is_inverse = x.rank - 1, kind.startswith("I")
    real, imaginary = hlo.real(x).to(dtype), hlo.imag(x).to(dtype)
    imaginary = -imaginary if is_inverse else imaginary  # the inverse is the conjugate of the conjugate's transform
    for axis, length in enumerate(lengths, x.rank - len(lengths)):
        if kind == "IRFFT" and axis == last:
            real, imaginary = _mirrored(real, length, 1), _mirrored(imaginary, length, -1)
        parts = matrix_fourier.transform(hlo.move_axis(real, axis, last), hlo.move_axis(imaginary, axis, last))
        real, imaginary = (hlo.move_axis(part, last, axis) for part in parts)
    if is_inverse:
        real, imaginary = real / math.prod(lengths), imaginary / -math.prod(lengths)
    real, imaginary = (
        hlo.slice_axis(x, last, 0, result.shape[-1]).to(result.dtype.to_real()) for x in (real, imaginary)
    )
    return real if kind == "IRFFT" else hlo.complex(real, imaginary)


def _mirrored(half: Value, length: int, sign: int) -> Value:
    """One part of a real signal's spectrum, from the frequencies that are not negative."""
    last = half.rank - 1
    return hlo.concatenate([half, hlo.reverse(hlo.slice_axis(half, last, 1, (length - 1) // 2), [last]) * sign], last)


def complex_product(operation: Any, a: Value, b: Value) -> Value | None:
    """A `dot_general` or a `convolution` of complex numbers, as four real ones."""
    if not a.dtype.is_complex:
        return None

    def product(left: Any, right: Any) -> Value:
        return editing.copy_of(operation, [left(a), right(b)], _REAL)[0]

    real, imag = hlo.real, hlo.imag
    return hlo.complex(product(real, real) - product(imag, imag), product(real, imag) + product(imag, real))


def complex_move(operation: Any, *operands: Value) -> Value | None:
    """An op that only moves complex numbers, such as `pad`, as one for each part."""
    if not operands[0].dtype.is_complex:
        return None
    parts = ([part(x) if x.dtype.is_complex else x for x in operands] for part in (hlo.real, hlo.imag))
    return hlo.complex(*(editing.copy_of(operation, each, _REAL)[0] for each in parts))


def empty_product(operation: Any, a: Value, b: Value) -> Value | None:
    """A `dot_general` or a `convolution` that has no terms to sum."""
    return hlo.full_like(editing.value(operation.result), 0) if 0 in (*a.shape, *b.shape) else None


def flat_scatter(operation: Any, x: Value, *others: Value) -> Value | None:
    """A scatter of single elements into a vector, with no index out of range."""
    if len(others) != 2:
        return None
    indices, updates = others
    if 0 in x.shape or 0 in updates.shape:
        return x
    place, is_inside = hlo.full(updates.shape, 0, hlo.INDEX), hlo.full(updates.shape, True, torch.bool)
    for position, size in zip(_targets(operation, x.rank, indices, updates.shape), x.shape):
        place, is_inside = place * size + position, is_inside & (position >= 0) & (position < size)
    place = hlo.flatten(hlo.select(is_inside, place, x.numel))  # what is dropped goes to a spare element
    place = place.to(torch.int32) if isinstance(x.numel, int) and x.numel < 2**31 else place
    vector = hlo.pad_axis(hlo.flatten(x), 0, 0, 0, 1)
    combine = functools.partial(editing.replayed, operation.regions[0])
    vector = hlo.scatter(vector, [place], [0], hlo.flatten(updates), combine=lambda old, new: combine(old, new)[0])
    return hlo.reshape(hlo.slice_axis(vector, 0, 0, x.numel), x.shape)


def _targets(scatter: Any, rank: int, indices: Value, shape: hlo.Shape) -> list[Value]:
    """For each axis of the operand, where along it each element of the updates goes."""
    numbers = stablehlo.ScatterDimensionNumbers(scatter.attributes["scatter_dimension_numbers"])
    vector_axis = numbers.index_vector_dim
    indices = indices.to(hlo.INDEX)
    indices = hlo.unsqueeze(indices, vector_axis) if vector_axis == indices.rank else indices
    points = [axis for axis in range(len(shape)) if axis not in numbers.update_window_dims]
    windows = [axis for axis in range(rank) if axis not in numbers.inserted_window_dims + numbers.input_batching_dims]
    batches = [points[axis - (axis > vector_axis)] for axis in numbers.scatter_indices_batching_dims]
    targets = [hlo.full(shape, 0, hlo.INDEX)] * rank
    for axis, source in zip(windows + numbers.input_batching_dims, numbers.update_window_dims + batches):
        targets[axis] = hlo.iota(shape, source)
    for component, axis in enumerate(numbers.scattered_dims_to_operand_dims):
        targets[axis] += hlo.broadcast_in_dim(hlo.select_index(indices, vector_axis, component), shape, points)
    return targets


def power(operation: Any, x: Value, y: Value) -> Value | None:
    """Of floats, by `exp` and `log` in float64, with the special cases of C's `pow`."""
    if not x.dtype.is_floating_point:
        return None
    dtype, x, y = x.dtype, x.to(torch.float64), y.to(torch.float64)
    is_whole = hlo.floor(y) == y
    size = hlo.exp(y * hlo.log(abs(x)))
    if dtype == torch.float64:  # no rounding follows that would make 3 ** 2 exactly 9
        size = hlo.select(is_whole & (abs(y) < 2**_EXPONENT_BITS), _by_squaring(abs(x), y), size)
    size = hlo.select((y == 0) | (x == 1) | (x == -1) & is_whole, 1, size)
    is_negative = (hlo.bitcast(x, torch.int64) < 0) & is_whole & (hlo.floor(y / 2) != y / 2)
    has_no_value = (x < 0) & (x > -math.inf) & ~is_whole
    return hlo.select(has_no_value, math.nan, hlo.select(is_negative, -size, size)).to(dtype)


def _by_squaring(x: Value, y: Value) -> Value:
    count = hlo.convert(hlo.select(abs(y) < 2**_EXPONENT_BITS, abs(y), 0), torch.int32, in_range=True)
    result = hlo.full_like(x, 1)
    for bit in range(_EXPONENT_BITS):
        result, x = hlo.select(count & 2**bit != 0, result * x, result), x * x
    return hlo.select(y < 0, 1 / result, result)


def cbrt(operation: Any, x: Value) -> Value | None:
    """One of Newton's steps makes the roots of whole cubes exact."""
    if x.dtype.is_complex:
        return None
    wide = x.to(torch.float64)
    root = hlo.sign(wide) * hlo.exp(hlo.log(abs(wide)) / 3)
    return hlo.select((x == 0) | ~hlo.is_finite(x), x, (root - (root - wide / (root * root)) / 3).to(x.dtype))


def expm1(operation: Any, x: Value) -> Value | None:
    """Near 0, by `tanh`, where `exp(x) - 1` would cancel."""
    if x.dtype.is_complex:
        return None
    half = hlo.tanh(x / 2)
    return hlo.select(abs(x) < 1, 2 * half / (1 - half), hlo.exp(x) - 1)


def log1p(operation: Any, x: Value) -> Value | None:
    """The factor makes up for the rounding of `1 + x`."""
    if x.dtype.is_complex:
        return None
    total = 1 + x
    return hlo.select((total == 1) | (x == math.inf), x, hlo.log(total) * (x / (total - 1)))
