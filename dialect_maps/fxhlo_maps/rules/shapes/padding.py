"""Padding and its gradients. Torch lists the amounts from the last axis backwards, and a negative one crops."""

from collections.abc import Callable, Iterator

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Scalar, Size, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn.spatial import add_at

aten = torch.ops.aten

# Gives the positions that a padded axis reads, from the axis's size and the two amounts.
Source = Callable[[Size, Size, Size], Value]


def _padded_axes(x: Value, amounts: list[Size]) -> Iterator[tuple[int, Size, Size]]:
    for axis, low, high in zip(reversed(range(x.rank)), amounts[0::2], amounts[1::2]):
        if (low, high) != (0, 0):
            yield axis, low, high


def _reflected(size: Size, low: Size, high: Size) -> Value:
    for amount in (low, high):
        hlo.require(amount < size, "reflection padding must be smaller than the axis")
    return (size - 1) - abs((size - 1) - abs(hlo.arange(low + size + high) - low))


def _replicated(size: Size, low: Size, high: Size) -> Value:
    return hlo.clamp(hlo.arange(low + size + high) - low, 0, size - 1)


def _circular(size: Size, low: Size, high: Size) -> Value:
    """Unlike the other modes, this one crops first and wraps what is left."""
    first = sizes.maximum(-low, 0)
    kept = size - first - sizes.maximum(-high, 0)
    for amount in (low, high):
        hlo.require(amount <= kept, "circular padding cannot wrap around more than once")
    return hlo.remainder(hlo.arange(low + size + high) + (kept - sizes.maximum(low, 0)), kept) + first


_SOURCES: dict[str, Source] = {"reflect": _reflected, "replicate": _replicated, "circular": _circular}


@rule(aten.constant_pad_nd)
def constant_pad(x: Value, amounts: list[Size], fill: Scalar) -> Value:
    untouched = [0] * (x.rank - len(amounts) // 2)
    return hlo.pad(x, fill, untouched + list(amounts[-2::-2]), untouched + list(amounts[::-2]))


@rule(aten.pad)
def pad(x: Value, amounts: list[Size], mode: str, fill: Scalar | None = None) -> Value:
    if mode == "constant":
        return constant_pad(x, amounts, 0 if fill is None else fill)
    for axis, low, high in _padded_axes(x, amounts):
        x = hlo.take(x, _SOURCES[mode](x.shape[axis], low, high), axis)
    return x


@rule(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(x: Value, amounts: list[Size]) -> Value:
    return pad(x, amounts, "reflect")


@rule(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(x: Value, amounts: list[Size]) -> Value:
    return pad(x, amounts, "replicate")


@rule(aten._pad_circular)
def circular_pad(x: Value, amounts: list[Size]) -> Value:
    return pad(x, amounts, "circular")


def _unpadded(grad: Value, x: Value, amounts: list[Size], source: Source) -> Value:
    for axis, low, high in _padded_axes(x, amounts):
        grad = add_at(grad, source(x.shape[axis], low, high), axis, x.shape[axis])
    return grad


@rule(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward, widen="grad")
def reflection_pad_backward(grad: Value, x: Value, amounts: list[Size]) -> Value:
    return _unpadded(grad, x, amounts, _reflected)


@rule(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward, widen="grad")
def replication_pad_backward(grad: Value, x: Value, amounts: list[Size]) -> Value:
    return _unpadded(grad, x, amounts, _replicated)
