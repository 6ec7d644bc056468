"""Sizes: ints, or sympy expressions over the program's symbols.

They are never `SymInt`, whose comparisons add guards. `==` on sizes asks whether two are the same expression, so it is
always safe, and `<` raises where the answer depends on the call. This is the one file that names torch's private sympy
functions.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import sympy

from fxhlo_maps.adapters import size_functions as functions

Size: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Size, ...]
Condition: TypeAlias = bool | sympy.Basic

# The classes that may appear in an expression, by name, for code that rebuilds one from data.
TORCH_FUNCTIONS = {
    name: member
    for name, member in vars(functions).items()
    if isinstance(member, type) and issubclass(member, sympy.Basic) and member.__module__ == functions.__name__
}


def plain(expression: Any) -> Any:
    """The Python number or bool that an expression is equal to, or the expression if it has symbols."""
    if not isinstance(expression, sympy.Basic):
        return expression
    if expression.is_Integer:
        return int(expression)
    if expression is sympy.true or expression is sympy.false:
        return bool(expression)
    return float(expression) if expression.is_Float else expression


def is_symbolic(size: object) -> bool:
    return isinstance(size, sympy.Basic)


def is_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def symbols_in(*sizes: object) -> set[sympy.Symbol]:
    return {symbol for size in sizes if isinstance(size, sympy.Basic) for symbol in size.free_symbols}


def known(condition: Condition) -> bool:
    """Whether a condition holds on every call. False means "not known", not "never"."""
    return condition is True or condition is sympy.true


def product(sizes: Iterable[Size]) -> Size:
    return plain(math.prod(sizes))


def equal(a: Size, b: Size) -> Condition:
    return a == b or (not is_static((a, b)) and plain(sympy.Eq(a, b)))


def unequal(a: Size, b: Size) -> Condition:
    return a != b if is_static((a, b)) else plain(sympy.Ne(a, b))


def floor_divide(a: Size, b: Size) -> Size:
    return a // b if is_static((a, b)) else plain(functions.FloorDiv(sympy.sympify(a), sympy.sympify(b)))


def ceil_divide(a: Size, b: Size) -> Size:
    """For a positive divisor."""
    return floor_divide(a + b - 1, b)


def modulo(a: Size, b: Size) -> Size:
    """With the divisor's sign, as in Python."""
    return a % b if is_static((a, b)) else plain(functions.PythonMod(a, b))


def minimum(a: Size, b: Size) -> Size:
    return min(a, b) if is_static((a, b)) else _extreme(functions.Min, a, b)


def maximum(a: Size, b: Size) -> Size:
    return max(a, b) if is_static((a, b)) else _extreme(functions.Max, a, b)


@functools.lru_cache(4096)
def _extreme(function: Any, a: Size, b: Size) -> Size:
    return plain(function(a, b))


def from_end(position: Size, length: Size) -> Size:
    """Count a negative position from the end."""
    if known(position >= 0):
        return position
    if known(position < 0):
        return plain(position + length)
    return plain(position + length * minimum(maximum(-position, 0), 1))


class Linear(NamedTuple):
    symbol: sympy.Symbol
    scale: int
    offset: int


def as_linear(size: object) -> Linear | None:
    """A size as `scale * symbol + offset`, the only form from which a symbol is read."""
    if not isinstance(size, sympy.Expr):
        return None
    offset, term = size.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    return Linear(symbol, int(scale), int(offset)) if symbol.is_Symbol and scale.is_Integer else None


def substituted(size: Any, values: Mapping[sympy.Symbol, Any]) -> Any:
    """A size or a condition with values, or other symbols, put in for some of its symbols."""
    if not isinstance(size, sympy.Basic):
        return size
    return plain(size.xreplace({symbol: sympy.sympify(values[symbol]) for symbol in size.free_symbols & values.keys()}))
