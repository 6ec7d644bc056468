"""The window functions of signal processing. A periodic window is a symmetric one of one more point, less its last."""

import math
from collections.abc import Callable

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, TensorType, Value, sizes
from fxhlo_maps.numerics import bessel
from fxhlo_maps.registry import rule

aten = torch.ops.aten


def _window(profile: Callable[[Value], Value], length: Size, periodic: bool, out: TensorType) -> Value:
    """`profile` takes positions from -1 to 1."""
    span = hlo.as_value(sizes.maximum(length - (not periodic), 1), torch.float64)
    values = profile((2 * hlo.arange(length, torch.float64) - span) / span)
    return hlo.select(hlo.as_value(length, hlo.INDEX) == 1, 1, values).to(out.dtype)


@rule(aten.bartlett_window)
def bartlett(length: Size, periodic: bool = True, *, out: TensorType) -> Value:
    return _window(lambda t: 1 - abs(t), length, periodic, out)


@rule(aten.blackman_window)
def blackman(length: Size, periodic: bool = True, *, out: TensorType) -> Value:
    return _window(lambda t: 0.42 + 0.5 * hlo.cos(math.pi * t) + 0.08 * hlo.cos(2 * math.pi * t), length, periodic, out)


@rule(aten.hamming_window)
def hamming(length: Size, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, *, out: TensorType) -> Value:
    return _window(lambda t: alpha + beta * hlo.cos(math.pi * t), length, periodic, out)


@rule(aten.kaiser_window)
def kaiser(length: Size, periodic: bool = True, beta: float = 12.0, *, out: TensorType) -> Value:
    peak = bessel.i0(hlo.as_value(beta, torch.float64))
    return _window(lambda t: bessel.i0(beta * hlo.sqrt(hlo.maximum(1 - t * t, 0))) / peak, length, periodic, out)
