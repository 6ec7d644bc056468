"""Divides exactly where the last digit decides a result, and leaves every other division a plain `divide`.

XLA multiplies by the reciprocal of a divisor that is constant or broadcast, which makes 41 / 41 less than 1. So a value
that follows closely on a division remembers how it was made, and an op that rounds or compares it makes it again.
"""

from fxhlo_maps import hlo
from fxhlo_maps.hlo.builder import emit
from fxhlo_maps.hlo.value import Value


def exact_quotient(x: Value, y: Value) -> Value:
    """`x / y`, correctly rounded."""
    return _divide_exactly(settled(x), settled(y))


def settled(x: Value) -> Value:
    """`x`, with the divisions that led to it correctly rounded."""
    remade: dict[Value, Value] = {}

    def remake(value: Value) -> Value:
        if value.recipe and value not in remade:
            name, operands, attributes, _ = value.recipe
            operands = [remake(operand) for operand in operands]
            if name == "divide":
                remade[value] = hlo.with_shape(_divide_exactly(*operands), value.shape)
            else:
                remade[value] = emit(name, operands, value.type, **attributes)
        return remade.get(value, value)

    return remake(x)


def _divide_exactly(x: Value, y: Value) -> Value:
    quotient = x / hlo.select(hlo.is_nan(x), x, y)  # XLA cannot see that this divisor repeats
    quotient.recipe = None
    return quotient
