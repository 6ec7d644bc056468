"""Keeps images channels-last between convolutions, which is how back ends multiply fastest.

Rules see torch's order of axes. A convolution's result is the transpose of a channels-last value, and the ops here work
on that value and transpose their own result. Each transpose then cancels against the next convolution's.

By default that goes for elementwise ops and pooling. If the user asks for "nhwc", it goes for all that can lie between
two convolutions, and with "nchw" nothing is transposed in the first place.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import current, emit
from fxhlo_maps.hlo.dtypes import TensorType
from fxhlo_maps.hlo.value import Value

_FEW_PIXELS = 256  # a product adds its terms in a row, which loses digits in a long sum
_LEAST_RANKS = {None: 4, "nhwc": 3, "nchw": math.inf}  # a tensor of three axes is most often no image


def last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def first_order(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def channels_last(x: Value) -> Value:
    return hlo.transpose(x, last_order(x.rank))


def channels_first(x: Value) -> Value:
    return hlo.move_axis(x, -1, 1)


def any_channels_last(values: Sequence[Value]) -> bool:
    orders = [x.transposed_from[1] for x in values if x.transposed_from]
    least_rank = _LEAST_RANKS[current().layout] if orders else 0
    return any(len(order) >= least_rank and order == first_order(len(order)) for order in orders)


def is_asked_last() -> bool:
    return current().layout == "nhwc"


def stay_last(*values: Value) -> bool:
    """Whether an op that by default takes torch's order has to work on the channels-last values."""
    return any_channels_last(values) and is_asked_last()


def at_last(axis: int, rank: int) -> int:
    """Where one of torch's axes lies once the channels are last."""
    return first_order(rank)[axis]


def in_last_order(per_axis: Sequence[Any]) -> list[Any]:
    return [per_axis[axis] for axis in last_order(len(per_axis))]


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
    if operands and len(operands[0].shape) > 2 and any_channels_last(operands):
        operands = [channels_last(x) for x in operands]
        return channels_first(emit(name, operands, TensorType(operands[0].shape, dtype), **attributes))
    return emit(name, operands, TensorType(operands[0].shape if operands else (), dtype), **attributes)
