"""Convolution, matrix products, linear systems and Fourier transforms."""

import functools
import math
from typing import Any

import numpy as np
import torch
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms import editing, expansions, geometry
from fxhlo.transforms.legalizing.shapes import grouped
from fxhlo.transforms.legalizing.table import COMPLEX, FLOAT, NUMBER, pieces, rewrite
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.hlo.builder import emit

rewrite("convolution dot_general", hlo.DTYPES)(expansions.empty_product)


@rewrite("convolution", NUMBER)
def convolution(operation: Any, x: Value, kernel: Value) -> Value | None:
    """A matrix product with the patches. If those would be large, with a few rows of the kernel at a time."""
    given, windows = operation.attributes, geometry.windows(operation)
    its, result = stablehlo.ConvDimensionNumbers(given["dimension_numbers"]), editing.value(operation.result)
    if not windows.lengths or ("window_reversal" in given and any(given["window_reversal"])):
        return None
    x = hlo.transpose(x, [its.input_batch_dimension, *its.input_spatial_dimensions, its.input_feature_dimension])
    x = hlo.pad(x, 0, [0, *windows.low, 0], [0, *windows.high, 0], [0, *(n - 1 for n in windows.spreads), 0])
    taps = reversed(its.kernel_spatial_dimensions)
    kernel = hlo.transpose(kernel, [its.kernel_output_feature_dimension, *taps, its.kernel_input_feature_dimension])
    order = [its.output_batch_dimension, *its.output_spatial_dimensions, its.output_feature_dimension]
    shape, totals = [result.shape[axis] for axis in order], []
    each_row = math.prod([x.shape[0], x.shape[-1], *shape[1:-1], *windows.lengths[1:]])
    for start, count in pieces(windows.lengths[0], each_row):
        patches = hlo.slice_axis(x, 1, start * windows.gaps[0], x.shape[1] - start * windows.gaps[0])
        for axis, window in enumerate(zip([count, *windows.lengths[1:]], windows.strides, windows.gaps), 1):
            patches = _patches(patches, axis, shape[axis], *window)
        totals.append(_mixed(operation, patches, hlo.slice_axis(kernel, kernel.rank - 2, start, count)))
    total = hlo.reshape(functools.reduce(hlo.add, totals).to(result.dtype), shape)
    return hlo.transpose(total, np.argsort(order).tolist())


def _patches(x: Value, axis: int, count: int, length: int, stride: int, gap: int) -> Value:
    """The elements of each window along one axis join the last axis, as its slowest part."""
    last = x.rank - 1
    if length <= count:
        return hlo.concatenate([hlo.slice_axis(x, axis, tap * gap, count, stride) for tap in range(length)], last)
    shape = (*hlo.replaced(x.shape[:-1], axis, 1), length * x.shape[-1])
    windows = (hlo.slice_axis(x, axis, at * stride, length, gap) for at in range(count))
    return hlo.concatenate([hlo.reshape(hlo.move_axis(each, axis, last - 1), shape) for each in windows], axis)


def _mixed(operation: Any, patches: Value, kernel: Value) -> Value:
    """`[pixels, groups, outputs of each]`, or without groups `[pixels, outputs]`."""
    features, batches = (operation.attributes[f"{kind}_group_count"].value for kind in ("feature", "batch"))
    groups, terms = features * batches, math.prod(kernel.shape[1:])
    pixels, inputs, outputs = patches.numel // terms // groups, kernel.shape[-1], kernel.shape[0] // groups
    dtype = hlo.widened(editing.dtype_of(operation.result))
    if groups == 1:
        patches, kernel = hlo.reshape(patches, [pixels, terms]), hlo.reshape(kernel, [outputs, terms])
        return hlo.dot_general(patches, kernel, ([1], [1]), dtype=dtype)
    if features > 1:
        patches = hlo.move_axis(hlo.reshape(patches, [pixels, terms // inputs, groups, inputs]), 2, 0)
    patches, kernel = hlo.reshape(patches, [groups, pixels, terms]), hlo.reshape(kernel, [groups, outputs, terms])
    return hlo.swap_axes(hlo.dot_general(patches, kernel, ([2], [2]), ([0], [0]), dtype), 0, 1)


def _stacks(operation: Any, a: Value, b: Value) -> tuple[Value, Value]:
    """Both operands as `[batch, free, summed]`."""
    its = stablehlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"])

    def stack(x: Value, batch: list[int], summed: list[int]) -> Value:
        return grouped(x, [batch, [axis for axis in range(x.rank) if axis not in batch + summed], summed])

    return (
        stack(a, its.lhs_batching_dimensions, its.lhs_contracting_dimensions),
        stack(b, its.rhs_batching_dimensions, its.rhs_contracting_dimensions),
    )


@rewrite("dot_general", NUMBER)
def product_by_dot(operation: Any, a: Value, b: Value) -> Value:
    (a, b), result = _stacks(operation, a, b), editing.value(operation.result)
    kind = TensorType((a.shape[1], b.shape[1]), result.dtype)
    precision = {key: operation.attributes[key] for key in operation.attributes if key == "precision_config"}
    pairs = ([hlo.select_index(x, 0, at) for x in (a, hlo.swap_axes(b, 1, 2))] for at in range(a.shape[0]))
    return hlo.reshape(hlo.concatenate([emit("dot", pair, kind, **precision) for pair in pairs], 0), result.shape)


@rewrite("dot_general", NUMBER)
def product_by_summing(operation: Any, a: Value, b: Value) -> Value:
    result = editing.value(operation.result)
    a, b = (x.to(hlo.widened(result.dtype)) for x in _stacks(operation, a, b))
    parts = [
        hlo.reduce_sum(hlo.unsqueeze(hlo.slice_axis(a, 1, *piece), 2) * hlo.unsqueeze(b, 1), [3])
        for piece in pieces(a.shape[1], b.numel)
    ]
    return hlo.reshape(hlo.concatenate(parts, 1).to(result.dtype), result.shape)


rewrite("cholesky", FLOAT + COMPLEX)(expansions.cholesky)
rewrite("triangular_solve", FLOAT + COMPLEX)(expansions.triangular_solve)
rewrite("fft", (torch.complex64,))(functools.partial(expansions.fft, dtype=torch.float32))
rewrite("fft", COMPLEX)(expansions.fft)
