"""Reads the attributes that say which elements an op touches."""

from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir.dialects import stablehlo


class Addresses(NamedTuple):
    """Where in its operand each element of a gather's result, or of a scatter's updates, lies.

    Along an axis, that is the sum of a component of the index and of the element's own position on another axis.
    """

    rank: int  # of the operand
    indexed: list[int]  # the operand's axis for each component
    following: dict[int, int]  # for an axis of the operand, the one whose position is added
    points: list[int]  # the axes that run over the indices
    vector_axis: int  # of the indices, which runs over the components


def addresses(operation: Any) -> Addresses:
    rank = operation.operands[0].type.rank
    if operation.name == "stablehlo.gather":
        its = stablehlo.GatherDimensionNumbers(operation.attributes["dimension_numbers"])
        other, indexed, windows, dropped = (
            operation.result,
            its.start_index_map,
            its.offset_dims,
            its.collapsed_slice_dims,
        )
        batches, index_batches = its.operand_batching_dims, its.start_indices_batching_dims
    else:
        its = stablehlo.ScatterDimensionNumbers(operation.attributes["scatter_dimension_numbers"])
        other, indexed = operation.operands[-1], its.scattered_dims_to_operand_dims
        windows, dropped = its.update_window_dims, its.inserted_window_dims
        batches, index_batches = its.input_batching_dims, its.scatter_indices_batching_dims
    points = [axis for axis in range(other.type.rank) if axis not in windows]
    following = dict(zip((axis for axis in range(rank) if axis not in dropped + batches), windows))
    following |= {axis: points[at - (at > its.index_vector_dim)] for axis, at in zip(batches, index_batches)}
    return Addresses(rank, indexed, following, points, its.index_vector_dim)


class Windows(NamedTuple):
    """Each field has an entry for each axis that the windows move along."""

    lengths: list[int]
    strides: list[int]
    gaps: list[int]  # from one element of a window to the next
    spreads: list[int]  # from one element of the operand to the next
    low: list[int]
    high: list[int]


def windows(operation: Any) -> Windows:
    """Of a `reduce_window` or a `convolution`."""
    given = operation.attributes
    if operation.name == "stablehlo.convolution":
        axes = stablehlo.ConvDimensionNumbers(given["dimension_numbers"]).kernel_spatial_dimensions
        lengths, names = [operation.operands[1].type.shape[axis] for axis in axes], ("rhs_dilation", "lhs_dilation")
    else:
        lengths, names = [*given["window_dimensions"]], ("window_dilations", "base_dilations")
    strides, gaps, spreads = ([*given[x]] if x in given else [1] * len(lengths) for x in ("window_strides", *names))
    padding = np.asarray(given["padding"]) if "padding" in given else np.zeros((len(lengths), 2), int)
    return Windows(lengths, strides, gaps, spreads, *padding.T.tolist())
