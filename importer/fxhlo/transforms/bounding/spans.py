"""The least and the greatest value of a size expression, given those of its symbols.

Interval arithmetic alone takes `n - 2 * (n // 2)` to be as large as `n`. So each symbol's span is cut into cells, and
all their combinations are worked out at once. Where every cell is a single size, the answer is exact.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import sympy

from fxhlo_maps.hlo import sizes

_MOST_CELLS = 2**16


class Span(NamedTuple):
    """Both ends are included. They are floats or arrays of them, so that they can be infinite."""

    low: Any = -math.inf
    high: Any = math.inf


def span_of(expression: Any, spans: Mapping[sympy.Symbol, Span], conditions: Iterable[sympy.Basic] = ()) -> Span:
    """Over the sizes that meet those `conditions` which have no other symbols than the expression."""
    symbols = sizes.symbols_in(expression)
    cells = _cells({symbol: spans.get(symbol, Span()) for symbol in symbols})
    low, high = over_cells(expression, cells)
    is_possible = ~(np.isnan(low) | np.isnan(high))  # a division by zero leaves NaN
    for condition in (each for each in conditions if each.free_symbols <= symbols):
        is_possible = is_possible & (over_cells(condition, cells).high > 0)
    low, high, is_possible = np.broadcast_arrays(low, high, is_possible)
    return Span(low[is_possible].min(), high[is_possible].max()) if is_possible.any() else Span(0, 0)


def _cells(spans: Mapping[sympy.Symbol, Span]) -> dict[sympy.Symbol, Span]:
    """Each symbol's lie along an axis of their own. Those with the fewest sizes get single ones first."""
    cells, room = {}, float(_MOST_CELLS)
    for axis, symbol in enumerate(sorted(spans, key=lambda each: (spans[each].high - spans[each].low, each.name))):
        low, high = spans[symbol]
        count = 1 if math.isinf(high - low) else int(min(high - low + 1, room ** (1 / (len(spans) - axis))))
        if count <= 1:
            cells[symbol] = Span(np.float64(low), np.float64(high))
            continue
        edges = low + np.arange(count + 1) * (high - low + 1) // count
        shape = (count, *[1] * max((each.low.ndim for each in cells.values()), default=0))
        cells[symbol], room = Span(edges[:-1].reshape(shape), edges[1:].reshape(shape) - 1), room / count
    return cells


def over_cells(expression: Any, cells: Mapping[sympy.Symbol, Span]) -> Span:
    """A truth value is 0 or 1. A function that is not known here could give anything."""
    expression = sympy.sympify(expression)
    if expression.is_Symbol:
        return cells[expression]
    if not expression.args:
        number = np.float64(sizes.plain(expression))
        return Span(number, number)
    formula = _FORMULAS.get(type(expression).__name__.removeprefix("OpaqueUnaryFn_"))
    if formula is None:
        return Span(np.float64(-np.inf), np.float64(np.inf))
    with np.errstate(all="ignore"):
        return formula(*(over_cells(argument, cells) for argument in expression.args))


def rising(function: Callable[..., Any]) -> Callable[..., Span]:
    """For a function that never falls as an operand rises."""
    return lambda *operands: Span(*(function(*ends) for ends in zip(*operands)))


def union(*spans: Span) -> Span:
    return Span(functools.reduce(np.fmin, [x.low for x in spans]), functools.reduce(np.fmax, [x.high for x in spans]))


def _at_corners(function: Callable[[Any, Any], Any], a: Span, b: Span) -> Span:
    return union(*(Span(corner, corner) for corner in (function(x, y) for x in a for y in b)))


def multiply(a: Span, b: Span) -> Span:
    return _at_corners(lambda x, y: np.where((x == 0) | (y == 0), 0.0, x) * np.where((x == 0) | (y == 0), 0.0, y), a, b)


def subtract(a: Span, b: Span) -> Span:
    return Span(a.low - b.high, a.high - b.low)


def _divide(a: Span, b: Span) -> Span:
    low, high = _at_corners(np.divide, a, b)
    meets_zero = (b.low <= 0) & (b.high >= 0)
    return Span(np.where(meets_zero, -np.inf, low), np.where(meets_zero, np.inf, high))


def _divide_integers(a: Span, b: Span) -> Span:
    is_zero = (b.low == 0) & (b.high == 0)
    quotient = _divide(a, Span(np.where(b.low == 0, 1, b.low), b.high))
    return Span(*(np.where(is_zero, np.nan, end) for end in quotient))


def _modulo(a: Span, b: Span) -> Span:
    is_in_one_period = (b.low == b.high) & (np.floor(a.low / b.low) == np.floor(a.high / b.low))
    whole = Span(np.minimum(b.low + 1, 0), np.maximum(b.high - 1, 0))
    return Span(*(np.where(is_in_one_period, np.mod(end, b.low), other) for end, other in zip(a, whole)))


def _power(a: Span, b: Span) -> Span:
    nearest_zero = np.clip(0, a.low, a.high)
    return union(_at_corners(np.power, a, b), _at_corners(np.power, Span(nearest_zero, nearest_zero), b))


def _less(a: Span, b: Span) -> Span:
    return Span(1.0 * (a.high < b.low), 1.0 * (a.low < b.high))


def _not(a: Span) -> Span:
    return Span(1.0 * (a.high <= 0), 1.0 * (a.low <= 0))


def _fold(function: Callable[[Span, Span], Span]) -> Callable[..., Span]:
    return lambda *operands: functools.reduce(function, operands)


add, minimum, maximum = (_fold(rising(function)) for function in (np.add, np.minimum, np.maximum))

_FORMULAS: dict[str, Callable[..., Span]] = {
    "Add": add,
    "Mul": _fold(multiply),
    "Abs": lambda a: maximum(a, Span(-a.high, -a.low)),
    "FloatTrueDiv": _divide,
    "IntTrueDiv": _divide_integers,
    "StrictLessThan": _less,
    "StrictGreaterThan": lambda a, b: _less(b, a),
    "LessThan": lambda a, b: _not(_less(b, a)),
    "GreaterThan": lambda a, b: _not(_less(a, b)),
    "Unequality": lambda a, b: maximum(_less(a, b), _less(b, a)),
    "Equality": lambda a, b: _not(maximum(_less(a, b), _less(b, a))),
    "Not": _not,
    "Where": lambda _, a, b: union(a, b),
    "ExprCondPair": lambda a, _: a,
    "Piecewise": union,
    "sqrt": rising(lambda a: np.sqrt(np.maximum(a, 0))),
    "log2": rising(lambda a: np.log2(np.maximum(a, 0))),
    "log": rising(lambda a: np.log(np.maximum(a, 0))),
    "RoundToInt": rising(np.round),
    **dict.fromkeys(("Min", "And"), minimum),
    **dict.fromkeys(("Max", "Or"), maximum),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: rising(np.floor)(_divide_integers(a, b))),
    **dict.fromkeys(("Mod", "PythonMod"), _modulo),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("Identity", "ToFloat"), lambda a: a),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), rising(np.trunc)),
    **dict.fromkeys(("FloorToInt", "floor"), rising(np.floor)),
    **dict.fromkeys(("CeilToInt", "ceiling"), rising(np.ceil)),
}
