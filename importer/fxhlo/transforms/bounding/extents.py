"""How far each size of one program can reach."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy

from fxhlo.transforms.bounding.padded import Axis, Factor, axis_of, static_axis
from fxhlo.transforms.bounding.spans import Span, over_cells, span_of
from fxhlo_maps.errors import InputError
from fxhlo_maps.hlo import Size, sizes

LARGEST_BOUND = 2**31 - 1  # positions along an axis are 32-bit
_MOST_SIZES_COMPARED = 2**20


class Extents:
    """`chosen` has the user's bounds. `conditions` are the program's guards."""

    def __init__(self, chosen: Mapping[sympy.Symbol, int], conditions: Sequence[sympy.Basic]) -> None:
        self.spans: dict[sympy.Symbol, Span] = {}
        self.formulas: dict[sympy.Symbol, sympy.Expr] = {}  # of the symbols that stand for an argument's value
        self._chosen, self._conditions = chosen, conditions
        self._known: dict[Size, Span] = {}
        self._quotients: dict[Any, tuple[sympy.Expr, float]] = {}
        self._canonical: dict[Size, Size] = {}

    def declare(self, symbol: sympy.Symbol, span: Span) -> None:
        self.spans[symbol] = Span(span.low, self._chosen.get(symbol, span.high))

    def declare_implied(self, symbol: sympy.Symbol, span: Span) -> bool:
        """Within what guards such as `count0 + count1 == n` allow. Tells whether the user's bound is lower still."""
        low, high = span
        for excess in self._never_positive():
            if (scale := excess.coeff(symbol)).is_Integer and scale and not (excess - scale * symbol).has(symbol):
                limit = -span_of(excess - scale * symbol, self.spans).low / int(scale)
                low, high = (low, min(high, np.floor(limit))) if scale > 0 else (max(low, np.ceil(limit)), high)
        self.spans[symbol] = Span(low, min(high, self._chosen.get(symbol, high)))
        return self.spans[symbol].high < high

    def _never_positive(self) -> list[sympy.Expr]:
        excesses = []
        for condition in (part for each in self._conditions for part in sympy.And.make_args(each)):
            if isinstance(condition, sympy.Eq) and isinstance(condition.lhs, sympy.Expr):
                excesses += [condition.lhs - condition.rhs, condition.rhs - condition.lhs]
            elif isinstance(condition, sympy.Le | sympy.Ge | sympy.Lt | sympy.Gt):
                is_strict = isinstance(condition, sympy.Lt | sympy.Gt) and (condition.lts - condition.gts).is_integer
                excesses.append(condition.lts - condition.gts + int(bool(is_strict)))
        return excesses

    def span(self, size: Size) -> Span:
        if isinstance(size, int):
            return Span(size, size)
        if size not in self._known:
            # A named size is padded to its very bound, even if the guards rule that size out.
            self._known[size] = span_of(size, self.spans, () if size.is_Symbol else self._conditions)
        return self._known[size]

    def bound(self, size: Size) -> int:
        if isinstance(size, int):
            return max(size, 0)
        high = self.span(size).high
        if math.isinf(high):
            self.require_bounds(sizes.symbols_in(size.xreplace(self.formulas)))
            raise InputError(f"no bound can be worked out for the size {size}")
        if high > LARGEST_BOUND:
            raise InputError(f"these bounds give {size} a bound of {high:.0f}, and the most is {LARGEST_BOUND}")
        return max(int(high), 1)

    def require_bounds(self, symbols: Iterable[sympy.Symbol]) -> None:
        if names := sorted(symbol.name for symbol in symbols if math.isinf(self.spans[symbol].high)):
            example = ",".join(f"{name}=64" for name in names)
            raise InputError(f"no bound is known for {', '.join(names)}; give one by name, as in {example}")

    def axis(self, size: Size) -> Axis:
        """One whose real elements lie at its start."""
        size = self.canonical(sizes.plain(size))
        if isinstance(size, int):
            return static_axis(max(size, 0))
        repeats, rest = size.as_content_primitive()
        if not repeats.is_Integer:
            repeats, rest = 1, size
        return axis_of([Factor(rest, self.bound(rest)), *static_axis(int(repeats))])

    def canonical(self, size: Size) -> Size:
        """With one form for equal quotients: torch has `(n + 1) // 2` where the builder has `(n - 1) // 2 + 1`."""
        if isinstance(size, int) or not size.args:
            return size
        if size not in self._canonical:
            if size.is_Add or size.is_Mul or size.is_Pow:
                self._canonical[size] = sizes.plain(size.func(*(self.canonical(part) for part in size.args)))
            else:
                self._canonical[size] = self._first_form(size)
        return self._canonical[size]

    def _first_form(self, size: sympy.Expr) -> Size:
        symbol, *others = size.free_symbols or [None]
        low, high = self.spans.get(symbol, Span())
        if others or not 0 < high - low < _MOST_SIZES_COMPARED:
            return size
        points = np.arange(low, high + 1, dtype=np.float64)
        least, most = np.broadcast_arrays(*over_cells(size, {symbol: Span(points, points)}), points)[:2]
        if not (np.isfinite(least).all() and np.array_equal(least, most)):
            return size
        form, first = self._quotients.setdefault((symbol, (least - least[0]).tobytes()), (size, least[0]))
        return sizes.plain(form + int(least[0] - first))
