"""From expressions over sizes to values, and the conditions that they must meet.

A symbol stands for one of three things:

- a size that follows from the arguments' shapes, bound to a function that reads it;
- another expression;
- data, such as the result of `.item()`, bound to a value.

XLA needs every shape before it compiles, and refinement folds only integer arithmetic on constants. So whatever else a
shape depends on becomes a scalar argument of `@main`, which the runtime fixes as it fixes the shapes.
"""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch

from fxhlo_maps import hlo
from fxhlo_maps.adapters import is_unbacked
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import Guard, current, emit
from fxhlo_maps.hlo.dtypes import TensorType
from fxhlo_maps.hlo.sizes import Condition, Size
from fxhlo_maps.hlo.value import Value

SIZE_TYPE = TensorType((), torch.int64)


def define(symbol: sympy.Symbol, meaning: "Value | Size | Callable[[], Value]") -> None:
    builder = current()
    builder.scope.symbols[symbol] = meaning
    if isinstance(meaning, Value) and builder.scope is builder.top:
        builder.measured[symbol] = meaning


def define_from_argument(size: sizes.Linear, argument: Value, axis: int | None) -> None:
    """Solve for a symbol, given that this axis of an argument has this size, or with no axis that its value does."""

    def solved() -> Value:
        total = argument
        if axis is not None:
            total = emit("get_dimension_size", [argument], TensorType((), torch.int32), dimension=f"{axis} : i64")
        total = total.to(torch.int64) - size.offset if size.offset else total.to(torch.int64)
        return total if size.scale == 1 else total / size.scale

    define(size.symbol, solved() if axis is None else solved)


def is_defined(size: object) -> bool:
    return all(symbol in current().scope.symbols for symbol in sizes.symbols_in(size))


def resolved(expression: Any) -> Any:
    """The expression without the symbols that only stand for other expressions."""
    meanings = {symbol: current().scope.symbols.get(symbol) for symbol in sizes.symbols_in(expression)}
    aliases = {
        symbol: sympy.sympify(resolved(meaning))
        for symbol, meaning in meanings.items()
        if isinstance(meaning, int | sympy.Basic)
    }
    return sizes.plain(expression.xreplace(aliases)) if aliases else expression


def traced_as_one(size: Size) -> bool:
    """Whether a size was 1 in the example. One such as `min(n, 1)` is symbolic, and broadcasts all the same."""
    return sizes.substituted(size, current().examples) == 1


def depends_on_data(*expressions: object) -> bool:
    symbols = sizes.symbols_in(*map(resolved, expressions))
    return any(isinstance(current().scope.symbols.get(symbol), Value) for symbol in symbols)


def measured_size(count: Value) -> Size:
    """A size that the module works out from data, such as the number of true elements."""
    builder = current()
    builder.fresh_symbols += 1
    symbol = sympy.Symbol(f"count{builder.fresh_symbols}", integer=True, nonnegative=True)
    define(symbol, count.to(torch.int64))
    return symbol


def require(condition: Condition, reason: str) -> None:
    """Refuse now what can never meet this condition on sizes, and at each call what does not meet it then."""
    condition = sizes.plain(resolved(condition))
    if condition is False:
        raise UnsupportedError(reason)
    if condition is not True:
        builder, is_data = current(), depends_on_data(condition)
        # A guard holds for a whole call, and a branch on a size that comes from data is there to avoid some sizes.
        is_avoidable = builder.scope is not builder.top and (is_data or any(map(is_unbacked, condition.free_symbols)))
        if condition not in builder.guards and not is_avoidable:
            placed = " at ".join(filter(None, (builder.worded(reason), builder.site.brief_source)))
            builder.guards[condition] = Guard(condition, placed)
        if is_avoidable or is_data:
            hlo.check(lambda: evaluate(condition), reason)


def require_at_least(size: Size, least: int, reason: str) -> None:
    """Sympy takes a dynamic size to be positive, and would settle this comparison without a look at 0."""
    size = sizes.plain(resolved(size))
    require(sympy.Ge(size, least, evaluate=False) if sizes.is_symbolic(size) else size >= least, reason)


def size_vector(shape: Sequence[Size]) -> Value:
    """The operand that gives a dynamic op its sizes."""
    shape = tuple(map(sizes.plain, shape))
    if sizes.is_static(shape):
        return hlo.constant(shape, torch.int64)
    made = current().scope.made
    if shape not in made:
        made[shape] = hlo.concatenate([_size_entry(resolved(size)) for size in shape], 0)
    return made[shape]


def _size_entry(size: Size) -> Value:
    return hlo.constant([size], torch.int64) if isinstance(size, int) else hlo.reshape(_foldable(size), [1])


def evaluate(expression: sympy.Basic) -> Value:
    """The number or truth value of an expression, as a 0-d int64, float64 or bool."""
    expression = sympy.sympify(resolved(expression))
    if expression.is_Symbol:
        meaning = _meaning(expression)
        return meaning if isinstance(meaning, Value) else meaning()
    if not expression.args:
        number = sizes.plain(expression)
        dtype = {bool: torch.bool, int: torch.int64}.get(type(number), torch.float64)
        return hlo.as_value(float(number) if dtype == torch.float64 else number, dtype)
    name = type(expression).__name__.removeprefix("OpaqueUnaryFn_")
    if name == "Piecewise":
        *cases, (otherwise, _) = expression.args
        result = evaluate(otherwise)
        for then, condition in reversed(cases):
            result = hlo.select(evaluate(condition), *_promoted([evaluate(then), result]))
        return result
    operands = [evaluate(argument) for argument in expression.args]
    if name == "Where":
        return hlo.select(operands[0], *_promoted(operands[1:]))
    formula = _INTEGER_FORMULAS.get(name) or _OTHER_FORMULAS.get(name)
    if formula is None:
        raise UnsupportedError(f"the size expression {expression} uses {name}, which has no lowering")
    return formula(*_promoted(operands))


def _meaning(symbol: sympy.Symbol) -> Any:
    if symbol not in current().scope.symbols:
        raise UnsupportedError(f"the size {symbol} cannot be worked out from the program's inputs")
    return current().scope.symbols[symbol]


def _promoted(operands: list[Value]) -> list[Value]:
    dtype = functools.reduce(torch.promote_types, [operand.dtype for operand in operands])
    return [operand.to(dtype) for operand in operands]


def _foldable(size: sympy.Expr) -> Value:
    """A size, in ops that refinement can fold."""
    if size.is_Integer:
        return hlo.as_value(size, torch.int64)
    if size.is_Symbol and not isinstance(meaning := _meaning(size), Value):
        return meaning()
    name = type(size).__name__
    if name in _INTEGER_FORMULAS and all(argument.is_integer for argument in size.args):
        return _INTEGER_FORMULAS[name](*map(_foldable, size.args))
    if name in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
        return functools.reduce(hlo.multiply, [_foldable(size.args[0])] * int(size.args[1]))
    if name in _ROUNDED_RATIOS and (ratio := _as_ratio(size.args[0])):
        return _ROUNDED_RATIOS[name](*(_foldable(sympy.sympify(part)) for part in ratio))
    return size_argument(size)


def size_argument(size: sympy.Expr) -> Value:
    """The argument of `@main` that holds this size."""
    builder = current()
    for symbol in size.free_symbols:
        meaning = builder.scope.symbols.get(symbol)
        if isinstance(meaning, Value) and builder.measured.get(symbol) is not meaning:
            raise UnsupportedError("a shape depends on data inside a branch or a loop, or in a composite")
    if size not in builder.size_arguments:
        builder.size_arguments[size] = builder.argument(SIZE_TYPE)
    return builder.size_arguments[size]


def _as_ratio(number: sympy.Expr) -> tuple[Size, Size] | None:
    """A float as a ratio of integers, where rounding either gives the same integer."""
    name = type(number).__name__
    if name == "IntTrueDiv":
        return number.args
    if name == "ToFloat" or number.is_integer:
        return (number.args[0] if name == "ToFloat" else number), 1
    if name == "Mul" and number.args[0].is_Number and len(number.args) == 2:
        factor, (rest,) = Fraction(float(number.args[0])), number.args[1:]
        # A factor with few bits, such as 1.5, multiplies exactly. One such as 0.7 does not.
        if factor.denominator <= 2**16 and type(rest).__name__ == "ToFloat":
            return factor.numerator * rest.args[0], factor.denominator
    return None


def _modulo(a: Value, b: Value) -> Value:
    return hlo.remainder(hlo.remainder(a, b) + b, b)


def _floor_divide(a: Value, b: Value) -> Value:
    return (a - _modulo(a, b)) / b


def _fold(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *operands: functools.reduce(function, operands)


def _float(x: Value) -> Value:
    return x.to(torch.float64)


def _truncate(x: Value) -> Value:
    return hlo.select(x < 0, hlo.ceil(x), hlo.floor(x))


_INTEGER_FORMULAS: dict[str, Callable[..., Value]] = {
    "Add": _fold(lambda a, b: a + b),
    "Mul": _fold(lambda a, b: a * b),
    "Max": _fold(lambda a, b: hlo.maximum(a, b)),
    "Min": _fold(lambda a, b: hlo.minimum(a, b)),
    "Abs": lambda a: hlo.maximum(a, 0 - a),
    "Identity": lambda a: a,
    "FloorDiv": _floor_divide,
    "CleanDiv": lambda a, b: a / b,
    "Mod": _modulo,
    "PythonMod": _modulo,
}
_ROUNDED_RATIOS: dict[str, Callable[[Value, Value], Value]] = {
    "TruncToInt": lambda a, b: a / b,
    "FloorToInt": _floor_divide,
    "CeilToInt": lambda a, b: 0 - _floor_divide(0 - a, b),
}
_OTHER_FORMULAS: dict[str, Callable[..., Value]] = {
    "Equality": lambda a, b: a == b,
    "Unequality": lambda a, b: a != b,
    "LessThan": lambda a, b: a <= b,
    "StrictLessThan": lambda a, b: a < b,
    "GreaterThan": lambda a, b: a >= b,
    "StrictGreaterThan": lambda a, b: a > b,
    "And": _fold(lambda a, b: a & b),
    "Or": _fold(lambda a, b: a | b),
    "Not": lambda a: ~a,
    "BitwiseFn_bitwise_and": lambda a, b: a & b,
    "BitwiseFn_bitwise_or": lambda a, b: a | b,
    "BitwiseFn_bitwise_xor": lambda a, b: a ^ b,
    "ToFloat": _float,
    "IntTrueDiv": lambda a, b: _float(a) / _float(b),
    "FloatTrueDiv": lambda a, b: _float(a) / _float(b),
    "Pow": lambda a, b: hlo.power(a, b),
    "PowByNatural": lambda a, b: hlo.power(a, b),
    "FloatPow": lambda a, b: hlo.power(_float(a), _float(b)),
    "TruncToFloat": _truncate,
    "TruncToInt": lambda a: a.to(torch.int64),
    "FloorToInt": lambda a: hlo.floor(_float(a)).to(torch.int64),
    "CeilToInt": lambda a: hlo.ceil(_float(a)).to(torch.int64),
    "RoundToInt": lambda a: hlo.round_half_even(_float(a)).to(torch.int64),
    "RoundDecimal": lambda a, n: hlo.round_half_even(_float(a) * (unit := hlo.power(10.0, _float(n)))) / unit,
    "log2": lambda a: hlo.log2(_float(a)),
    **{
        name: lambda a, name=name: getattr(hlo, name)(_float(a))
        for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh", "sinh", "cosh", "asin", "acos", "atan")
    },
}
