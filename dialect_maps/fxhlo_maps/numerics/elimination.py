"""Gaussian elimination: the LU, Cholesky and LDL factorisations, in LAPACK's formats but with pivots counted from 0."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, Value, sizes
from fxhlo_maps.numerics import matrices as mx


def _best_pivot(candidates: Value, allowed: Value) -> tuple[Value, Value]:
    """The first of the largest allowed entries of a column, and its size."""
    size = mx.taxicab(candidates)
    size = hlo.select(hlo.is_nan(size), 0, size)
    best = mx.largest(hlo.select(allowed, size, 0))
    return mx.first_row(allowed & (size == best)), best


def lu(a: Value, pivoting: bool = True) -> tuple[Value, Value]:
    """L and U packed in one matrix, and a column that names the row exchanged with each row in turn."""
    count = sizes.minimum(*a.shape[-2:])
    rows, columns = mx.row_numbers(a), mx.column_numbers(a)

    def eliminate(j: Value, a: Value, pivots: Value) -> list[Value]:
        if pivoting:
            chosen, _ = _best_pivot(mx.column(a, j), rows >= j)
            a, pivots = mx.swap_rows(a, j, chosen), hlo.select(mx.row_numbers(pivots) == j, chosen, pivots)
        top = mx.row(a, j)
        pivot = mx.column(top, j)
        multipliers = mx.column(a, j) / hlo.select(pivot == 0, 1, pivot)
        below = hlo.select(columns == j, multipliers, a - multipliers * top)
        return [hlo.select((rows > j) & (columns >= j), below, a), pivots]

    start = [a, hlo.iota((*a.shape[:-2], count, 1), a.rank - 2)]
    packed, pivots = mx.named_loop("lu" if pivoting else "lu without pivots", count, eliminate, start)
    return packed, pivots


def permutation(pivots: Value, length: Size) -> Value:
    """For each row of LU, the row of the matrix that it came from."""
    unmoved = hlo.iota((*pivots.shape[:-2], length, 1), pivots.rank - 2)
    return hlo.for_loop(pivots.shape[-2], lambda j, order: [mx.swap_rows(order, j, mx.row(pivots, j))], [unmoved])[0]


def lu_solve(packed: Value, pivots: Value, b: Value, adjoint: bool = False) -> Value:
    """Solve `a x = b`, or `aᴴ x = b`."""
    order = permutation(pivots, packed.shape[-2])
    packed, order, b = mx.with_common_batch(packed, order, b)
    if not adjoint:
        halfway = mx.solve_triangular(packed, mx.take_rows(b, order), lower=True, unit_diagonal=True)
        return mx.solve_triangular(packed, halfway, lower=False)
    halfway = mx.solve_triangular(mx.adjoint(packed), b, lower=True)
    shuffled = mx.solve_triangular(mx.adjoint(packed), halfway, lower=False, unit_diagonal=True)
    _, back = hlo.sort([order, hlo.iota(order.shape, order.rank - 2)], order.rank - 2, lambda x, y: x[0] < y[0])
    return mx.take_rows(shuffled, back)


# Columns are factored this many at a time, so that most of the work is in matrix products.
_PANEL = 32


def cholesky(a: Value) -> tuple[Value, Value]:
    """As much of the lower factor as exists, and the order of the first minor that is not positive, or 0.

    StableHLO's own op is defined only for a matrix that is known to be positive-definite.
    """
    n, last, failed = a.shape[-1], a.rank - 1, mx.per_matrix(a, 0, hlo.INDEX)
    if 0 in a.shape:
        return a, failed
    width = min(n, _PANEL) if isinstance(n, int) else _PANEL
    count = sizes.ceil_divide(n, width)
    spare = [0] * (a.rank - 2) + [count * width - n] * 2

    def next_panel(number: Value, a: Value, failed: Value) -> list[Value]:
        first = number * width
        panel, done = hlo.slice_axis(a, last, first, width), hlo.select(mx.column_numbers(a) < first, a, 0)
        rest = panel - hlo.matmul(done, mx.adjoint(hlo.slice_axis(done, last - 1, first, width)))
        panel, failed = _factor_panel(panel, rest, first, failed)
        return [hlo.update_slice(a, panel, last, first), failed]

    padded = hlo.pad(a, 0, [0] * a.rank, spare)
    if spare[-1] != 0:
        padded = hlo.select(mx.row_numbers(padded) < n, padded, mx.identity(padded.shape, a.dtype))
    padded, failed = mx.named_loop("cholesky", count, next_panel, [padded, failed])
    return mx.lower_triangle(mx.top_left(padded, n, n)), hlo.select(failed > n, 0, failed)


def _factor_panel(panel: Value, rest: Value, first: Value, failed: Value) -> list[Value]:
    """The columns from `first` on. `rest` is the panel less what the earlier columns account for."""
    rows, columns = mx.row_numbers(panel) - first, mx.column_numbers(panel)

    def next_column(j: Value, panel: Value, failed: Value) -> list[Value]:
        known = hlo.select(columns < j, panel * hlo.conj(mx.row(panel, first + j)), 0)
        column = mx.column(rest, j) - mx.sum_across(known)
        pivot = hlo.real(mx.row(column, first + j))
        root = hlo.select(pivot > 0, hlo.sqrt(pivot), pivot)
        written = (failed == 0) & (columns == j) & ((rows == j) | (pivot > 0))
        panel = hlo.select(written, hlo.select(rows == j, root.to(panel.dtype), mx.over(column, root)), panel)
        return [panel, hlo.select((failed == 0) & ~(pivot > 0), first + j + 1, failed)]

    return hlo.for_loop(panel.shape[-1], next_column, [panel, failed])


# Bunch and Kaufman's threshold, which minimises the bound on the growth of the entries.
_THRESHOLD = (1 + math.sqrt(17)) / 8


def _solve_block(top: Value, off: Value, bottom: Value, b: tuple[Value, Value], hermitian: bool) -> tuple[Value, Value]:
    """Solve with [[top, offᴴ], [off, bottom]]. Its largest entry is `off`, so dividing by that first is safe."""
    mirrored = hlo.conj(off) if hermitian else off
    top, bottom, first, second = top / mirrored, bottom / off, b[0] / mirrored, b[1] / off
    determinant = top * bottom - 1
    return (bottom * first - second) / determinant, (top * second - first) / determinant


def ldl(a: Value, hermitian: bool) -> tuple[Value, Value]:
    """Bunch and Kaufman's factorisation, from the lower triangle.

    Both rows of a 2 x 2 block hold the complement (`~`) of the row that the second was exchanged with.
    """
    rows, columns = mx.row_numbers(a), mx.column_numbers(a)
    mirror = hlo.conj if hermitian else lambda x: x

    def eliminate(j: Value, a: Value, pivots: Value) -> list[Value]:
        done = mx.row(pivots, j) < 0  # as the second row of a block
        here = mx.taxicab(mx.row(mx.column(a, j), j))
        rival, below = _best_pivot(mx.column(a, j), rows > j)
        rivals = mx.transposed(mx.taxicab(mx.take_rows(a, rival)))
        beside = mx.largest(hlo.select((rows >= j) & (rows != rival), rivals, 0))
        stays = done | ~(here < _THRESHOLD * below) | (here >= _THRESHOLD * below * (below / beside))
        is_block = ~stays & (mx.take_rows(rivals, rival) < _THRESHOLD * beside)
        last, chosen = j + is_block.to(hlo.INDEX), hlo.select(stays, j, rival)
        # The columns that are finished take no part in the exchange.
        exchanged = mx.transposed(mx.swap_rows(mx.transposed(mx.swap_rows(a, last, chosen)), last, chosen))
        a = hlo.select((rows >= j) & (columns >= j), exchanged, a)

        first, second = mx.column(a, j), mx.column(a, j + 1)
        pivot = mx.row(first, j)
        block = (pivot, mx.row(first, j + 1), mx.row(second, j + 1))
        pair = _solve_block(*block, (mirror(first), mirror(second)), hermitian)
        left = hlo.select(is_block, mirror(pair[0]), first / hlo.select(pivot == 0, 1, pivot))
        right = hlo.select(is_block, mirror(pair[1]), 0)
        rest = a - left * mx.transposed(mirror(first)) - right * mx.transposed(mirror(second))
        if hermitian:
            rest = hlo.select(rows == columns, hlo.real(rest).to(a.dtype), rest)
        rest = hlo.select(columns == j, left, hlo.select(columns == last, right, rest))
        a = hlo.select(~done & (rows > last) & (columns >= j), rest, a)
        return [a, hlo.select(~done & (rows >= j) & (rows <= last), hlo.select(is_block, ~chosen, chosen), pivots)]

    whole = mx.hermitian_from_lower(a) if hermitian else hlo.select(rows >= columns, a, mx.transposed(a))
    packed, pivots = hlo.for_loop(a.shape[-1], eliminate, [whole, hlo.full((*a.shape[:-1], 1), 0, hlo.INDEX)])
    return mx.lower_triangle(packed), pivots


def ldl_solve(packed: Value, pivots: Value, b: Value, hermitian: bool) -> Value:
    packed, pivots, b = mx.with_common_batch(packed, pivots, b)
    n, axis, rows = packed.shape[-1], b.rank - 2, mx.row_numbers(b)
    in_block = pivots < 0
    opens = in_block & (hlo.cumulative_sum(in_block.to(torch.int32), axis) & 1 == 1)
    partners = rows + opens.to(hlo.INDEX) - (in_block & ~opens).to(hlo.INDEX)
    # The exchange for a block comes before its first column, and moves its second row.
    moved = hlo.select(opens, partners, rows)
    targets = hlo.select(opens, ~pivots, hlo.select(in_block, rows, pivots))
    lower = hlo.select(rows > mx.transposed(moved), packed, 0)

    def exchange(x: Value, j: Value) -> Value:
        return mx.swap_rows(x, mx.row(moved, j), mx.row(targets, j))

    def forward(j: Value, x: Value) -> list[Value]:
        x = exchange(x, j)
        return [x - mx.column(lower, j) * mx.row(x, j)]

    def backward(step: Value, x: Value) -> list[Value]:
        j = n - 1 - step
        known = mx.sum_down(mx.column(hlo.conj(lower) if hermitian else lower, j) * x)
        return [exchange(hlo.select(rows == j, x - known, x), j)]

    (x,) = hlo.for_loop(n, forward, [b])
    tops, bottoms = hlo.minimum(rows, partners), hlo.maximum(rows, partners)
    diagonal = hlo.real(mx.diagonal(packed)).to(b.dtype) if hermitian else mx.diagonal(packed)
    off = mx.sum_across(hlo.select(mx.column_numbers(packed) == tops, mx.take_rows(packed, bottoms), 0))
    block = (mx.take_rows(diagonal, tops), off, mx.take_rows(diagonal, bottoms))
    pair = _solve_block(*block, (mx.take_rows(x, tops), mx.take_rows(x, bottoms)), hermitian)
    return hlo.for_loop(n, backward, [hlo.select(in_block, hlo.select(opens, *pair), x / diagonal)])[0]
