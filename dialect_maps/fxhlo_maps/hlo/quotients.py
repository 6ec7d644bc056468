"""Divides exactly where the last digit decides a result, and leaves every other division a plain `divide`.

XLA multiplies by the reciprocal of a divisor that is constant or broadcast, which makes 41 / 41 less than 1. So an op
that rounds or compares a value first hides the divisors that led to it. They are changed in place, because a second,
exact quotient would not equal the first: `q == q.max()` could be false everywhere.
"""

from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir

from fxhlo_maps.hlo.builder import current
from fxhlo_maps.hlo.value import Value

# These add their terms in another order than eager, so the last digit is lost anyway.
_SUMS = {f"stablehlo.{name}" for name in ("dot_general", "convolution", "fft", "cholesky", "triangular_solve")}


def settled(x: Value) -> Value:
    """`x`, with the divisions that led to it correctly rounded."""
    seen, pending = current().scope.settled, [x.handle] if x.dtype.is_floating_point else []
    while pending:
        handle = pending.pop()
        if handle in seen:
            continue
        seen.add(handle)
        producer = handle.owner
        if isinstance(producer, ir.Block) or producer.name in _SUMS:
            continue
        if producer.name == "stablehlo.divide":
            _hide_divisor(producer)
        pending += [each for each in _sources(producer) if isinstance(each.type.element_type, ir.FloatType)]
    return x


def _sources(operation: Any) -> Iterator[Any]:
    yield from operation.operands
    for region in operation.regions:
        yield from region.blocks[0].operations[-1].operands


def _hide_divisor(division: Any) -> None:
    """Divide by `x if isnan(x) else y`, which gives the same and is neither constant nor broadcast."""
    builder, (x, y) = current(), division.operands
    mask = ir.RankedTensorType.get(x.type.shape, ir.IntegerType.get_signless(1))
    unequal = {"comparison_direction": builder.attribute("#stablehlo<comparison_direction NE>")}
    with ir.InsertionPoint(division), division.location:
        is_nan = ir.Operation.create("stablehlo.compare", [mask], [x, x], unequal).result
        division.operands[1] = ir.Operation.create("stablehlo.select", [y.type], [is_nan, x, y]).result
