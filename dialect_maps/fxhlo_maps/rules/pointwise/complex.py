"""Making complex numbers and taking them apart. Arithmetic on them is with the real rules."""

import math

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.registry import elementwise, rule
from fxhlo_maps.rules.pointwise.floats import sign

aten, prims = torch.ops.aten, torch.ops.prims

rule(aten.real, prims.real)(hlo.real)
rule(aten.imag, prims.imag)(hlo.imag)


@rule(aten.conj, aten._conj, aten._conj_copy, aten.conj_physical, aten._conj_physical)
@rule(prims.conj, prims.conj_physical)
def conjugate(x: Value, *, out: TensorType) -> Value:
    """A value has no lazy conjugate bit, so nothing is left to resolve. Autograd also conjugates a Python number."""
    return hlo.conj(hlo.as_value(x, out.dtype))


@rule(aten.complex)
def from_parts(real: Value, imaginary: Value) -> Value:
    return hlo.complex(real, imaginary)


@rule(aten.polar)
def from_polar(radius: Value, angle: Value) -> Value:
    return hlo.complex(radius * hlo.cos(angle), radius * hlo.sin(angle))


@rule(aten.view_as_real, aten.view_as_real_copy)
def as_pairs(x: Value) -> Value:
    return hlo.stack([hlo.real(x), hlo.imag(x)], x.rank)


@rule(aten.view_as_complex, aten.view_as_complex_copy)
def from_pairs(x: Value) -> Value:
    return hlo.complex(*(hlo.select_index(x, x.rank - 1, part) for part in (0, 1)))


@rule(aten.angle, widen="x")
def angle(x: Value, *, out: hlo.TensorType) -> Value:
    if x.dtype.is_complex:
        return hlo.atan2(hlo.imag(x), hlo.real(x))
    x = x.to(hlo.widened(out.dtype))
    return hlo.select(x < 0, math.pi, hlo.select(hlo.is_nan(x), x, 0))


@elementwise(aten.sgn, widen=False)
def direction(x: Value) -> Value:
    if not x.dtype.is_complex:
        return sign(x)
    length = abs(x)
    return hlo.select(length == 0, 0, hlo.complex(hlo.real(x) / length, hlo.imag(x) / length))
