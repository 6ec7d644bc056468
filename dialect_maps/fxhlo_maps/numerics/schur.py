"""The general eigenproblem, by the shifted QR algorithm, in float64.

A real matrix stays real until its 2 x 2 blocks are split, so that its eigenvalues are exactly real or exactly paired.
"""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.numerics import householder
from fxhlo_maps.numerics import matrices as mx

_EPSILON = torch.finfo(torch.float64).eps
_TINY = 1e-150
# Two or three iterations for each eigenvalue are usual.
_MOST_ITERATIONS = 60


def eig(a: Value) -> tuple[Value, Value, Value]:
    """For each matrix, a column of eigenvalues, the unit eigenvectors, and whether they were found (else NaN)."""
    scaled, scale = mx.normalized(hlo.select(mx.all_finite(a), a, 0))
    balanced, weights = _balanced(scaled)
    t, q, unsettled = _schur(*_hessenberg(balanced))
    values = mx.diagonal(t)
    if not a.dtype.is_complex:
        values, rotation = _split_blocks(t)
        t = hlo.matmul(mx.adjoint(rotation), hlo.matmul(t.to(values.dtype), rotation))
        q = hlo.matmul(q.to(values.dtype), rotation)
    vectors = _standardized(mx.times(hlo.matmul(q, _triangular_vectors(t, values)), weights))
    if not a.dtype.is_complex:
        parts = mx.transposed(hlo.imag(values))
        earlier = hlo.take(vectors, hlo.maximum(hlo.arange(a.shape[-1]) - 1, 0), a.rank - 1)
        # Beside a nearly equal pair, a real eigenvalue's vector is complex, and its real part is shorter.
        real = (hlo.real(vectors) / mx.column_norms(hlo.real(vectors))).to(vectors.dtype)
        vectors = hlo.select(parts == 0, real, hlo.select(parts < 0, hlo.conj(earlier), vectors))
    found = mx.all_finite(a) & ~unsettled
    values, vectors = (mx.like(hlo.select(found, x, math.nan), a.dtype) for x in (mx.times(values, scale), vectors))
    return values, vectors, found


def _balanced(a: Value) -> list[Value]:
    """A similar matrix whose rows are about as long as its columns, and the powers of two that make it so."""
    rows, columns = mx.row_numbers(a), mx.column_numbers(a)

    def balance(j: Value, changed: Value, a: Value, weights: Value) -> list[Value]:
        down, across = mx.column_norms(mx.column(a, j)), mx.column_norms(mx.transposed(mx.row(a, j)))
        factor = hlo.power(2, hlo.round_half_even(hlo.log(across / down) / math.log(4)))
        helps = down * factor + across / factor < 0.95 * (down + across)
        factors = hlo.select(helps & (rows == j), factor, 1)
        return [changed | mx.anywhere(helps), mx.times(a, mx.transposed(factors) / factors), weights * factors]

    def sweep(_: Value, *carried: Value) -> list[Value]:
        return hlo.for_loop(columns.shape[-1], balance, [hlo.as_value(False, torch.bool), *carried])

    start = [hlo.as_value(True, torch.bool), a, hlo.full((*a.shape[:-1], 1), 1, torch.float64)]
    return hlo.while_loop(lambda changed, *_: changed, sweep, start)[1:]


def _transform(t: Value, q: Value, x: Value, j: Value, cleared: Value) -> list[Value]:
    """The similarity that clears the column `x` below row `j`. What it clears in `t` is made exactly zero."""
    reflection, _ = householder.clearing(x, j)
    t = reflection.after(reflection.adjoint_times(t))
    return [hlo.select(cleared & (mx.row_numbers(t) > j) & (mx.column_numbers(t) == j - 1), 0, t), reflection.after(q)]


def _hessenberg(a: Value) -> list[Value]:
    def reduce(j: Value, t: Value, q: Value) -> list[Value]:
        return _transform(t, q, mx.column(t, j), j + 1, hlo.as_value(True, torch.bool))

    return mx.named_loop("hessenberg", a.shape[-1] - 1, reduce, [a, mx.identity(a.shape, a.dtype)])


def _blocks(t: Value) -> list[Value]:
    """As four columns, the [[a, b], [c, d]] that ends at each place on the diagonal. The first has c = 0."""
    here = hlo.arange(t.shape[-1])
    before = hlo.maximum(here - 1, 0)
    a, b, c, d = (mx.entries(t, i, j) for i in (before, here) for j in (before, here))
    return [a, b, hlo.select(mx.row_numbers(t) == 0, 0, c), d]


def _block_eigenvalues(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, Value]:
    """The one nearer to `a` and the one nearer to `d`. Of a conjugate pair, the first lies above the real axis."""
    a, b, c, d = (x.to(torch.complex128) for x in (a, b, c, d))
    gap = (a - d) * 0.5
    square = gap * gap + b * c
    is_pair = (hlo.imag(square) == 0) & (hlo.real(square) < 0)
    root = hlo.select(is_pair, hlo.complex(0, hlo.sqrt(-hlo.real(square))), hlo.sqrt(square))
    far = gap + hlo.select(hlo.real(gap * hlo.conj(root)) < 0, -root, root)
    return d + far, hlo.select(is_pair | (far == 0), a - far, d - b * c / far)


def _schur(t: Value, q: Value) -> list[Value]:
    """From Hessenberg to triangular form, but for a real matrix's 2 x 2 blocks. Also, whether that failed."""
    rows, columns = mx.row_numbers(t), mx.column_numbers(t)
    reach = 1 if t.dtype.is_complex else 2  # the number of shifts, and so the depth of the bulge

    def deflated(t: Value) -> list[Value]:
        """Without negligible subdiagonal entries; and the first and last rows of the last block that is too large."""
        a, _, c, d = map(mx.taxicab, _blocks(t))
        around = hlo.select(a + d == 0, 1, a + d)
        joined = c > _EPSILON * around + _TINY
        too_large = joined if reach == 1 else joined & hlo.pad_axis(joined, False, t.rank - 2, 1, -1)
        last = mx.largest(hlo.select(too_large, rows, 0))
        first = mx.largest(hlo.select(~joined & (rows <= last), rows, 0))
        return [hlo.select(~joined & (columns == rows - 1), 0, t), first, last]

    def iterate(number: Value, q: Value, stalled: Value, t: Value, first: Value, last: Value) -> list[Value]:
        start = _shifted_column(t, first, last, stalled)
        begin = hlo.reduce_min(hlo.select(last > 0, first, t.shape[-1]), range(t.rank))

        def chase(step: Value, t: Value, q: Value) -> list[Value]:
            j = begin + step
            inside = (j >= first) & (j < last)
            bulge = hlo.select(inside & (rows <= last), hlo.select(j == first, start, mx.column(t, j - 1)), 0)
            return _transform(t, q, bulge, j, inside)

        t, q = hlo.for_loop(hlo.reduce_max(last, range(t.rank)) - begin, chase, [t, q])
        t, first, new_last = deflated(t)
        return [q, hlo.select(new_last == last, stalled + 1, 0), t, first, new_last]

    def more(number: Value, *carried: Value) -> Value:
        return mx.anywhere(carried[-1] > 0) & (number < _MOST_ITERATIONS * t.shape[-1])

    q, _, t, _, last = hlo.counted_loop(more, iterate, [q, mx.per_matrix(t, 0, hlo.INDEX), *deflated(t)])
    return [t, q, last > 0]


def _shifted_column(t: Value, first: Value, last: Value, stalled: Value) -> Value:
    """The first column of the active block less Wilkinson's shift, times the same for its conjugate if `t` is real."""
    a, b, c, d = (mx.take_rows(x, last) for x in _blocks(t))
    _, shift = _block_eigenvalues(a, b, c, d)
    # Some matrices, such as cyclic permutations, never move under that shift.
    shift = hlo.select(
        hlo.remainder(stalled, 10) == 9, d.to(shift.dtype) + abs(c).to(shift.dtype) * (0.7 + 0.6j), shift
    )
    rows = mx.row_numbers(t)
    x = mx.transposed(mx.take_rows(mx.transposed(t), first)).to(shift.dtype) - hlo.select(rows == first, shift, 0)
    if t.dtype.is_complex:
        return x
    x = hlo.select(rows >= first, x, 0)
    return hlo.real(hlo.matmul(t.to(x.dtype), x) - hlo.conj(shift) * x)


def _split_blocks(t: Value) -> tuple[Value, Value]:
    """The eigenvalues of a real block-triangular matrix, and the unitary matrix that makes it triangular."""
    a, b, c, d = _blocks(t)
    upper, lower = _block_eigenvalues(a, b, c, d)
    lower = hlo.select(hlo.imag(upper) == 0, lower, hlo.conj(upper))
    closes = c != 0
    # The block's first eigenvector, from whichever of its rows loses fewer digits.
    by_top, by_bottom = (b.to(upper.dtype), upper - a.to(upper.dtype)), (upper - d.to(upper.dtype), c.to(upper.dtype))
    top_is_longer = abs(by_top[0]) + abs(by_top[1]) > abs(by_bottom[0]) + abs(by_bottom[1])
    x, y = (hlo.select(top_is_longer, *choices) for choices in zip(by_top, by_bottom))
    x, y = (mx.over(part, hlo.sqrt(mx.squared(x) + mx.squared(y))) for part in (x, y))

    def by_row(opening: Value, closing: Value, otherwise: hlo.Operand) -> Value:
        opens, opening = (hlo.pad_axis(each, 0, t.rank - 2, -1, 1) for each in (closes, opening))
        return hlo.select(opens, opening, hlo.select(closes, closing, otherwise))

    rows, columns = mx.row_numbers(t), mx.column_numbers(t)
    partners = by_row(hlo.broadcast_to(rows, closes.shape), rows - 1, -1)
    off = hlo.select(columns == partners, by_row(-hlo.conj(y), y, 0), 0)
    return by_row(upper, lower, d.to(upper.dtype)), hlo.select(rows == columns, by_row(x, hlo.conj(x), 1), off)


def _triangular_vectors(t: Value, values: Value) -> Value:
    """By back substitution, all at once. Equal eigenvalues are moved apart by a rounding error."""
    n, rows, columns = t.shape[-1], mx.row_numbers(t), mx.column_numbers(t)
    least = _EPSILON * mx.transposed(abs(values)) + _TINY

    def substitute(step: Value, x: Value) -> list[Value]:
        i = n - 1 - step
        gap = mx.transposed(values) - mx.row(values, i)
        known = mx.sum_down(hlo.select(rows > i, mx.transposed(mx.row(t, i)) * x, 0))
        entry = known / hlo.select(abs(gap) < least, least.to(gap.dtype), gap)
        x = hlo.select((rows == i) & (columns > i), entry, x)
        return [mx.over(x, hlo.select(columns > i, hlo.maximum(abs(entry), 1), 1))]

    return hlo.for_loop(n, substitute, [mx.identity(t.shape, t.dtype)])[0]


def _standardized(vectors: Value) -> Value:
    """Each of length 1, with its largest entry real."""
    size = abs(vectors)
    place = mx.first_row(size == hlo.reduce_max(size, [size.rank - 2], keepdim=True))
    lead = mx.sum_down(hlo.select(mx.row_numbers(vectors) == place, vectors, 0))
    return mx.over(vectors * hlo.conj(mx.phase(lead)), mx.column_norms(vectors))
