"""Linear systems, inverses and determinants, and the triangular factorisations that they rest on."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.numerics import elimination
from fxhlo_maps.numerics import matrices as mx
from fxhlo_maps.registry import rule
from fxhlo_maps.schemas import if_present

aten = torch.ops.aten

_SINGULAR = "the matrix is singular"
_NOT_POSITIVE = "the matrix is not positive-definite"


@rule(aten._linalg_check_errors)
def check_errors(info: Value, api_name: str, *, is_matrix: bool) -> None:
    hlo.check(lambda: info == 0, f"{api_name}: {_NOT_POSITIVE if 'cholesky' in api_name else _SINGULAR}")


def _info(failed: Value, check: bool, problem: str = _SINGULAR) -> Value:
    """LAPACK's status: 0, or the row at which the factorisation failed, counted from 1."""
    if check:
        hlo.check(lambda: failed == 0, problem)
    return mx.as_numbers(failed).to(torch.int32)


def _first_zero(diagonal: Value) -> Value:
    return mx.first_row(diagonal == 0) + 1


def _omitted(dtype: torch.dtype) -> Value:
    return hlo.full([0], 0, dtype)


# Triangular systems


@rule(aten.linalg_solve_triangular, promote="a b")
def solve_triangular(a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    return mx.solve_triangular(a, b, lower=not upper, left=left, unit_diagonal=unitriangular)


@rule(aten.triangular_solve)
def triangular_solve(b: Value, a: Value, upper: bool, transpose: bool, unitriangular: bool) -> list[Value]:
    a, b = mx.with_common_batch(a, b)
    system = mx.transposed(a) if transpose else a
    return [mx.solve_triangular(system, b, lower=upper == transpose, unit_diagonal=unitriangular), a]


# Cholesky


def _flipped(a: Value, upper: bool) -> Value:
    return mx.adjoint(a) if upper else a


@rule(aten.linalg_cholesky, *if_present("cholesky"))
def cholesky(a: Value, upper: bool = False) -> Value:
    """Eager raises where there is no factor. Without the check, that should not pass unnoticed."""
    factor, info = cholesky_ex(a, upper=upper, check_errors=True)
    return hlo.select(hlo.reshape(info, (*info.shape, 1, 1)) == 0, factor, math.nan)


@rule(aten.linalg_cholesky_ex)
def cholesky_ex(a: Value, *, upper: bool, check_errors: bool) -> list[Value]:
    factor, failed = elimination.cholesky(_flipped(a, upper))
    return [_flipped(factor, upper), _info(failed, check_errors, _NOT_POSITIVE)]


@rule(aten.cholesky_solve, aten._cholesky_solve_helper)
def cholesky_solve(b: Value, factor: Value, upper: bool) -> Value:
    lower = _flipped(factor, upper)
    return mx.solve_triangular(mx.adjoint(lower), mx.solve_triangular(lower, b, lower=True), lower=False)


@rule(aten.cholesky_inverse)
def cholesky_inverse(factor: Value, upper: bool) -> Value:
    hlo.check(lambda: mx.diagonal(factor) != 0, _SINGULAR)
    inverse = mx.solve_triangular(_flipped(factor, upper), mx.identity(factor.shape, factor.dtype), lower=True)
    return mx.hermitian_from_lower(hlo.matmul(mx.adjoint(inverse), inverse))


# LU


def _from_one(pivots: Value) -> Value:
    return mx.as_vector(pivots + 1).to(torch.int32)


def _from_zero(pivots: Value, rows: hlo.Size) -> Value:
    hlo.check(lambda: (pivots >= 1) & (pivots <= rows), "a pivot is not a row of the matrix")
    return mx.as_column(pivots.to(hlo.INDEX) - 1)


@rule(aten.linalg_lu_factor_ex)
def lu_factor(a: Value, *, pivot: bool, check_errors: bool) -> list[Value]:
    packed, pivots = elimination.lu(a, pivot)
    return [packed, _from_one(pivots), _info(_first_zero(mx.diagonal(packed)), check_errors)]


@rule(aten.lu_unpack)
def lu_unpack(packed: Value, pivots: Value, unpack_data: bool, unpack_pivots: bool) -> list[Value]:
    m, n = packed.shape[-2:]
    count = sizes.minimum(m, n)
    p = lower = upper = _omitted(packed.dtype)
    if unpack_pivots:
        order = elimination.permutation(_from_zero(pivots, m), m)
        p = (mx.row_numbers(order) == mx.transposed(order)).to(packed.dtype)
    if unpack_data:
        lower, upper = mx.top_left(packed, m, count), mx.upper_triangle(mx.top_left(packed, count, n))
        lower = hlo.select(mx.row_numbers(lower) == mx.column_numbers(lower), 1, mx.lower_triangle(lower))
    return [p, lower, upper]


@rule(aten.linalg_lu)
def lu(a: Value, *, pivot: bool) -> list[Value]:
    packed, pivots = elimination.lu(a, pivot)
    return lu_unpack(packed, _from_one(pivots), True, pivot)


def _solve(packed: Value, pivots: Value, b: Value, left: bool, adjoint: bool = False) -> Value:
    if left:
        return elimination.lu_solve(packed, pivots, b, adjoint)
    return mx.adjoint(elimination.lu_solve(packed, pivots, mx.adjoint(b), not adjoint))


@rule(aten.linalg_lu_solve)
def lu_solve(packed: Value, pivots: Value, b: Value, *, left: bool, adjoint: bool) -> Value:
    return _solve(packed, _from_zero(pivots, packed.shape[-2]), b, left, adjoint)


@rule(aten._linalg_solve_ex)
def solve(a: Value, b: Value, *, left: bool, check_errors: bool, out: list[TensorType]) -> list[Value]:
    packed, pivots = elimination.lu(a)
    if len(out[0].shape) < a.rank:  # `b` holds vectors
        x = mx.as_vector(_solve(packed, pivots, mx.as_column(b), left))
    else:
        x = _solve(packed, pivots, b, left)
    return [x, packed, _from_one(pivots), _info(_first_zero(mx.diagonal(packed)), check_errors)]


@rule(aten.linalg_inv_ex)
def inverse(a: Value, *, check_errors: bool) -> list[Value]:
    packed, pivots = elimination.lu(a)
    x = elimination.lu_solve(packed, pivots, mx.identity(a.shape, a.dtype))
    return [x, _info(_first_zero(mx.diagonal(packed)), check_errors)]


def _signed_product(factors: Value, pivots: Value) -> Value:
    """Of a column, negated for each exchange of rows."""
    signed = hlo.select(pivots == mx.row_numbers(pivots), factors, -factors)
    return hlo.reduce_product(signed, [signed.rank - 2, signed.rank - 1])


@rule(aten._linalg_det)
def determinant(a: Value) -> list[Value]:
    packed, pivots = elimination.lu(a)
    return [_signed_product(mx.diagonal(packed), pivots), packed, _from_one(pivots)]


@rule(aten._linalg_slogdet)
def log_determinant(a: Value) -> list[Value]:
    packed, pivots = elimination.lu(a)
    diagonal = mx.diagonal(packed)
    has_sign = diagonal != 0 if a.dtype.is_complex else abs(diagonal) > 0  # the sign of a real NaN is 0
    sign = _signed_product(hlo.select(has_sign, hlo.sign(diagonal), 0), pivots)
    return [sign, mx.as_numbers(mx.sum_down(hlo.log(abs(diagonal)))), packed, _from_one(pivots)]


# LDL. Counted from 1, the complement of a row is its negation.


@rule(aten.linalg_ldl_factor_ex)
def ldl_factor(a: Value, *, hermitian: bool, check_errors: bool) -> list[Value]:
    packed, pivots = elimination.ldl(a, hermitian)
    failed = _first_zero(hlo.select(pivots < 0, 1, mx.diagonal(packed)))
    return [packed, _from_one(hlo.select(pivots < 0, pivots - 1, pivots)), _info(failed, check_errors)]


@rule(aten.linalg_ldl_solve)
def ldl_solve(packed: Value, pivots: Value, b: Value, *, hermitian: bool) -> Value:
    rows = _from_zero(abs(pivots), packed.shape[-2])
    return elimination.ldl_solve(packed, hlo.select(mx.as_column(pivots) < 0, ~rows, rows), b, hermitian)
