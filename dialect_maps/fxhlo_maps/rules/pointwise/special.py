"""Special functions. Those that would lose float32's last digits are worked out in float64."""

import functools
from collections.abc import Callable

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.numerics import bessel, gamma, normal
from fxhlo_maps.registry import elementwise, rule

aten, prims = torch.ops.aten, torch.ops.prims

_FUNCTIONS: dict[tuple[object, ...], Callable[[Value], Value]] = {
    (aten.lgamma, prims.lgamma): gamma.log_gamma,
    (aten.digamma, prims.digamma): gamma.digamma,
    (aten.erfinv, prims.erf_inv): hlo.erf_inv,
    (aten.special_erfcx, prims.erfcx): normal.scaled_erfc,
    (aten.special_ndtri, prims.ndtri): normal.quantile,
    (aten.special_airy_ai,): bessel.airy_ai,
    (aten.special_bessel_j0, prims.bessel_j0): bessel.j0,
    (aten.special_bessel_j1, prims.bessel_j1): bessel.j1,
    (aten.special_bessel_y0,): bessel.y0,
    (aten.special_bessel_y1,): bessel.y1,
    (aten.special_spherical_bessel_j0, prims.spherical_bessel_j0): bessel.spherical_j0,
    (aten.i0, aten.special_modified_bessel_i0, prims.bessel_i0): bessel.i0,
    (aten.special_i1, aten.special_modified_bessel_i1, prims.bessel_i1): bessel.i1,
    (aten.special_i0e, prims.bessel_i0e): bessel.scaled_i0,
    (aten.special_i1e, prims.bessel_i1e): bessel.scaled_i1,
    (aten.special_modified_bessel_k0,): functools.partial(bessel.k, order=0, scaled=False),
    (aten.special_modified_bessel_k1,): functools.partial(bessel.k, order=1, scaled=False),
    (aten.special_scaled_modified_bessel_k0,): functools.partial(bessel.k, order=0, scaled=True),
    (aten.special_scaled_modified_bessel_k1,): functools.partial(bessel.k, order=1, scaled=True),
}


def _in_float64(function: Callable[..., Value], *operands: Value) -> Value:
    return function(*(x.to(torch.float64) for x in operands)).to(operands[0].dtype)


def _unary(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def apply(x: Value) -> Value:
        return _in_float64(function, x)

    return apply


for _ops, _function in _FUNCTIONS.items():
    elementwise(*_ops)(_unary(_function))


@rule(aten.polygamma, promote="x", widen="x")
def polygamma(order: int, x: Value) -> Value:
    return _in_float64(functools.partial(gamma.polygamma, order), x)


@elementwise(aten.special_zeta, prims.zeta)
def zeta(s: Value, q: Value) -> Value:
    return _in_float64(gamma.zeta, s, q)


@elementwise(aten.igamma, prims.igamma)
def lower_gamma(a: Value, x: Value) -> Value:
    return _in_float64(functools.partial(gamma.incomplete, upper=False), a, x)


@elementwise(aten.igammac, prims.igammac)
def upper_gamma(a: Value, x: Value) -> Value:
    return _in_float64(functools.partial(gamma.incomplete, upper=True), a, x)
