"""Lets a dynamic module be refined for an empty argument.

A gather's window of one element may not be larger than its axis, even where there is no index to read at.
"""

from typing import Any

from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms import editing
from fxhlo.transforms.modules import operations_in
from fxhlo_maps import hlo


def pad_gathered_axes(module: Any) -> None:
    """Each dynamic axis that is indexed gets one more element, which no valid index reaches."""
    with editing.editing(module):
        for operation in operations_in(module.operation):
            if operation.name in editing.op_names("gather dynamic_gather"):
                numbers = stablehlo.GatherDimensionNumbers(operation.attributes["dimension_numbers"])
                kind = operation.operands[0].type
                extra = [
                    int(kind.is_dynamic_dim(axis) and axis in numbers.collapsed_slice_dims) for axis in range(kind.rank)
                ]
                if any(extra):
                    with editing.before(operation):
                        operation.operands[0] = hlo.pad(
                            editing.value(operation.operands[0]), 0, [0] * kind.rank, extra
                        ).handle
