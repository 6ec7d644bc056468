"""For an op that the set has, but for other dtypes: carries it out in one that gives the same values."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fxhlo.transforms import editing
from fxhlo.transforms.editing import MOVES, Rewrite, op_names
from fxhlo.transforms.folding import arrays
from fxhlo.transforms.legalizing.table import BOOL, FLOAT, INTEGER, REAL
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.targets import OpSet

_PICKS = MOVES - op_names("while if") | op_names("compare maximum minimum clamp")  # these compute no new number
_BITWISE = op_names("and or xor")
# In a wider integer, the low bits of these are the same.
_WRAPPING = _BITWISE | op_names("add subtract multiply negate not abs sign divide remainder dot_general convolution")
_FOLDS = op_names("reduce reduce_window scatter")
_NEVER = op_names("while if composite custom_call bitcast_convert convert complex real imag fft")
# Where an op's dtypes are not those of all its operands and results: the operands that count.
_DATA = {
    "select": slice(1, None),
    **dict.fromkeys(("compare", "is_finite"), slice(None)),
    **dict.fromkeys(("gather", "dynamic_gather", "dynamic_slice", "get_dimension_size"), slice(1)),
    **dict.fromkeys(("dynamic_reshape", "dynamic_broadcast_in_dim"), slice(1)),
    **dict.fromkeys(("dynamic_update_slice", "dynamic_pad"), slice(2)),
    "scatter": slice(None, None, 2),
}


def dtypes_of(operation: Any, name: str) -> tuple[torch.dtype, ...]:
    """Of the elements that it works on, and so not of conditions, indices and sizes."""
    operands = [*operation.operands]
    handles = operands[_DATA[name]] if name in _DATA else [*operation.results]
    handles += [] if name in _DATA or name in ("if", "dynamic_iota") else operands
    return tuple(dict.fromkeys(editing.dtype_of(each) for each in handles if editing.has_dtype(each.type)))


def _digits(dtype: torch.dtype) -> int:
    if dtype in FLOAT:
        return round(1 / torch.finfo(dtype).eps).bit_length()
    return 1 if dtype in BOOL else 8 * dtype.itemsize - dtype.is_signed


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of one dtype is one of the other."""
    if wide in FLOAT:
        return hlo.widened(wide) == wide and narrow in REAL and _digits(wide) >= _digits(narrow)
    has_sign = wide.is_signed or not narrow.is_signed
    return wide in INTEGER and narrow in BOOL + INTEGER and has_sign and _digits(wide) >= _digits(narrow)


def _is_alike(operation: Any, narrow: torch.dtype, wide: torch.dtype) -> bool:
    if narrow in FLOAT or operation.name in _PICKS:
        return operation.name not in _NEVER
    names = [operation.name]
    if operation.name in _FOLDS:
        names = [each.name for each in operation.regions[0].blocks[0].operations][:-1]
    if set(names) <= op_names("maximum minimum"):
        return True
    return wide in INTEGER and len(names) == 1 and names[0] in (_BITWISE if narrow in BOOL else _WRAPPING)


def in_other_dtypes(operation: Any, name: str, ops: OpSet) -> Iterator[Rewrite]:
    dtypes = dtypes_of(operation, name)
    for wide in sorted(ops.get(name, ()), key=lambda each: (each.itemsize, each in FLOAT, str(each))):
        if operation.name in ("stablehlo.constant", "stablehlo.iota"):
            yield functools.partial(_converted, wide)
        elif lacking := [dtype for dtype in dtypes if not ops.has(name, dtype)]:
            changed = dtypes if name in ("dot_general", "convolution") else lacking
            if all(_holds(wide, narrow) and _is_alike(operation, narrow, wide) for narrow in changed):
                yield functools.partial(_carried_out_in, dict.fromkeys(changed, wide))


def _carried_out_in(dtypes: dict[torch.dtype, torch.dtype], operation: Any, *operands: Value) -> list[Value]:
    name, inputs = operation.name.removeprefix("stablehlo."), [*operands]
    data = _DATA.get(name, slice(None))
    inputs[data] = [x.to(dtypes.get(x.dtype, x.dtype)) for x in inputs[data]]
    results = editing.copy_of(operation, inputs, {} if name in ("compare", "is_finite") else dtypes)
    return [hlo.convert(new, editing.dtype_of(old), in_range=True) for new, old in zip(results, operation.results)]


def _converted(dtype: torch.dtype, operation: Any) -> Value | None:
    """A constant or a range, made in a dtype that holds its numbers."""
    kind = editing.value(operation.result)
    if dtype not in REAL or kind.dtype not in REAL or hlo.widened(dtype) != dtype:
        return None
    axis = operation.attributes["iota_dimension"].value if operation.name == "stablehlo.iota" else None
    numbers = arrays.compact(arrays.read(operation)) if axis is None else np.arange(kind.shape[axis])
    with np.errstate(all="ignore"):
        other = numbers.astype(hlo.numpy_dtype(dtype))
        is_kept = np.array_equal(arrays.bits(other.astype(numbers.dtype)), arrays.bits(numbers))
        if not (is_kept and np.array_equal(other.astype(np.longdouble), numbers.astype(float), equal_nan=True)):
            return None
    made = arrays.constant(np.broadcast_to(other, kind.shape)) if axis is None else hlo.iota(kind.shape, axis, dtype)
    return hlo.convert(made, kind.dtype, in_range=True)
