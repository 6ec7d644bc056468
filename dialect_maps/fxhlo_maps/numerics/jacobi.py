"""The Hermitian eigenproblem and the SVD, by Jacobi's plane rotations.

A round rotates every row with one partner, so it is a few whole-matrix ops, and a sweep of n rounds meets every pair.
The thousands of rotations would wear away float32's digits, so they are made in float64.
"""

import math
from collections.abc import Callable, Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, Value, sizes
from fxhlo_maps.numerics import householder
from fxhlo_maps.numerics import matrices as mx

_EPSILON = torch.finfo(torch.float64).eps
# Convergence is quadratic, and about ten sweeps are usual.
_MOST_SWEEPS = 100


class _Round:
    """Row i meets row `number - i`, modulo n. One that meets itself sits the round out."""

    def __init__(self, number: Value, n: Size) -> None:
        self.own = hlo.arange(n)
        self.partners = hlo.remainder(number + n - self.own, n)
        self.leads = mx.as_column(self.own < self.partners)

    def of_partner(self, a: Value) -> Value:
        return hlo.take(a, self.partners, a.rank - 2)

    def rotation(self, diagonal: Value, off: Value, wanted: Value) -> Callable[[Value], Value]:
        """The smallest rotation of rows that clears `off` from each pair's 2 x 2 Hermitian matrix."""
        gap = (diagonal - self.of_partner(diagonal)) / 2
        radius = hlo.sqrt(gap * gap + mx.squared(off))
        tangent = hlo.select(wanted & self.leads, mx.over(off, gap + hlo.select(gap < 0, -radius, radius)), 0)
        tangent -= hlo.conj(self.of_partner(tangent))
        secant = hlo.sqrt(1 + mx.squared(tangent))
        cosine, sine = 1 / secant, mx.over(tangent, secant)
        return lambda a: mx.times(a, cosine) + sine * self.of_partner(a)


def _until_settled(algorithm: str, play: Callable[..., Sequence[Value]], a: Value, n: Size) -> list[Value]:
    """Carry `a` and the product of the rotations through rounds, until a whole sweep has found nothing to do."""
    rotations = mx.identity((*a.shape[:-2], n, n), a.dtype)
    if 0 in a.shape:
        return [a, rotations]

    def step(number: Value, last_busy: Value, *carried: Value) -> list[Value]:
        pairs = _Round(number, n)
        wanted, *carried_on = play(pairs, *carried)
        return [hlo.select(mx.anywhere(wanted & pairs.leads), number, last_busy), *carried_on]

    def more(number: Value, last_busy: Value, *_: Value) -> Value:
        return (number <= last_busy + n) & (number < _MOST_SWEEPS * n)

    return mx.named(algorithm, hlo.counted_loop(more, step, [hlo.as_value(-1, hlo.INDEX), a, rotations]))[1:]


def _sorted(values: Value, descending: bool) -> list[Value]:
    axis = values.rank - 2
    return hlo.sort(
        [values, hlo.iota(values.shape, axis)], axis, lambda x, y: x[0] > y[0] if descending else x[0] < y[0]
    )


def _in_precision_of(a: Value, results: Sequence[Value]) -> list[Value]:
    return [mx.like(hlo.select(mx.all_finite(a), result, math.nan), a.dtype) for result in results]


def eigh(a: Value) -> list[Value]:
    """A column of ascending eigenvalues, and the eigenvectors, of a whole Hermitian matrix."""

    def play(pairs: _Round, a: Value, vectors: Value) -> list[Value]:
        diagonal, off = hlo.real(mx.diagonal(a)), mx.entries(a, pairs.own, pairs.partners)
        wanted = mx.squared(off) > _EPSILON**2 * abs(diagonal * pairs.of_partner(diagonal)) + _EPSILON**8
        rotate = pairs.rotation(diagonal, off, wanted)
        # Rounding would leave a trace of what was cleared, and small eigenvalues would never settle beside it.
        cleared = mx.column_numbers(a) == mx.as_column(hlo.select(pairs.own == pairs.partners, -1, pairs.partners))
        return [wanted, hlo.select(cleared, 0, rotate(mx.adjoint(rotate(a)))), rotate(vectors)]

    scaled, scale = mx.normalized(a)
    settled, vectors = _until_settled("eigh", play, scaled, a.shape[-1])
    values, order = _sorted(hlo.real(mx.diagonal(settled)), descending=False)
    return _in_precision_of(a, [values * scale, mx.adjoint(mx.take_rows(vectors, order))])


def svd(a: Value, full: bool = False, with_vectors: bool = True) -> list[Value]:
    """U, a column of descending singular values, and Vᴴ. Unless `with_vectors`, only the values may be read."""
    m, n = a.shape[-2:]
    if sizes.known(m > n):
        u, values, vh = svd(mx.adjoint(a), full, with_vectors)
        return [mx.adjoint(vh), values, mx.adjoint(u)]

    def play(pairs: _Round, a: Value, vectors: Value) -> list[Value]:
        """Hestenes' method: the rotations for `a aᴴ`, which make the rows orthogonal."""
        diagonal, off = mx.sum_across(mx.squared(a)), mx.sum_across(a * hlo.conj(pairs.of_partner(a)))
        other = pairs.of_partner(diagonal)
        noise = hlo.as_value(n, torch.float64) * (2 * _EPSILON) ** 2
        wanted = (mx.squared(off) > noise * diagonal * other) & (hlo.minimum(diagonal, other) > _EPSILON**6)
        rotate = pairs.rotation(diagonal, off, wanted)
        return [wanted, rotate(a), rotate(vectors)]

    # Where dynamic sizes hide that the matrix is tall, its spare rows shrink to nothing and are sorted last.
    count = sizes.minimum(m, n)
    scaled, scale = mx.normalized(a)
    rows, vectors = _until_settled("svd" if with_vectors else "singular values", play, scaled, m)
    values, order = _sorted(mx.transposed(mx.column_norms(mx.transposed(rows))), descending=True)
    u = mx.top_left(mx.adjoint(mx.take_rows(vectors, order)), m, m if full else count)
    # QR normalises the rows, and also finds directions for those that are zero.
    packed, taus = householder.qr(mx.adjoint(mx.take_rows(rows, order)))
    vh = mx.adjoint(householder.q_columns(packed, taus, n if full else count))
    signs = hlo.pad_axis(mx.phase(mx.diagonal(packed)), 1, a.rank - 2, 0, vh.shape[-2] - count)
    return _in_precision_of(a, [u, mx.top_left(values, count, 1) * scale, signs * vh])
