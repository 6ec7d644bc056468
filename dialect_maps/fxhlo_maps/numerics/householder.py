"""Householder reflections `I - tau v vᴴ` and the QR factorisation, with LAPACK's signs and packing."""

from typing import NamedTuple

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, Value, sizes
from fxhlo_maps.numerics import matrices as mx


class Reflection(NamedTuple):
    v: Value
    tau: Value

    def times(self, a: Value) -> Value:
        return a - self.v * (self.tau * mx.sum_down(hlo.conj(self.v) * a))

    def adjoint_times(self, a: Value) -> Value:
        return Reflection(self.v, hlo.conj(self.tau)).times(a)

    def after(self, a: Value) -> Value:
        """`a` times the reflection."""
        return a - (self.tau * mx.sum_across(a * mx.transposed(self.v))) * mx.adjoint(self.v)


def _from_row(x: Value, j: Value) -> Value:
    rows = mx.row_numbers(x)
    return hlo.select(rows > j, x, (rows == j).to(x.dtype))


def clearing(x: Value, j: Value) -> tuple[Reflection, Value]:
    """The reflection whose adjoint clears a column below row `j`, and the real number that it leaves in that row."""
    rows, head = mx.row_numbers(x), mx.row(x, j)
    is_clear = (mx.largest(hlo.select(rows > j, mx.taxicab(x), 0)) == 0) & (hlo.imag(head) == 0)
    length = mx.column_norms(hlo.select(rows >= j, x, 0))
    left = hlo.select(is_clear, hlo.real(head), hlo.select(hlo.real(head) < 0, length, -length))
    step = head - left.to(x.dtype)
    tau = hlo.select(is_clear, 0, mx.over(-step, left))
    return Reflection(_from_row(x / hlo.select(is_clear, 1, step), j), tau), left.to(x.dtype)


def qr(a: Value) -> tuple[Value, Value]:
    """R with each `v` packed below its diagonal, and the column of `tau`."""
    count = sizes.minimum(*a.shape[-2:])
    rows, columns = mx.row_numbers(a), mx.column_numbers(a)

    def reflect(j: Value, a: Value, taus: Value) -> list[Value]:
        reflection, diagonal = clearing(mx.column(a, j), j)
        rest = hlo.select(columns == j, hlo.select(rows == j, diagonal, reflection.v), reflection.adjoint_times(a))
        a = hlo.select((rows >= j) & (columns >= j), rest, a)
        return [a, hlo.select(mx.row_numbers(taus) == j, reflection.tau, taus)]

    packed, taus = mx.named_loop("qr", count, reflect, [a, hlo.full((*a.shape[:-2], count, 1), 0, a.dtype)])
    return packed, taus


def q_times(packed: Value, taus: Value, b: Value, adjoint: bool = False) -> Value:
    count = taus.shape[-2]

    def reflect(step: Value, b: Value, packed: Value, taus: Value) -> list[Value]:
        j = step if adjoint else count - 1 - step
        reflection = Reflection(_from_row(mx.column(packed, j), j), mx.row(taus, j))
        return [reflection.adjoint_times(b) if adjoint else reflection.times(b), packed, taus]

    return mx.named_loop("adjoint of q times" if adjoint else "q times", count, reflect, [b, packed, taus])[0]


def q_columns(packed: Value, taus: Value, count: Size) -> Value:
    return q_times(packed, taus, mx.identity((*packed.shape[:-1], count), packed.dtype))
