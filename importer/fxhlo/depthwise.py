"""Writes depthwise convolutions out as sums of shifted products, which XLA's CPU back end runs many times faster.

Its own kernel takes one channel at a time. Only what it compiles is changed: the program's module keeps the op.
"""

import functools
import itertools
import math
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from fxhlo import modules
from fxhlo.refinement import operations_in

_MOST_TAPS = 81  # each is a few ops to compile


def written_out(source: bytes) -> bytes:
    if b"convolution" not in source:
        return source
    module = modules.read(source)
    found = list(filter(_is_depthwise, operations_in(module.operation, "stablehlo.convolution")))
    for convolution in found:
        with module.context, convolution.location, ir.InsertionPoint(convolution):
            convolution.result.replace_all_uses_with(_sum_of_taps(convolution))
        convolution.erase()
    return modules.to_bytes(module) if found else source


def _is_depthwise(convolution: Any) -> bool:
    """Whether each channel has one small kernel of its own, in the form that `hlo.convolution` emits."""
    attributes, (x, kernel) = convolution.attributes, (operand.type for operand in convolution.operands)
    axes = "".join(f", {axis}" for axis in range(x.rank - 2))
    return (
        str(attributes["dimension_numbers"]) == f"#stablehlo.conv<[b{axes}, f]x[o, i{axes}]->[b{axes}, f]>"
        and not any(attributes.get("window_reversal", ()))
        and all(min(kind.shape) > 0 for kind in (x, kernel, convolution.result.type))  # neither empty nor dynamic
        and 1 < attributes["feature_group_count"].value == x.shape[-1] == kernel.shape[0]
        and math.prod(kernel.shape[2:]) <= _MOST_TAPS
        and str(convolution.result.type.element_type) in ("f32", "f64")
    )


def _sum_of_taps(convolution: Any) -> Any:
    attributes, result = convolution.attributes, convolution.result.type
    _, *counts, channels = result.shape
    # A portable artifact leaves out what has its default value.
    strides, input_gaps, kernel_gaps = (
        list(attributes.get(name, [1] * len(counts))) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = list(attributes.get("padding", [0, 0] * len(counts)))
    x, kernel = (
        stablehlo.convert(ir.RankedTensorType.get(each.type.shape, result.element_type), each)
        for each in convolution.operands
    )
    scalar = ir.RankedTensorType.get([], result.element_type)
    zero = stablehlo.constant(ir.DenseElementsAttr.get_splat(scalar, ir.FloatAttr.get(result.element_type, 0)))
    low, high = padding[::2], padding[1::2]
    x = stablehlo.pad(x, zero, [0, *low, 0], [0, *high, 0], [0, *(gap - 1 for gap in input_gaps), 0])
    # Otherwise the padding, and all that leads to it, is computed again for each tap.
    x, kernel = stablehlo.optimization_barrier([x, stablehlo.transpose(kernel, [*range(1, result.rank), 0])])

    def product(tap: tuple[int, ...]) -> Any:
        starts = [position * gap for position, gap in zip(tap, kernel_gaps)]
        ends = [start + (count - 1) * stride + 1 for start, count, stride in zip(starts, counts, strides)]
        shifted = stablehlo.slice(x, [0, *starts, 0], [result.shape[0], *ends, channels], [1, *strides, 1])
        weights = stablehlo.slice(kernel, [0, *tap, 0], [1, *(at + 1 for at in tap), channels], [1] * result.rank)
        return stablehlo.multiply(shifted, stablehlo.broadcast_in_dim(result, weights, range(result.rank)))

    taps = itertools.product(*map(range, kernel.type.shape[1:-1]))
    return functools.reduce(stablehlo.add, map(product, taps))
