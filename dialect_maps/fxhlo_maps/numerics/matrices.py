"""What the matrix algorithms share.

Matrices lie in the last two axes, after any batch axes. A column, a row or a number for each matrix keeps both axes,
so that it broadcasts. Loops work on whole matrices under masks, which keeps every shape the same from step to step.
"""

import math
from collections.abc import Callable, Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, Value, sizes
from fxhlo_maps.hlo.builder import string_attribute

ALGORITHM = "fxhlo.algorithm"


def row_numbers(a: Value) -> Value:
    return hlo.iota([a.shape[-2], 1], 0)


def column_numbers(a: Value) -> Value:
    return hlo.iota([1, a.shape[-1]], 1)


def row(a: Value, index: Size | Value) -> Value:
    return hlo.slice_axis(a, a.rank - 2, index, 1)


def column(a: Value, index: Size | Value) -> Value:
    return hlo.slice_axis(a, a.rank - 1, index, 1)


def top_left(a: Value, rows: Size, columns: Size) -> Value:
    return hlo.slice_axis(hlo.slice_axis(a, a.rank - 2, 0, rows), a.rank - 1, 0, columns)


def as_column(vector: Value) -> Value:
    return hlo.unsqueeze(vector, vector.rank)


def as_vector(a: Value) -> Value:
    """A column without its last axis."""
    return hlo.squeeze(a, [a.rank - 1])


def as_numbers(a: Value) -> Value:
    """1 x 1 matrices without their axes."""
    return hlo.reshape(a, a.shape[:-2])


def per_matrix(a: Value, fill: hlo.Operand, dtype: torch.dtype) -> Value:
    return hlo.full((*a.shape[:-2], 1, 1), fill, dtype)


def transposed(a: Value) -> Value:
    return hlo.swap_axes(a, -1, -2)


def adjoint(a: Value) -> Value:
    return hlo.conj(transposed(a))


def identity(shape: Sequence[Size], dtype: torch.dtype) -> Value:
    return hlo.broadcast_to((hlo.iota(shape[-2:], 0) == hlo.iota(shape[-2:], 1)).to(dtype), shape)


def lower_triangle(a: Value) -> Value:
    return hlo.select(row_numbers(a) >= column_numbers(a), a, 0)


def upper_triangle(a: Value) -> Value:
    return hlo.select(row_numbers(a) <= column_numbers(a), a, 0)


def hermitian_from_lower(a: Value) -> Value:
    rows, columns = row_numbers(a), column_numbers(a)
    return hlo.select(rows == columns, hlo.real(a).to(a.dtype), hlo.select(rows > columns, a, adjoint(a)))


def entries(a: Value, rows: Value, columns: Value) -> Value:
    """A column of `a[rows, columns]`, for two vectors of positions that all the matrices share."""
    return as_column(hlo.gather(a, [rows, columns], [a.rank - 2, a.rank - 1], at=a.rank - 2))


def diagonal(a: Value) -> Value:
    """As a column."""
    positions = hlo.arange(sizes.minimum(*a.shape[-2:]))
    return entries(a, positions, positions)


def take_rows(a: Value, sources: Value) -> Value:
    """The rows that a column of positions names, one such column for each matrix."""
    sources = hlo.broadcast_to(as_vector(sources), (*a.shape[:-2], sources.shape[-2]))
    return hlo.gather(a, hlo.coordinates(sources, a.rank - 2), range(a.rank - 1))


def swap_rows(a: Value, first: Value, second: Value) -> Value:
    rows = row_numbers(a)
    return take_rows(a, hlo.select(rows == first, second, hlo.select(rows == second, first, rows)))


def with_common_batch(*matrices: Value) -> list[Value]:
    batch = hlo.broadcast_shapes(*(a.shape[:-2] for a in matrices))
    return [hlo.broadcast_to(a, (*batch, *a.shape[-2:])) for a in matrices]


def sum_down(a: Value) -> Value:
    return hlo.reduce_sum(a, [a.rank - 2], keepdim=True)


def sum_across(a: Value) -> Value:
    return hlo.reduce_sum(a, [a.rank - 1], keepdim=True)


def largest(a: Value) -> Value:
    """Of entries that are not negative: 0 for an empty matrix."""
    return hlo.reduce([a], [0], [a.rank - 2, a.rank - 1], lambda x, y: [hlo.maximum(*x, *y)], keepdim=True)[0]


def all_finite(a: Value) -> Value:
    return hlo.reduce_all(hlo.is_finite(a), [a.rank - 2, a.rank - 1], keepdim=True)


def anywhere(flags: Value) -> Value:
    return hlo.reduce_any(flags, range(flags.rank))


def first_row(flags: Value) -> Value:
    """The position of the first true entry of a column, or -1."""
    count = flags.shape[-2]
    first = hlo.reduce_min(hlo.select(flags, row_numbers(flags), count), [flags.rank - 2], keepdim=True)
    return hlo.select(first < count, first, -1)


def squared(x: Value) -> Value:
    """|x|²"""
    return hlo.real(x) * hlo.real(x) + hlo.imag(x) * hlo.imag(x) if x.dtype.is_complex else x * x


def taxicab(x: Value) -> Value:
    """|re| + |im|, by which LAPACK compares pivots."""
    return abs(hlo.real(x)) + abs(hlo.imag(x)) if x.dtype.is_complex else abs(x)


def times(x: Value, real: Value) -> Value:
    return hlo.complex(hlo.real(x) * real, hlo.imag(x) * real) if x.dtype.is_complex else x * real


def over(x: Value, real: Value) -> Value:
    return hlo.complex(hlo.real(x) / real, hlo.imag(x) / real) if x.dtype.is_complex else x / real


def phase(x: Value) -> Value:
    """x / |x|, and 1 for 0."""
    return hlo.select(x == 0, 1, over(x, abs(x)))


def column_norms(a: Value) -> Value:
    """A row of Euclidean norms, scaled so that no square overflows or vanishes."""
    scale = hlo.reduce_max(abs(a), [a.rank - 2], keepdim=True)
    scale = hlo.select(scale > 0, scale, 1)
    return scale * hlo.sqrt(sum_down(squared(over(a, scale))))


def in_double(x: Value) -> Value:
    return x.to(torch.promote_types(x.dtype, torch.float64))


def like(x: Value, dtype: torch.dtype) -> Value:
    """In the precision of `dtype`, and still real or complex."""
    return x.to(dtype.to_complex() if x.dtype.is_complex else dtype.to_real())


def named_loop(
    algorithm: str, count: Size, step: Callable[..., Sequence[Value]], start: Sequence[Value]
) -> list[Value]:
    return list(start) if hlo.is_number(count, 0) else named(algorithm, hlo.for_loop(count, step, start))


def named(algorithm: str, results: list[Value]) -> list[Value]:
    """Writes on a loop what it makes of the values that it starts with, for a back end that has such a kernel."""
    results[0].handle.owner.attributes[ALGORITHM] = string_attribute(algorithm)
    return results


def normalized(a: Value) -> tuple[Value, Value]:
    """Double-precision matrices whose largest entries are near 1, and the powers of two that they were divided by."""
    a = in_double(a)
    size = largest(abs(a))
    scale = hlo.power(2, hlo.clamp(hlo.floor(hlo.log(size) / math.log(2)), -1000, 1000))
    return over(a, scale), scale


def solve_triangular(a: Value, b: Value, *, lower: bool, left: bool = True, unit_diagonal: bool = False) -> Value:
    a, b = with_common_batch(a, b)
    return b if 0 in b.shape else hlo.triangular_solve(a, b, left=left, lower=lower, unit_diagonal=unit_diagonal)
