"""Which axes of a value run along the rows and the columns of a large matrix, such as attention's scores."""

import math
from typing import Any, Literal

from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms.elementwise import ELEMENTWISE

Role = Literal["row", "column"]
# An axis may hold the rows several times over, as it does for query heads that are stacked.
Roles = frozenset[tuple[int, Role]]


def reshaped(roles: Roles, old: list[int], new: list[int]) -> Roles | None:
    """Each role goes to the axis that has the same stride."""
    axes = {math.prod(new[axis + 1 :]): axis for axis in range(len(new)) if new[axis] > 1}
    strides = {math.prod(old[axis + 1 :]): role for axis, role in roles}
    return (
        frozenset((axes[stride], role) for stride, role in strides.items()) if strides.keys() <= axes.keys() else None
    )


def product_axes(op: Any) -> list[tuple[int | None, int | None, int | None]]:
    """For each index of a `dot_general`: its axis in the left operand, in the right one and in the result."""
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    batch = list(zip(numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions))
    summed = list(zip(numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions))
    left, right = (
        [axis for axis in range(x.type.rank) if axis not in [pair[side] for pair in batch + summed]]
        for side, x in enumerate(op.operands)
    )
    kept = [*batch, *((axis, None) for axis in left), *((None, axis) for axis in right)]
    return [(*pair, axis) for axis, pair in enumerate(kept)] + [(*pair, None) for pair in summed]


def _indices(op: Any) -> list[tuple[int | None, ...]] | None:
    """Likewise for any op of one result that only moves, maps or folds elements."""
    rank = op.results[0].type.rank
    if op.name in ELEMENTWISE:
        return [(*(axis if x.type.rank else None for x in op.operands), axis) for axis in range(rank)]
    if op.name == "stablehlo.dot_general":
        return list(product_axes(op))
    if op.name == "stablehlo.transpose":
        return [(source, axis) for axis, source in enumerate(op.attributes["permutation"])]
    if op.name == "stablehlo.broadcast_in_dim":
        pairs = enumerate(op.attributes["broadcast_dimensions"])
        sources = {axis: source for source, axis in pairs if op.operands[0].type.shape[source] > 1}
        return [(sources.get(axis), axis) for axis in range(rank)]
    if op.name == "stablehlo.reduce" and len(op.results) == 1:
        kept = [axis for axis in range(op.operands[0].type.rank) if axis not in op.attributes["dimensions"]]
        return [(axis, None, kept.index(axis) if axis in kept else None) for axis in range(op.operands[0].type.rank)]
    return None


def spread(op: Any, position: int, roles: Roles) -> list[Roles] | None:
    """The roles in each operand and then in the result, given those in one of these. None for any other op."""
    if len(op.results) != 1:
        return None
    if op.name == "stablehlo.reshape":
        shapes = [op.operands[0].type.shape, op.result.type.shape]
        other = reshaped(roles, shapes[position], shapes[1 - position % 2])
        return None if other is None else [roles, other][:: -1 if position else 1]
    if (indices := _indices(op)) is None:
        return None
    chosen = [(index, role) for index in indices for axis, role in roles if index[position] == axis]
    return [
        frozenset((axis, role) for index, role in chosen if (axis := index[at]) is not None)
        for at in range(len(op.operands) + 1)
    ]


def axis_of(roles: Roles, wanted: Role) -> int | None:
    return next((axis for axis, role in roles if role == wanted), None)
