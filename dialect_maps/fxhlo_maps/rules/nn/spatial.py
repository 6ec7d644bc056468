"""What the ops on signals, images and volumes share. Their spatial axes are always the last ones."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, Value, sizes
from fxhlo_maps.registry import Function, rule


def rule_with(leading: Any, function: Callable[..., Any], name: str, widen: str = "") -> None:
    """Register a rule that serves several ops, with `leading` as its first argument for this one."""
    bound: Any = functools.partial(function, leading)
    bound.__name__, bound.__module__ = function.__name__, function.__module__
    rule(getattr(torch.ops.aten, name), widen=widen)(bound)


def spatial_rule(*patterns: str, ranks: Sequence[int] = (1, 2, 3), widen: str = "") -> Callable[[Function], Function]:
    """Register one rule for ops such as "avg_pool{}d". Its first parameter gets the number of spatial axes."""

    def decorate(function: Function) -> Function:
        for pattern, rank in itertools.product(patterns, ranks):
            rule_with(rank, function, pattern.format(rank), widen)
        return function

    return decorate


def last_axes(x: Value, rank: int) -> range:
    return range(x.rank - rank, x.rank)


def per_axis(setting: Sequence[Any], rank: int) -> list[Any]:
    """Torch lets one number stand for every spatial axis."""
    return list(setting) * rank if len(setting) == 1 else list(setting)


def along(vector: Value, x: Value, axis: int) -> Value:
    """Repeat a vector to the shape of `x`, lying along one axis. A matrix lies along that axis and the next."""
    return hlo.broadcast_in_dim(vector, x.shape, range(axis, axis + vector.rank))


def cropped(x: Value, space: Sequence[Size]) -> Value:
    """The leading corner of the last axes."""
    for axis, size in zip(last_axes(x, len(space)), space):
        x = hlo.slice_axis(x, axis, 0, size)
    return x


def flat_positions(x: Value, rank: int) -> Value:
    """Each element's row-major position within its own plane, as pooling reports it."""
    space = x.shape[-rank:]
    return hlo.broadcast_to(hlo.reshape(hlo.arange(sizes.product(space)), space), x.shape)


class Taps(NamedTuple):
    """A linear map along one axis: each result is a weighted sum of a few inputs. All fields are [results, taps].

    A dense matrix would cost more, and would spread one NaN or infinity along the whole axis.
    """

    positions: Value
    weights: Value | None = None
    used: Value | None = None

    def read(self, x: Value, axis: int) -> Value:
        return hlo.reduce_sum(self._weighted(hlo.take(x, self.positions, axis), axis), [axis + 1])

    def spread(self, grad: Value, axis: int, size: Size) -> Value:
        """The transpose of `read`, back to an axis of this size."""
        shape = hlo.replaced(grad.shape, axis, *self.positions.shape)
        repeated = hlo.broadcast_in_dim(grad, shape, [other for other in range(len(shape)) if other != axis + 1])
        return add_at(self._weighted(repeated, axis), self.positions, axis, size)

    def _weighted(self, terms: Value, axis: int) -> Value:
        if self.weights is not None:
            terms *= along(self.weights.to(terms.dtype), terms, axis)
        return terms if self.used is None else hlo.select(along(self.used, terms, axis), terms, 0)


def add_at(terms: Value, positions: Value, axis: int, size: Size) -> Value:
    """The transpose of `hlo.take`: sum the terms into an axis of this size."""
    zeros = hlo.full((*terms.shape[:axis], size, *terms.shape[axis + positions.rank :]), 0, terms.dtype)
    return hlo.scatter(zeros, [positions], [axis], terms, axis, hlo.add)
