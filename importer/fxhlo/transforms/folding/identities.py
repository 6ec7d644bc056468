"""Ops that a constant operand makes needless, or simpler. Each gives the very same bits.

So `x * 1.0` goes, but `x + 0.0` stays, since it turns -0.0 into 0.0, and so does `x * 0.0`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fxhlo.transforms import editing, geometry
from fxhlo.transforms.folding.arrays import is_float
from fxhlo_maps import hlo


class Knowledge(Protocol):
    def array(self, handle: Any) -> np.ndarray | None: ...

    def uniform(self, handle: Any) -> np.ndarray | None:
        """The one number that all elements are."""


Test = Callable[[np.ndarray], Any]
Identity = Callable[[Any, Knowledge], Sequence[Any] | None]


def _is_one(x: np.ndarray) -> Any:
    return x.dtype.kind != "c" and x == 1


def _is_whole_zero(x: np.ndarray) -> Any:
    return x.dtype.kind in "biu" and x == 0


def _is_zero(sign: int) -> Test:
    return lambda x: x == 0 and math.copysign(1, float(x)) == sign if is_float(x) else _is_whole_zero(x)


def _is_all_ones(x: np.ndarray) -> Any:
    return ~x == 0


def _is_limit(sign: int) -> Test:
    def test(x: np.ndarray) -> Any:
        if x.dtype.kind in "iu":
            return x == (np.iinfo(x.dtype).max if sign > 0 else np.iinfo(x.dtype).min)
        return is_float(x) and float(x) == sign * math.inf

    return test


def _binary(neutral: Test, absorbing: Test | None = None, commutes: bool = True) -> Identity:
    def simplified(operation: Any, known: Knowledge) -> list[Any] | None:
        x, y = operation.operands
        for other, fixed in ((x, y), (y, x))[: 1 + commutes]:
            if (number := known.uniform(fixed)) is not None:
                if neutral(number):
                    return [other]
                if absorbing and absorbing(number):
                    return [fixed]
        return None

    return simplified


def _select(operation: Any, known: Knowledge) -> list[Any] | None:
    condition, then, otherwise = operation.operands
    if (truth := known.uniform(condition)) is not None:
        return [then if truth else otherwise]
    if str(then.type.element_type) == "i1" and known.uniform(then) and known.uniform(otherwise) == np.False_:
        return [condition]
    return None


def _if(operation: Any, known: Knowledge) -> list[Any] | None:
    if (truth := known.uniform(operation.operands[0])) is None:
        return None
    branch = operation.regions[0 if truth else 1]
    if [x.type for x in branch.blocks[0].operations[-1].operands] != [x.type for x in operation.results]:
        return None
    return editing.move_body(branch, [], operation)


def _part(position: int) -> Identity:
    def simplified(operation: Any, known: Knowledge) -> list[Any] | None:
        source = editing.producer(operation.operands[0])
        return [source.operands[position]] if source and source.name == "stablehlo.complex" else None

    return simplified


def _dynamic_slice(operation: Any, known: Knowledge) -> list[Any] | None:
    x, *starts = operation.operands
    firsts = [*map(known.array, starts)]
    if any(first is None for first in firsts) or not x.type.has_static_shape:
        return None
    with editing.before(operation):
        part = editing.value(x)
        for axis, (first, length) in enumerate(zip(firsts, operation.result.type.shape)):
            part = hlo.slice_axis(part, axis, min(max(int(first), 0), part.shape[axis] - length), length)  # type: ignore[arg-type]
    return [part.handle]


def _gather(operation: Any, known: Knowledge) -> list[Any] | None:
    """If each axis is read at evenly spaced positions, it is a slice, or nothing at all."""
    x, indices, shape = operation.operands[0], known.array(operation.operands[1]), operation.result.type.shape
    if indices is None or not (x.type.has_static_shape and operation.result.type.has_static_shape) or 0 in shape:
        return None
    addresses, lengths = geometry.addresses(operation), [*operation.attributes["slice_sizes"]]
    # For each axis of the operand: the first position, the step, and the result's axis along which they advance.
    runs = {axis: (0, 1, source) for axis, source in addresses.following.items() if shape[source] > 1}
    indices = indices[..., None] if addresses.vector_axis == indices.ndim else indices
    for component, axis in enumerate(addresses.indexed):
        starts = np.asarray(indices.take(component, addresses.vector_axis).clip(0).astype(np.uint64))
        starts = np.asarray(np.minimum(starts, x.type.shape[axis] - lengths[axis]), np.int64)
        steps = {at: np.unique(np.diff(starts, axis=at)) for at in range(starts.ndim) if starts.shape[at] > 1}
        moving = [(int(each[0]), addresses.points[at]) for at, each in steps.items() if each.any()]
        if any(each.size > 1 or each[0] < 0 for each in steps.values()) or len(moving) + (axis in runs) > 1:
            return None
        runs[axis] = (int(starts.flat[0]), *(moving[0] if moving else runs.get(axis, (0, 1, -1))[1:]))
    sources = [source for _, (_, _, source) in sorted(runs.items()) if source >= 0]
    if len(set(sources)) < len(sources):  # a diagonal
        return None
    with editing.before(operation):
        part = editing.value(x)
        for axis in range(part.rank):
            first, step, source = runs.get(axis, (0, 1, -1))
            part = hlo.slice_axis(part, axis, first, shape[source] if source >= 0 else 1, step)
        if sources == sorted(sources) and part.numel == math.prod(shape):
            return [hlo.reshape(part, shape).handle]
        part = hlo.reshape(part, [shape[source] for source in sources])
        part = hlo.transpose(part, sorted(range(len(sources)), key=sources.__getitem__))
        return [hlo.broadcast_in_dim(part, shape, sorted(sources)).handle]


IDENTITIES: dict[str, Identity] = {
    "add": _binary(_is_zero(-1)),
    "subtract": _binary(_is_zero(1), commutes=False),
    "multiply": _binary(_is_one, _is_whole_zero),
    "divide": _binary(_is_one, commutes=False),
    "maximum": _binary(_is_limit(-1)),
    "minimum": _binary(_is_limit(1)),
    "and": _binary(_is_all_ones, _is_whole_zero),
    "or": _binary(_is_whole_zero, _is_all_ones),
    "xor": _binary(_is_whole_zero),
    **dict.fromkeys(
        ("shift_left", "shift_right_logical", "shift_right_arithmetic"), _binary(_is_whole_zero, commutes=False)
    ),
    "select": _select,
    "if": _if,
    "real": _part(0),
    "imag": _part(1),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
}
