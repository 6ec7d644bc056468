"""Takes out the ops that hold others: loops of a known length, branches and barriers."""

from typing import Any

from fxhlo.transforms import checks, editing, large_constants
from fxhlo.transforms.folding import arrays
from fxhlo.transforms.folding.evaluation import known
from fxhlo.transforms.legalizing.table import rewrite
from fxhlo.transforms.modules import operations_in
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.hlo.builder import current

_MOST_OPS = 100_000  # that one loop is unrolled to


def _copy(operation: Any) -> Any:
    return operation.clone(current().scope.end).operation


@rewrite("while", hlo.DTYPES)
def unroll(loop: Any, *start: Value) -> list[Value] | None:
    inner, carried = operations_in(loop), [*loop.operands]
    if any("has_side_effect" in each.attributes for each in inner):
        return None
    for _ in range(_MOST_OPS // len(inner)):
        copy = _copy(loop)
        goes_on = known(*editing.move_body(copy.regions[0], carried, copy))
        carried = editing.move_body(copy.regions[1], carried, copy) if goes_on else carried
        copy.erase()
        if not goes_on:
            return None if goes_on is None else [*map(editing.value, carried)]
        counters = [None if each.type.rank else known(each) for each in carried]
        carried = [each if n is None else arrays.constant(n).handle for each, n in zip(carried, counters)]
    return None


@rewrite("if", hlo.DTYPES)
def run_both_sides(branch: Any, condition: Value) -> list[Value] | None:
    """Unless the side that is not taken might never end, or call the consumer's own code."""
    calls = [each for each in operations_in(branch, "stablehlo.custom_call") if not large_constants.name_of(each)]
    if calls or operations_in(branch, "stablehlo.while") or not all(x.type.has_static_shape for x in branch.results):
        return None
    copy = _copy(branch)
    for division in (*operations_in(copy, "stablehlo.divide"), *operations_in(copy, "stablehlo.remainder")):
        with editing.before(division):
            safe = checks.safe_division(division, *map(editing.value, division.operands))
        if safe:
            editing.replace(division, [safe[0].handle])
    sides = [editing.move_body(region, [], copy) for region in copy.regions]
    copy.erase()
    current().location = branch.location
    return [hlo.select(condition, *map(editing.value, pair)) for pair in zip(*sides)]


@rewrite("optimization_barrier", hlo.DTYPES)
def drop_barrier(barrier: Any, *operands: Value) -> list[Value]:
    return [*operands]
