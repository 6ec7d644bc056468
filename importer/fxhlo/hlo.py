"""What a rule is written with: StableHLO as an array library. docs/extending.md describes each name.

Every name here is public. The rest of `fxhlo_maps.hlo` is not, and may change.
"""

# ruff: noqa: F401

from fxhlo_maps.calling import Axes, Axis
from fxhlo_maps.hlo import (
    TensorType,
    Value,
    broadcast_to,
    composite,
    concatenate,
    constant,
    cos,
    custom_call,
    erf,
    exp,
    floor,
    full,
    iota,
    log,
    matmul,
    maximum,
    minimum,
    power,
    reduce_max,
    reduce_min,
    reduce_sum,
    require,
    reshape,
    rsqrt,
    select,
    sin,
    slice_axis,
    sqrt,
    take,
    tanh,
    transpose,
)
from fxhlo_maps.hlo.builder import emit
