"""Branches, loops and barriers. Bodies are plain functions, which may use any value around them."""

from collections.abc import Callable, Sequence

from fxhlo_maps import hlo
from fxhlo_maps.hlo.builder import Region, current, emit_many
from fxhlo_maps.hlo.dtypes import TensorType
from fxhlo_maps.hlo.sizes import Size
from fxhlo_maps.hlo.value import Value

Body = Callable[..., Sequence[Value]]


def _conformed(values: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
    if [value.dtype for value in values] != [kind.dtype for kind in types]:
        raise TypeError(f"a region gave {list(values)} where {list(map(str, types))} is needed")
    return [hlo.with_shape(value, kind.shape) for value, kind in zip(values, types)]


def cond(predicate: Value, then: Body, otherwise: Body, results: Sequence[TensorType]) -> list[Value]:
    def branch(body: Body) -> Region:
        return Region([], lambda: _conformed(body(), results), sees_outside=True)

    return emit_many("if", [predicate], results, [branch(then), branch(otherwise)])


def while_loop(more: Callable[..., Value], step: Body, start: Sequence[Value]) -> list[Value]:
    """Both functions take the carried values as arguments, and `step` gives the next ones."""
    types = [value.type for value in start]
    test = Region(types, lambda *carried: [more(*carried)], sees_outside=True)
    body = Region(types, lambda *carried: _conformed(step(*carried), types), sees_outside=True)
    return emit_many("while", start, types, [test, body])


def counted_loop(more: Callable[..., Value], step: Body, start: Sequence[Value]) -> list[Value]:
    """A while loop whose functions first take the number of the iteration. Only such a loop may draw random numbers."""

    def test(index: Value, *carried: Value) -> Value:
        current().scope.iterations += (index,)
        return more(index, *carried)

    def advance(index: Value, *carried: Value) -> list[Value]:
        current().scope.iterations += (index,)
        following = step(index, *carried)
        return [index + 1, *following]

    return while_loop(test, advance, [hlo.as_value(0, hlo.INDEX), *start])[1:]


def for_loop(count: Size | Value, step: Body, start: Sequence[Value]) -> list[Value]:
    """`for index in range(count): carried = step(index, *carried)`."""
    if hlo.is_number(count, 0):
        return list(start)
    return counted_loop(lambda index, *_: index < count, step, start)


def barrier(values: Sequence[Value]) -> list[Value]:
    """The same values, which a compiler may neither look through nor fuse with their users."""
    return emit_many("optimization_barrier", values, [value.type for value in values])
