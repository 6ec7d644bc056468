"""StableHLO as an array library. The only code that makes MLIR ops; it knows nothing of ATen or FX.

Axes given to these functions are not negative, unless a function says so.
"""

# ruff: noqa: F401

from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import stored
from fxhlo_maps.hlo.calls import composite, custom_call
from fxhlo_maps.hlo.checks import check, enable_checks
from fxhlo_maps.hlo.constants import arange, as_value, constant, full, full_like, iota
from fxhlo_maps.hlo.control import barrier, cond, counted_loop, for_loop, while_loop
from fxhlo_maps.hlo.dtypes import (
    DTYPES,
    SIGNED_OF_WIDTH,
    UNSIGNED_OF_WIDTH,
    TensorType,
    dtype_name,
    from_numpy,
    highest,
    is_integer,
    lowest,
    numpy_dtype,
    to_numpy,
    widened,
)
from fxhlo_maps.hlo.elementwise import (
    abs,
    add,
    atan2,
    bitcast,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cbrt,
    ceil,
    clamp,
    compare,
    complex,
    conj,
    convert,
    cos,
    count_leading_zeros,
    count_ones,
    divide,
    exp,
    expm1,
    floor,
    imag,
    is_finite,
    is_nan,
    is_number,
    log,
    log1p,
    log2,
    logistic,
    maximum,
    minimum,
    multiply,
    negate,
    power,
    real,
    remainder,
    round_half_away,
    round_half_even,
    rsqrt,
    same_dtype,
    select,
    shift_left,
    shift_right,
    shift_right_arithmetic,
    shift_right_logical,
    sign,
    sin,
    sqrt,
    subtract,
    tan,
    tanh,
    widen,
)
from fxhlo_maps.hlo.indexing import INDEX, coordinates, gather, scatter, take, take_along
from fxhlo_maps.hlo.layout import (
    broadcast_in_dim,
    broadcast_shapes,
    broadcast_to,
    broadcast_together,
    common_size,
    concatenate,
    flatten,
    move_axis,
    pad,
    pad_axis,
    replaced,
    reshape,
    reverse,
    select_index,
    slice_axis,
    squeeze,
    stack,
    swap_axes,
    transpose,
    unsqueeze,
    update_slice,
    with_shape,
)
from fxhlo_maps.hlo.products import cholesky, convolution, dot_general, fft, matmul, triangular_solve
from fxhlo_maps.hlo.quotients import settled
from fxhlo_maps.hlo.random import initial_random_state, next_random_state, random_uniform, random_words, threefry
from fxhlo_maps.hlo.reductions import (
    cumulative,
    cumulative_sum,
    reduce,
    reduce_all,
    reduce_any,
    reduce_max,
    reduce_min,
    reduce_product,
    reduce_sum,
    reduce_window,
    sort,
    window_count,
)
from fxhlo_maps.hlo.sizes import Shape, Size
from fxhlo_maps.hlo.special import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    bessel_i1e,
    cosh,
    digamma,
    erf,
    erf_inv,
    erfc,
    lgamma,
    next_after,
    polygamma,
    sinh,
    zeta,
)
from fxhlo_maps.hlo.symbols import (
    SIZE_TYPE,
    define,
    define_from_argument,
    depends_on_data,
    evaluate,
    is_defined,
    measured_size,
    require,
    resolved,
    size_argument,
    size_vector,
    traced_as_one,
)
from fxhlo_maps.hlo.value import Operand, Scalar, Value
