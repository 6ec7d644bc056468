"""Keeps images channels-last between convolutions, which is how back ends multiply fastest.

Rules see torch's order of axes. A convolution's result is the transpose of a channels-last value, and the ops here work
on that value and transpose their own result. Each transpose then cancels against the next convolution's.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import emit
from fxhlo_maps.hlo.dtypes import TensorType
from fxhlo_maps.hlo.value import Value

_FEW_PIXELS = 256  # a product adds its terms in a row, which loses digits in a long sum


def last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def channels_last(x: Value) -> Value:
    return hlo.transpose(x, last_order(x.rank))


def channels_first(x: Value) -> Value:
    return hlo.move_axis(x, -1, 1)


def any_channels_last(values: Sequence[Value]) -> bool:
    return any(
        x.transposed_from and x.rank > 3 and x.transposed_from[1] == [0, x.rank - 1, *range(1, x.rank - 1)]
        for x in values
    )


def is_global_pooling(x: Value, axes: Sequence[int]) -> bool:
    space = x.shape[2:]
    if not (any_channels_last([x]) and x.dtype == torch.float32 and sorted(axes) == list(range(2, x.rank))):
        return False
    return sizes.is_static(space) and 1 < sizes.product(space) <= _FEW_PIXELS


def sum_pixels(x: Value) -> Value:
    """As a product with ones. On the CPU, XLA would fuse earlier layers into a `reduce`, and run them slowly."""
    pixels = hlo.reshape(channels_last(x), [x.shape[0], sizes.product(x.shape[2:]), x.shape[1]])
    return hlo.dot_general(pixels, hlo.full([pixels.shape[1]], 1, x.dtype), ([1], [0]))


def pointwise(name: str, operands: Sequence[Value], dtype: torch.dtype, **attributes: Any) -> Value:
    """Emit an elementwise op on operands of one shape."""
    if operands and len(operands[0].shape) > 3 and any_channels_last(operands):
        operands = [channels_last(x) for x in operands]
        return channels_first(emit(name, operands, TensorType(operands[0].shape, dtype), **attributes))
    return emit(name, operands, TensorType(operands[0].shape if operands else (), dtype), **attributes)
