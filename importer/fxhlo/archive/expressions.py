"""Sizes and guards as JSON: a number, the name of a size, or `[function, argument, ...]`. No text is evaluated."""

import math
from typing import Any

import sympy

from fxhlo.signature import size_symbol
from fxhlo_maps.errors import ArchiveError
from fxhlo_maps.hlo import sizes

_SYMPY = "Add Mul Pow Abs Max Min Mod floor ceiling Piecewise And Or Not Equality Unequality"
_SYMPY += " LessThan StrictLessThan GreaterThan StrictGreaterThan"
# Torch has its own Max, Min and Mod, which are the ones that programs hold.
_FUNCTIONS = {
    f"sympy.{name}" if name in sizes.TORCH_FUNCTIONS else name: getattr(sympy, name) for name in _SYMPY.split()
}
_FUNCTIONS |= {name: function for name, function in sizes.TORCH_FUNCTIONS.items() if name != "LShift"}
_FUNCTIONS["Case"] = sympy.functions.elementary.piecewise.ExprCondPair
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
# The most terms that an expression may have, where `x**3` counts as three `x`. This keeps evaluating it cheap.
MOST_TERMS = 4096


def encode(expression: Any) -> Any:
    expression = sizes.plain(expression)
    if not sizes.is_symbolic(expression):
        return expression
    if expression.is_Symbol:
        return expression.name
    if expression.is_Rational:
        return ["Rational", int(expression.p), int(expression.q)]
    if type(expression) not in _NAMES:
        raise ArchiveError(f"the format has no place for the size expression {expression}")
    return [_NAMES[type(expression)], *map(encode, expression.args)]


def decode(data: Any) -> Any:
    if _terms(data) > MOST_TERMS:
        raise ValueError(f"a size expression has more than {MOST_TERMS} terms")
    return sizes.plain(_decoded(data))


def _terms(data: Any) -> float:
    if not isinstance(data, list):
        return 1
    if data[0] == "Pow":  # torch's own powers saturate
        _, base, exponent = data
        return _terms(base) * max(abs(exponent), 1) if isinstance(exponent, int) else _terms_of_root(base, exponent)
    return 1 + sum(map(_terms, data[1:]))


def _terms_of_root(base: Any, exponent: Any) -> float:
    is_root = isinstance(exponent, list) and exponent[0] == "Rational" and abs(exponent[1]) <= exponent[2]
    return _terms(base) + 1 if is_root else math.inf


def _decoded(data: Any) -> sympy.Basic:
    if isinstance(data, str):
        return size_symbol(data)
    if isinstance(data, bool):
        return sympy.true if data else sympy.false
    if isinstance(data, int) and abs(data) <= 2**64:
        return sympy.Integer(data)
    if isinstance(data, float):
        return sympy.Float(data)
    if not isinstance(data, list) or data[0] not in (*_FUNCTIONS, "Rational"):
        raise ValueError(f"{str(data)[:60]} is not a size expression")
    name, arguments = data[0], [_decoded(each) for each in data[1:]]
    if name == "Rational":
        return sympy.Rational(*arguments)
    # What was saved is simplified already, and simplifying a made-up expression could take for ever.
    return _FUNCTIONS[name](*arguments, **({} if name == "Case" else {"evaluate": False}))
