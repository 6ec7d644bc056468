"""Reshapes a padded tensor. It regroups the factors where it can, and moves elements only where it cannot."""

from collections.abc import Sequence

from fxhlo.transforms.bounding.padded import Axis, Factor, Padded, axis_of, bound_of, ratio, size_of, static_axis
from fxhlo_maps import hlo


def reshaped(x: Padded, wanted: Sequence[Axis]) -> Padded:
    """The result has the sizes of these axes, and may lay them out otherwise."""
    if 0 in x.value.shape or 0 in map(bound_of, wanted):
        return Padded(hlo.full([*map(bound_of, wanted)], 0, x.value.dtype), tuple(wanted))
    factors, middle = list(axis_of(factor for axis in x.axes for factor in axis)), list(wanted)
    last = _matched(factors, middle, from_end=True)
    first = _matched(factors, middle, from_end=False)
    outer = [axis_of(factor for axis in axes for factor in axis) for axes in (first, last)]
    three = outer[0], axis_of(factors), outer[1]
    value = x.value
    if len(middle) == 1:
        middle = [three[1]]
    elif factors or middle:
        is_scalar = len(x.uniform) == x.rank
        flat = Padded(hlo.reshape(value, [*map(bound_of, three)]), three, frozenset(range(3) if is_scalar else ()))
        value = flat.laid_out(1, axis_of(factor for axis in middle for factor in axis)).value
    axes = (*first, *middle, *last)
    zeroed = frozenset(at + len(axes) - x.rank for at in x.zeroed if x.axes[at:] == axes[at - x.rank :])
    return Padded(hlo.reshape(value, [*map(bound_of, axes)]), axes, zeroed=zeroed)


def _matched(factors: list[Factor], wanted: list[Axis], from_end: bool) -> list[Axis]:
    """Takes axes off one end of `wanted`, with the factors that make each, as long as some do."""
    step, axes = -1 if from_end else 1, list[Axis]()
    while wanted and (split := _split(factors[::step], wanted[::step][0])):
        axes.append(axis_of(split[0][::step]))
        factors[:], wanted[:] = split[1][::step], wanted[::step][1:][::step]
    return axes[::step]


def _split(factors: Sequence[Factor], axis: Axis) -> tuple[list[Factor], list[Factor]] | None:
    """The first factors, whose product is the size of this axis, and the rest. A static one may be shared out."""
    for count in range(len(factors) + 1):
        taken, rest = list(factors[:count]), list(factors[count:])
        excess = ratio(size_of(taken), size_of(axis))
        if excess == 1:
            return taken, rest
        if excess and excess.is_Integer and taken and taken[-1].is_static and taken[-1].bound % excess == 0:
            return [*taken[:-1], *static_axis(taken[-1].bound // int(excess))], [*static_axis(int(excess)), *rest]
    return None
