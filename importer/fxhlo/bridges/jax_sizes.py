"""A program's sizes and guards, in the symbolic dimensions of `jax.export`."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import sympy

from fxhlo.signature import Signature, Slot
from fxhlo_maps.errors import InputError, UnsupportedError
from fxhlo_maps.hlo import sizes

Dimensions = Mapping[sympy.Symbol, Any]

# By the name of the sympy class. JAX's dimensions overload Python's operators.
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": jax.core.min_dim,
    "Max": jax.core.max_dim,
}
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def evaluated(size: Any, values: Dimensions) -> Any:
    if not sizes.is_symbolic(size := sizes.plain(size)):
        return size
    if not any(map(jax.export.is_symbolic_dim, (values[symbol] for symbol in size.free_symbols))):
        return sizes.substituted(size, values)
    if size.is_Symbol:
        return values[size]
    if type(size).__name__ not in _OPERATORS or not size.is_integer:
        raise UnsupportedError(f"JAX has no symbolic form of the size {size}; export with fixed shapes")
    return functools.reduce(_OPERATORS[type(size).__name__], (evaluated(part, values) for part in size.args))


def solve(signature: Signature, given: Sequence[tuple[Slot, Sequence[Any]]]) -> Dimensions:
    """The value of every named size, from each input's shape, or for an int from its value as a shape of one axis."""
    axes = [
        (size, actual, slot)
        for slot, shape in given
        for size, actual in zip(slot.sizes if slot.number is None else [slot.number], shape)
    ]
    values: dict[sympy.Symbol, Any] = {}
    for size, actual, _ in sorted(axes, key=lambda each: not isinstance(each[0], sympy.Symbol)):
        if linear := sizes.as_linear(size):
            values.setdefault(linear.symbol, (actual - linear.offset) // linear.scale)
    for size, actual, slot in axes:
        if evaluated(size, values) != actual:
            raise InputError(f"{slot.name}: expected the shape {list(slot.shape)}, but {actual} is not {size}")

    conditions = [guard.condition for guard in signature.guards]
    for symbol in values:
        low, high = signature.ranges.get(symbol.name, (None, None))
        conditions += [] if low is None else [symbol >= low]
        conditions += [] if high is None else [symbol <= high]
    for condition in conditions:
        if not _is_certain(condition, values):
            named = ", ".join(f"{symbol} = {values[symbol]}" for symbol in sorted(sizes.symbols_in(condition), key=str))
            raise InputError(
                f"the program needs {condition}, which JAX cannot prove for {named}; "
                "state it in the `constraints` of jax.export.symbolic_shape"
            )
    return values


def _is_certain(condition: Any, values: Dimensions) -> bool:
    if not any(jax.export.is_symbolic_dim(values[symbol]) for symbol in sizes.symbols_in(condition)):
        return sizes.known(sizes.substituted(condition, values))
    if isinstance(condition, sympy.And | sympy.Or):
        return (all if isinstance(condition, sympy.And) else any)(_is_certain(part, values) for part in condition.args)
    if not condition.is_Relational:
        return False
    # JAX's `!=` is also true of two dimensions that merely might differ.
    if condition.rel_op == "!=":
        return any(_is_certain(order(*condition.args, evaluate=False), values) for order in (sympy.Lt, sympy.Gt))
    left, right = (evaluated(side, values) for side in condition.args)
    try:
        return bool(_ORDERINGS.get(condition.rel_op, operator.eq)(left, right))
    except jax.errors.InconclusiveDimensionOperation:
        return False
