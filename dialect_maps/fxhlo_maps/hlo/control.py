"""Branches, loops and barriers. Bodies are plain functions, which may use any value around them."""

import functools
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
    scope = current().scope
    if (status := scope.status) is None:
        return _if(predicate, then, otherwise, results)
    then, otherwise = (functools.partial(_checked(body), status) for body in (then, otherwise))
    scope.status, *values = _if(predicate, then, otherwise, [status.type, *results])
    return values


def _if(predicate: Value, then: Body, otherwise: Body, results: Sequence[TensorType]) -> list[Value]:
    def branch(body: Body) -> Region:
        return Region([], lambda: _conformed(body(), results), sees_outside=True)

    return emit_many("if", [predicate], results, [branch(then), branch(otherwise)])


def _checked(body: Body) -> Body:
    """The body, taking and giving the status of the run-time checks before its own values."""

    def run(status: Value, *values: Value) -> list[Value]:
        scope = current().scope
        scope.status = status
        results = body(*values)
        return [scope.status, *results]

    return run


def while_loop(more: Callable[..., Value], step: Body, start: Sequence[Value]) -> list[Value]:
    """Both functions take the carried values as arguments, and `step` gives the next ones."""
    scope = current().scope
    if scope.status is None:
        return _while(more, step, start)

    # A loop's condition can hand out no status, so its body works it out. A failed check ends the loop.
    def advance(_: Value, *carried: Value) -> list[Value]:
        following = _conformed(step(*carried), [value.type for value in start])
        return [more(*following), *following]

    first = more(*start)
    scope.status, _, *values = _while(
        lambda status, going, *_: going & (status == 0), _checked(advance), [scope.status, first, *start]
    )
    return values


def _while(more: Callable[..., Value], step: Body, start: Sequence[Value]) -> list[Value]:
    types = [value.type for value in start]
    test = Region(types, lambda *carried: [more(*carried)], sees_outside=True)
    body = Region(types, lambda *carried: _conformed(step(*carried), types), sees_outside=True)
    return emit_many("while", start, types, [test, body])


def counted_loop(more: Callable[..., Value], step: Body, start: Sequence[Value]) -> list[Value]:
    """A while loop whose functions first take the number of the iteration. Only such a loop may draw random numbers."""

    def advance(index: Value, *carried: Value) -> list[Value]:
        current().scope.iterations += (index,)
        following = step(index, *carried)
        return [index + 1, *following]

    return while_loop(more, advance, [hlo.as_value(0, hlo.INDEX), *start])[1:]


def for_loop(count: Size | Value, step: Body, start: Sequence[Value]) -> list[Value]:
    """`for index in range(count): carried = step(index, *carried)`."""
    if hlo.is_number(count, 0):
        return list(start)
    return counted_loop(lambda index, *_: index < count, step, start)


def barrier(values: Sequence[Value]) -> list[Value]:
    """The same values, which a compiler may neither look through nor fuse with their users."""
    return emit_many("optimization_barrier", values, [value.type for value in values])
