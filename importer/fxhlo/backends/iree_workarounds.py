"""Edits a module so that IREE computes what it says. Nothing here changes what the module means."""

import functools
import math
import re
from typing import Any

import numpy as np
import torch
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from fxhlo.backends import exact
from fxhlo.signature import attributes
from fxhlo.transforms import checks, editing, expansions, modules
from fxhlo.transforms.editing import Rewrite, copy_of
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.hlo.builder import emit
from fxhlo_maps.hlo.channels import pointwise
from fxhlo_maps.hlo.reductions import padding_attribute
from fxhlo_maps.numerics import matrices as mx

_FUNCTIONS = "sqrt rsqrt exponential exponential_minus_one log log_plus_one logistic tanh"
_FEW_TERMS = 1024


def prepare(module: Any) -> None:
    exact.prepare(module, "cpu")  # like XLA, it flushes subnormal numbers and fuses products into sums
    editing.rewrite_in_turn(module, _STEPS)
    _forget_aliases(module)


def _forget_aliases(module: Any) -> None:
    """It can write a result over its argument before all have read that, as when a counter is also an index."""
    main = modules.main_of(module)
    with module.context:
        rows = [
            {x.name: x.attr for x in row if x.name != attributes.ALIAS} for row in attributes.read(main, "arg_attrs")
        ]
        if rows:
            main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, rows)))


def _computed_in(dtype: torch.dtype, *instead_of: torch.dtype) -> Rewrite:
    return functools.partial(editing.computed_in, dict.fromkeys(instead_of, dtype))


def _only_for(dtype: torch.dtype, rewrite: Rewrite) -> Rewrite:
    return lambda operation, x, *others: rewrite(operation, x, *others) if x.dtype == dtype else None


def _unsigned_product(product: Any, a: Value, b: Value) -> list[Value] | None:
    dtype = editing.dtype_of(product.result)
    return None if a.dtype.is_signed and b.dtype.is_signed else copy_of(product, [a.to(dtype), b.to(dtype)])


def _clamped_gather(gather: Any, x: Value, indices: Value) -> list[Value] | None:
    axes = stablehlo.GatherDimensionNumbers(gather.attributes["dimension_numbers"]).start_index_map
    if len(axes) != 1:
        return None
    last = x.shape[axes[0]] - gather.attributes["slice_sizes"][axes[0]]
    return copy_of(gather, [x, hlo.clamp(indices.to(hlo.INDEX), 0, last)])


def _update_behind_barrier(operation: Any, x: Value, update: Value, *starts: Value) -> list[Value]:
    return copy_of(operation, [x, *hlo.barrier([update]), *starts])


def _reduce_behind_barrier(reduce: Any, *operands: Value) -> list[Value]:
    count = len(reduce.results)
    return copy_of(reduce, [*hlo.barrier(operands[:count]), *operands[count:]])


def _sort_between_barriers(sort: Any, *operands: Value) -> list[Value]:
    return hlo.barrier(copy_of(sort, hlo.barrier(operands)))


def _long_sum(reduce: Any, x: Value, *others: Value) -> list[Value] | None:
    terms = math.prod(reduce.operands[0].type.shape[axis] for axis in reduce.attributes["dimensions"])
    if terms <= _FEW_TERMS or not editing.folds_by(reduce, "add"):
        return None
    return editing.computed_in({torch.float32: torch.float64}, reduce, x, *others)


def _end_with_last_window(operation: Any, x: Value, *_: Value) -> None:
    attributes = operation.attributes
    window, stride, gap, spread = (
        np.array([*attributes[name]]) if name in attributes else 1
        for name in ("window_dimensions", "window_strides", "window_dilations", "base_dilations")
    )
    low = np.asarray(attributes["padding"])[:, 0] if "padding" in attributes else np.zeros(x.rank, int)
    size, count = np.array(x.shape), np.array(operation.results[0].type.shape)
    if (count > 0).all():
        high = (count - 1) * stride + (window - 1) * gap - (size - 1) * spread - low
        attributes["padding"] = ir.Attribute.parse(padding_attribute(list(zip(low, high))))


def _constant_of_parts(constant: Any) -> Value | None:
    result = editing.value(constant.result)
    if not result.dtype.is_complex or not editing.is_outside_reductions(constant) or 0 in result.shape:
        return None
    # Python cannot read complex elements, but their text is that of pairs.
    (text,) = re.findall("dense<.*?>", constant.get_asm(use_local_scope=True))
    pairs = TensorType((2,) if text.startswith("dense<(") else (*result.shape, 2), result.dtype.to_real())
    elements = f"{text.replace('(', '[').replace(')', ']')} : {pairs.mlir()}"
    (both,) = hlo.barrier([emit("constant", [], pairs, value=elements)])
    parts = (hlo.select_index(both, both.rank - 1, index) for index in (0, 1))
    return hlo.complex(*(hlo.broadcast_to(part, result.shape) for part in parts))


def _in_complex128(operation: Any, *operands: Value) -> list[Value] | None:
    dtypes = {torch.complex64: torch.complex128, torch.float32: torch.float64}
    return editing.computed_in(dtypes, operation, *operands) if operands[0].dtype == torch.complex64 else None


def _scaled_abs(operation: Any, x: Value) -> Value:
    scale = _scale_for(x)
    return copy_of(operation, [mx.times(x, scale)])[0] / scale


def _scaled_quotient(operation: Any, x: Value, y: Value) -> list[Value]:
    scale = _scale_for(y)
    return copy_of(operation, [mx.times(x, scale), mx.times(y, scale)])


def _scale_for(x: Value) -> Value:
    """A power of two that brings a complex128 to where its square neither overflows nor vanishes."""
    size = mx.taxicab(x)
    return hlo.select(size > 2.0**500, 2.0**-600, hlo.select(size < 2.0**-500, 2.0**600, hlo.full_like(size, 1)))


def _through_float32(cast: Any, x: Value) -> list[Value] | None:
    dtype = editing.dtype_of(cast.result)
    is_direct = x.dtype in (torch.float64, torch.float16) and hlo.widened(dtype) != dtype
    return copy_of(cast, [x.to(torch.float32)]) if is_direct else None


def _rounded_to_bfloat16(cast: Any, x: Value) -> Value | None:
    if editing.dtype_of(cast.result) != torch.bfloat16:
        return None
    x = x.to(torch.float32)
    bits = hlo.bitcast(x, torch.int32)
    nearest = hlo.bitcast((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000, torch.float32)
    return hlo.select(hlo.is_nan(x), x, nearest).to(torch.bfloat16)


def _cast_before_broadcast(cast: Any, x: Value) -> Value | None:
    broadcast = editing.producer(x.handle)
    if broadcast is None or broadcast.name != "stablehlo.broadcast_in_dim":
        return None
    small = pointwise("convert", [editing.value(broadcast.operands[0])], editing.dtype_of(cast.result))
    return hlo.broadcast_in_dim(small, x.shape, broadcast.attributes["broadcast_dimensions"])


_STEPS: list[tuple[str, Rewrite]] = [
    # It lacks these, or has them for few types and sizes.
    ("cholesky", expansions.cholesky),
    ("fft", expansions.fft),
    ("triangular_solve", expansions.triangular_solve),
    ("cbrt", expansions.cbrt),
    # Its compiler crashes on a product with no terms, and on some of complex numbers.
    ("dot_general convolution", expansions.empty_product),
    ("dot_general convolution", expansions.complex_product),
    # It reads unsigned factors as signed where the result is wider.
    ("dot_general convolution", _unsigned_product),
    # It takes few forms of scatter, and writes outside the tensor where an index is out of range.
    ("scatter", expansions.flat_scatter),
    # Along one axis, it reads outside the tensor in place of clamping the index.
    ("gather", _clamped_gather),
    # If the update is a slice of the operand, it overwrites elements before it has read them.
    ("dynamic_update_slice", _update_behind_barrier),
    # What it fuses into a sort goes on the stack, where a long row has no room.
    ("sort", _sort_between_barriers),
    # It adds terms in a row, so a long sum of float32 drifts.
    ("reduce", _long_sum),
    # If it finds the elements to be constant, as in `sum(x == x)`, it can take only one of them.
    ("reduce", _reduce_behind_barrier),
    # It cannot compile some windows that leave input unread.
    ("reduce_window", _end_with_last_window),
    # It cannot compile these for unsigned types.
    ("reverse reduce_window", _computed_in(torch.int64, torch.uint8, torch.uint16, torch.uint32)),
    # Its compiler fails on these for complex numbers.
    ("pad", expansions.complex_move),
    ("constant", _constant_of_parts),
    # It takes `exp(y * log(x))` for the power, which is NaN for a negative x, and inexact.
    ("power", expansions.power),
    # Its own approximations lose all digits for a large angle, and `atan2(0, 0)` is NaN. For float64 it calls C's.
    ("sine cosine tan atan2", _computed_in(torch.float64, torch.float16, torch.bfloat16, torch.float32)),
    # Its complex functions rest on those approximations, and square their operands unscaled.
    (f"abs sign divide power sine cosine tan {_FUNCTIONS}", _in_complex128),
    ("abs", _only_for(torch.complex128, _scaled_abs)),
    ("divide", _only_for(torch.complex128, _scaled_quotient)),
    # In float64 it takes `exp(x) - 1` and `log(1 + x)` for these.
    ("exponential_minus_one", _only_for(torch.float64, expansions.expm1)),
    ("log_plus_one", _only_for(torch.float64, expansions.log1p)),
    # From other floats than float32, it flushes the subnormal numbers of float16, and cannot reach float8.
    ("convert", _through_float32),
    # It skips the rounding to bfloat16 between two ops, unless that is done on bits.
    (f"add subtract multiply divide {_FUNCTIONS}", _computed_in(torch.float32, torch.bfloat16)),
    ("convert", _rounded_to_bfloat16),
    # It cannot compile the casts of two broadcasts of one reshaped tensor.
    ("convert", _cast_before_broadcast),
    # It divides integers on the processor, which traps.
    ("divide remainder", checks.safe_division),
]
