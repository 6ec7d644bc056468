"""A tensor of dynamic shape inside one of static shape. Its padding may hold anything.

An axis is a list of factors, as if it were several axes in row-major order, each padded on its own. So `[b, l, c]`
becomes `[b * l, c]` and back by a plain `reshape`, and elements move only when an op needs them side by side.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sympy
import torch

from fxhlo.transforms.editing import constant_values
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Operand, Shape, Size, Value, sizes

POSITION = torch.int32


class Factor(NamedTuple):
    size: Size
    bound: int

    @property
    def is_static(self) -> bool:
        return isinstance(self.size, int)


Axis = tuple[Factor, ...]


def static_axis(size: int) -> Axis:
    return () if size == 1 else (Factor(size, size),)


def axis_of(factors: Iterable[Factor]) -> Axis:
    """With static neighbours joined, so that an axis has one spelling."""
    joined: list[Factor] = []
    for factor in factors:
        if factor.is_static and joined and joined[-1].is_static:
            joined[-1:] = static_axis(joined[-1].bound * factor.bound)
        elif factor.size != 1:
            joined.append(factor)
    return tuple(joined)


def size_of(axis: Sequence[Factor]) -> Size:
    return sizes.product(factor.size for factor in axis)


def bound_of(axis: Sequence[Factor]) -> int:
    return math.prod(factor.bound for factor in axis)


def is_static(axis: Sequence[Factor]) -> bool:
    return all(factor.is_static for factor in axis)


def is_compact(axis: Axis) -> bool:
    """Whether the real elements lie at its start."""
    return is_static(axis[1:])


def compact_axis(size: Size, bound: int) -> Axis:
    return static_axis(size) if isinstance(size, int) else (Factor(size, bound),)


@functools.lru_cache(4096)
def ratio(a: Size, b: Size) -> sympy.Rational | None:
    """`a / b`, if that is the same in every call."""
    (above, rest), (below, other) = (sympy.expand(size).as_content_primitive() for size in (a, b))
    return above / below if rest == other else None


def is_alike(a: Axis, b: Axis) -> bool:
    """Whether two axes of equal size have each real element in the same place."""
    return [factor.bound for factor in a] == [factor.bound for factor in b] and all(
        ratio(ours.size, theirs.size) == 1 for ours, theirs in zip(a[1:], b[1:])
    )


def scalar(size: Size, dtype: torch.dtype = POSITION) -> Value:
    return hlo.as_value(size, dtype)


def indices(axis: Axis) -> Value:
    """For each position along an axis, the index of the real element that lies there."""
    if is_compact(axis):
        return hlo.arange(bound_of(axis), POSITION)
    grid = [factor.bound for factor in axis]
    index = hlo.iota(grid, 0, POSITION)
    for at, factor in enumerate(axis[1:], 1):
        index = index * scalar(factor.size) + hlo.iota(grid, at, POSITION)
    return hlo.flatten(index)


def positions(axis: Axis, index: Value) -> Value:
    """The converse: where the real elements of these indices lie."""
    if is_compact(axis):
        return index
    position, stride = hlo.full_like(index, 0), 1
    for factor in reversed(axis[1:]):
        size = scalar(sizes.maximum(factor.size, 1), index.dtype)
        index, position = index / size, position + hlo.remainder(index, size) * stride
        stride *= factor.bound
    return position + index * stride


def is_real(axis: Axis) -> Value:
    """For each position along an axis that has padding."""
    if is_compact(axis):
        return hlo.arange(bound_of(axis), POSITION) < scalar(size_of(axis))
    grid = [factor.bound for factor in axis]
    tests = [hlo.iota(grid, at, POSITION) < scalar(each.size) for at, each in enumerate(axis) if not each.is_static]
    return hlo.flatten(functools.reduce(hlo.bitwise_and, tests))


def resized(x: Value, axis: int, length: int) -> Value:
    excess = x.shape[axis] - length
    return hlo.slice_axis(x, axis, 0, length) if excess >= 0 else hlo.pad_axis(x, 0, axis, 0, -excess)


@dataclass(frozen=True, eq=False)
class Padded:
    value: Value
    axes: tuple[Axis, ...]
    uniform: frozenset[int] = frozenset()  # the axes along which it only repeats, padding included
    zeroed: frozenset[int] = frozenset()  # those whose padding is known to hold zeros

    @property
    def shape(self) -> Shape:
        return tuple(map(size_of, self.axes))

    @property
    def rank(self) -> int:
        return len(self.axes)

    def with_axis(self, at: int, axis: Axis, value: Value) -> "Padded":
        return Padded(value, (*self.axes[:at], axis, *self.axes[at + 1 :]), self.uniform - {at})

    def laid_out(self, at: int, axis: Axis) -> "Padded":
        """The same real elements, on another axis of their size."""
        x, old, length = self.value, self.axes[at], bound_of(axis)
        if old == axis:
            return self
        if at in self.uniform and bound_of(old):
            if bound_of(old) != length:
                x = hlo.broadcast_to(hlo.slice_axis(x, at, 0, 1), hlo.replaced(x.shape, at, length))
            return Padded(x, self.with_axis(at, axis, x).axes, self.uniform)
        if is_compact(old) and is_compact(axis):
            return self.with_axis(at, axis, resized(x, at, length))
        return self.with_axis(at, axis, x) if is_alike(old, axis) else self.taken(at, axis, lambda index: index)

    def like(self, axes: Sequence[Axis]) -> "Padded":
        return functools.reduce(lambda x, at: x.laid_out(at, axes[at]), range(self.rank), self)

    def compact(self, at: int, least: int = 0) -> "Padded":
        """With the real elements at the start of this axis, which has at least so many positions."""
        axis = self.axes[at]
        if is_compact(axis) and bound_of(axis) >= least:
            return self
        return self.laid_out(at, compact_axis(size_of(axis), max(bound_of(axis), least)))

    def taken(self, at: int, axis: Axis, source: Callable[[Value], Value]) -> "Padded":
        """Element `i` of the new axis is element `source(i)` of the old one."""
        return self.with_axis(at, axis, hlo.take(self.value, positions(self.axes[at], source(indices(axis))), at))

    def mask(self, axes: Iterable[int]) -> Value | None:
        """True for what is no padding of these axes, or None if they have none."""
        padded = [at for at in axes if not is_static(self.axes[at])]
        masks = [hlo.broadcast_in_dim(is_real(self.axes[at]), self.value.shape, [at]) for at in padded]
        return functools.reduce(hlo.bitwise_and, masks) if masks else None

    def masked(self, axes: Iterable[int], fill: Operand) -> "Padded":
        """With `fill` in the padding of these axes."""
        known = constant_values(fill.handle) if isinstance(fill, Value) else np.array(fill)
        is_zero = known is not None and not known.any()
        axes = frozenset(axes) - self.zeroed if is_zero else frozenset(axes)
        if (mask := self.mask(sorted(axes))) is None:
            return self
        zeroed = self.zeroed | axes if is_zero else frozenset()
        return Padded(hlo.select(mask, self.value, fill), self.axes, self.uniform - axes, zeroed)


def shared_axis(*uses: tuple[Padded, int]) -> Axis:
    """Of several axes of equal size, the one that the others take at the least cost."""

    def cost(use: tuple[Padded, int]) -> tuple[bool, bool, bool, int]:
        x, at = use
        return not is_static(x.axes[at]), at in x.uniform, is_compact(x.axes[at]), bound_of(x.axes[at])

    x, at = min(uses, key=cost)
    return x.axes[at]


def alike(operands: Sequence[Padded]) -> list[Padded]:
    """Tensors of one shape, with their real elements in the same places."""
    axes = [shared_axis(*((x, at) for x in operands)) for at in range(operands[0].rank)]
    return [x.like(axes) for x in operands]


def paired(a: Padded, b: Padded, pairs: Iterable[tuple[int, int]]) -> tuple[Padded, Padded]:
    """Likewise for some axes of two tensors."""
    for ours, theirs in pairs:
        axis = shared_axis((a, ours), (b, theirs))
        a, b = a.laid_out(ours, axis), b.laid_out(theirs, axis)
    return a, b
