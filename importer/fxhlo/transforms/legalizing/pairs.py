"""Complex numbers as pairs of real ones. The `complex` that ends one rewrite cancels against the next one's parts."""

import math
from typing import Any

import torch

from fxhlo.transforms import editing, expansions
from fxhlo.transforms.folding import arrays
from fxhlo.transforms.legalizing.logic import direction, has_minus_sign
from fxhlo.transforms.legalizing.table import COMPLEX, formula, rewrite
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

PARTS = ("complex", "real", "imag")
_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def _parts(z: Value) -> tuple[Value, Value]:
    return hlo.real(z), hlo.imag(z)


@rewrite("constant", COMPLEX)
def constant(operation: Any) -> Value:
    numbers = arrays.read(operation)
    return hlo.complex(arrays.constant(numbers.real), arrays.constant(numbers.imag))


@rewrite("add subtract negate select convert broadcast_in_dim", COMPLEX)
@rewrite("reshape transpose reverse slice dynamic_slice dynamic_update_slice gather concatenate pad", COMPLEX)
def part_by_part(operation: Any, *operands: Value) -> Value | None:
    if not (editing.dtype_of(operation.result).is_complex and any(x.dtype.is_complex for x in operands)):
        return None
    sides = ([part(x) if x.dtype.is_complex else x for x in operands] for part in (hlo.real, hlo.imag))
    return hlo.complex(*(editing.copy_of(operation, side, _REAL)[0] for side in sides))


@rewrite("reduce reduce_window", COMPLEX)
def sum_part_by_part(operation: Any, *operands: Value) -> Value | None:
    return part_by_part(operation, *operands) if editing.folds_by(operation, "add") else None


rewrite("dot_general convolution", COMPLEX)(expansions.complex_product)


@rewrite("compare", COMPLEX)
def compare(operation: Any, z: Value, w: Value) -> Value | None:
    is_equal = (hlo.real(z) == hlo.real(w)) & (hlo.imag(z) == hlo.imag(w))
    return {"EQ": is_equal, "NE": ~is_equal}.get(direction(operation))


@formula("multiply", COMPLEX)
def multiply(z: Value, w: Value) -> Value:
    (a, b), (c, d) = _parts(z), _parts(w)
    return hlo.complex(a * c - b * d, a * d + b * c)


@formula("divide", COMPLEX)
def divide(z: Value, w: Value) -> Value:
    """Smith's way, which squares nothing."""
    (a, b), (c, d) = _parts(z), _parts(w)
    is_flat, is_zero = abs(c) >= abs(d), (c == 0) & (d == 0)
    ratio = hlo.select(is_flat, d / c, c / d)
    scale = hlo.select(is_flat, c + d * ratio, d + c * ratio)
    real = hlo.select(is_flat, a + b * ratio, a * ratio + b) / scale
    imaginary = hlo.select(is_flat, b - a * ratio, b * ratio - a) / scale
    return hlo.complex(hlo.select(is_zero, a / abs(c), real), hlo.select(is_zero, b / abs(d), imaginary))


def _sides(z: Value) -> tuple[Value, Value]:
    """The size of the larger part, and that of the other over it."""
    a, b = map(abs, _parts(z))
    larger = hlo.select((a == math.inf) | (b == math.inf), math.inf, hlo.maximum(a, b))
    return larger, hlo.select((larger == 0) | (larger == math.inf), 0, hlo.minimum(a, b) / larger)


@formula("abs", COMPLEX)
def absolute(z: Value) -> Value:
    larger, ratio = _sides(z)
    return larger * hlo.sqrt(1 + ratio * ratio)


@formula("sign", COMPLEX)
def sign(z: Value) -> Value:
    size = abs(z)
    return hlo.complex(*(hlo.select(size == 0, part, part / size) for part in _parts(z)))


@formula("exponential", COMPLEX)
def exponential(z: Value) -> Value:
    """The size comes as two factors, since it may overflow where the parts do not."""
    (a, b), root = _parts(z), hlo.exp(hlo.real(z) / 2)
    real, imaginary = (hlo.select(a == -math.inf, 0, root * wave(b) * root) for wave in (hlo.cos, hlo.sin))
    return hlo.complex(hlo.select(b == 0, hlo.exp(a), real), hlo.select(b == 0, b, imaginary))


@formula("log", COMPLEX)
def log(z: Value) -> Value:
    larger, ratio = _sides(z)
    return hlo.complex(hlo.log(larger) + hlo.log1p(ratio * ratio) / 2, hlo.atan2(hlo.imag(z), hlo.real(z)))


@formula("sqrt", COMPLEX)
def sqrt(z: Value) -> Value:
    (a, b), (larger, ratio) = _parts(z), _sides(z)
    share = hlo.select(abs(a) == larger, 1, ratio)
    long = hlo.sqrt(larger) * hlo.sqrt((share + hlo.sqrt(1 + ratio * ratio)) / 2)
    short = hlo.select(abs(b) == math.inf, math.inf, hlo.select(long == 0, 0, abs(b) / long / 2))
    imaginary = hlo.select(a < 0, long, short)
    return hlo.complex(hlo.select(a < 0, short, long), hlo.select(has_minus_sign(b), -imaginary, imaginary))


@formula("rsqrt", COMPLEX)
def rsqrt(z: Value) -> Value:
    return 1 / hlo.sqrt(z)
