"""QR, eigenvalues, singular values, and the functions of a matrix that rest on them."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.numerics import householder, jacobi, schur
from fxhlo_maps.numerics import matrices as mx
from fxhlo_maps.registry import rule

aten, prims = torch.ops.aten, torch.ops.prims

_HOLDS_NAN = "the algorithm cannot converge, because the matrix holds NaN"
_MOST_ITERATED_ROWS = 25


def _omitted(kind: TensorType) -> Value:
    """The empty tensor that stands for a result that was not asked for."""
    return hlo.full(kind.shape, 0, kind.dtype)


def _check_no_nan(a: Value) -> None:
    hlo.check(lambda: ~hlo.is_nan(a), _HOLDS_NAN)


def _check_hermitian(a: Value, with_vectors: bool) -> None:
    """Only LAPACK's QR iteration fails on NaN. Its formula for 2 rows, and its divide and conquer, give NaN."""
    n = hlo.as_value(a.shape[-1], hlo.INDEX)
    iterates = (n > 2) & (n <= _MOST_ITERATED_ROWS) if with_vectors else n > 2
    hlo.check(lambda: ~(hlo.is_nan(a) & iterates), _HOLDS_NAN)


@rule(aten.geqrf)
def geqrf(a: Value) -> list[Value]:
    packed, taus = householder.qr(a)
    return [packed, mx.as_vector(taus)]


@rule(aten.linalg_householder_product)
def householder_product(packed: Value, taus: Value) -> Value:
    """In float64, since its gradient undoes the reflections one by one and so magnifies their rounding."""
    return householder.q_columns(mx.in_double(packed), mx.as_column(mx.in_double(taus)), packed.shape[-1]).to(
        packed.dtype
    )


@rule(aten.ormqr)
def ormqr(packed: Value, taus: Value, b: Value, left: bool, transpose: bool) -> Value:
    if left:
        return householder.q_times(packed, mx.as_column(taus), b, transpose)
    return mx.adjoint(householder.q_times(packed, mx.as_column(taus), mx.adjoint(b), not transpose))


@rule(aten.linalg_qr)
def qr(a: Value, mode: str, *, out: list[TensorType]) -> list[Value]:
    packed, taus = householder.qr(a)
    r = mx.upper_triangle(mx.top_left(packed, *out[1].shape[-2:]))
    return [_omitted(out[0]) if mode == "r" else householder.q_columns(packed, taus, r.shape[-2]), r]


def _eigh(a: Value, triangle: str, compute_v: bool) -> list[Value]:
    whole = mx.hermitian_from_lower(a if triangle.upper() == "L" else mx.adjoint(a))
    _check_hermitian(whole, compute_v)
    values, vectors = jacobi.eigh(whole)
    return [mx.as_vector(values), vectors]


@rule(aten._linalg_eigh)
def eigh(a: Value, triangle: str, compute_v: bool, *, out: list[TensorType]) -> list[Value]:
    values, vectors = _eigh(a, triangle, compute_v)
    return [values, vectors if compute_v else _omitted(out[1])]


@rule(aten.linalg_eigvalsh)
def eigvalsh(a: Value, triangle: str) -> Value:
    """Traced, its definition would ask for the vectors too."""
    return _eigh(a, triangle, compute_v=False)[0]


@rule(aten.linalg_eig)
def eig(a: Value) -> list[Value]:
    if 0 in a.shape:
        return [hlo.full(shape, 0, a.dtype.to_complex()) for shape in (a.shape[:-1], a.shape)]
    values, vectors, found = schur.eig(a)
    hlo.check(lambda: found, "the matrix is not finite, or its eigenvalues did not converge")
    return [mx.as_vector(values), vectors]


@rule(aten.linalg_eigvals, aten._linalg_eigvals)
def eigvals(a: Value) -> Value:
    return eig(a)[0]


@rule(aten._linalg_svd, prims.svd)
def svd(
    a: Value, full_matrices: bool, compute_uv: bool = True, *, driver: str | None = None, out: list[TensorType]
) -> list[Value]:
    """`driver` chooses among cuSOLVER's routines for the same result."""
    _check_no_nan(a)
    u, values, vh = jacobi.svd(a, full_matrices and compute_uv, compute_uv)
    return [u, mx.as_vector(values), vh] if compute_uv else [_omitted(out[0]), mx.as_vector(values), _omitted(out[2])]


def _default_tolerance(a: Value) -> Value:
    return hlo.as_value(sizes.maximum(*a.shape[-2:]), torch.float64) * torch.finfo(a.dtype).eps


def _inverted(u: Value, values: Value, vh: Value, kept: Value) -> Value:
    return hlo.matmul(mx.adjoint(vh), mx.times(mx.adjoint(u), hlo.select(kept, 1 / values, 0)))


@rule(aten.linalg_pinv.atol_rtol_tensor)
def pseudo_inverse(a: Value, *, atol: Value | None, rtol: Value | None, hermitian: bool) -> Value:
    absolute = hlo.as_value(0 if atol is None else atol, torch.float64)
    relative = hlo.select(absolute > 0, 0, _default_tolerance(a)) if rtol is None else rtol.to(torch.float64)
    absolute, relative = (hlo.reshape(x, (*x.shape, 1, 1)) for x in (absolute, relative))
    matrix = mx.in_double(mx.hermitian_from_lower(a) if hermitian else a)
    if hermitian:
        _check_hermitian(matrix, with_vectors=True)
    else:
        _check_no_nan(matrix)
    u, values, vh = jacobi.svd(matrix)
    return _inverted(u, values, vh, values > hlo.maximum(absolute, relative * mx.largest(values))).to(a.dtype)


def _has_pivots(a: Value) -> Value:
    """LAPACK's test for full rank: no exact zero on the diagonal of R. It lets a matrix of zeros pass."""
    packed, _ = householder.qr(mx.adjoint(a) if sizes.known(a.shape[-2] < a.shape[-1]) else a)
    return (mx.diagonal(packed) != 0) | (mx.largest(abs(a)) == 0)


@rule(aten.linalg_lstsq)
def least_squares(a: Value, b: Value, rcond: float | None, *, driver: str | None, out: list[TensorType]) -> list[Value]:
    """The shortest solution. The drivers differ in which results they give, and "gels" takes the rank to be full."""
    _check_no_nan(a)
    if driver == "gels":
        hlo.check(lambda: _has_pivots(a), "the matrix lacks full rank")
    holds_vectors = len(out[0].shape) < a.rank
    b = mx.in_double(mx.as_column(b) if holds_vectors else b)
    u, values, vh = jacobi.svd(mx.in_double(a))
    cutoff = _default_tolerance(a) if rcond is None else torch.finfo(a.dtype).eps / 2 if rcond < 0 else rcond
    kept = values > mx.largest(values) * (0 if driver == "gels" else cutoff)
    x = hlo.matmul(_inverted(u, values, vh, kept), b)
    residuals = mx.sum_down(mx.squared(hlo.matmul(mx.in_double(a), x) - b))
    if driver != "gels":  # without full rank, eager gives no residuals at all
        residuals = hlo.select(mx.anywhere(~kept), math.nan, residuals)
    results = [x, residuals, mx.sum_down(kept.to(torch.int64)), values]
    return [
        _omitted(kind) if 0 in kind.shape else hlo.reshape(result, kind.shape).to(kind.dtype)
        for result, kind in zip(results, out)
    ]


# With a norm of at most 1, the rest of Taylor's series is below float64's rounding.
_TAYLOR_TERMS = 18


@rule(aten.linalg_matrix_exp)
def matrix_exp(a: Value) -> Value:
    """By scaling and squaring. Each squaring doubles the error, so it is done in float64."""
    if a.shape[-1] in (0, 1):
        return hlo.exp(hlo.widen(a)).to(a.dtype)
    wide = mx.in_double(a)
    norm = mx.largest(mx.sum_down(abs(wide)))
    squarings = hlo.select(hlo.is_finite(norm), hlo.ceil(hlo.log(hlo.maximum(norm, 1)) / math.log(2)), 0)
    small, one = mx.times(wide, hlo.power(0.5, squarings)), mx.identity(a.shape, wide.dtype)

    def add_term(step: Value, total: Value) -> list[Value]:
        return [one + mx.over(hlo.matmul(small, total), (_TAYLOR_TERMS - step).to(torch.float64))]

    def square(step: Value, x: Value) -> list[Value]:
        return [hlo.select(step.to(torch.float64) < squarings, hlo.matmul(x, x), x)]

    most = hlo.reduce_max(squarings.to(hlo.INDEX), range(a.rank))
    (result,) = hlo.for_loop(most, square, hlo.for_loop(_TAYLOR_TERMS, add_term, [one]))
    return hlo.select(hlo.is_finite(norm), result, math.nan).to(a.dtype)
