"""Works out an op whose operands are all constants.

StableHLO's own folder is not in jaxlib, and its interpreter would take longer than the rest of an import.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo
from numpy.lib.stride_tricks import sliding_window_view

from fxhlo.transforms import editing, geometry
from fxhlo.transforms.folding import arrays, elementwise
from fxhlo.transforms.folding.arrays import compact
from fxhlo.transforms.folding.elementwise import NotFolded, extended, require, rounded
from fxhlo_maps import hlo

Array = np.ndarray
WORK = 2**16  # so many elements are worked out on the chance that what follows from them is small
_TERMS = 2**20  # of all the sums in one op
_DEPTH = 12


def evaluated(operation: Any, operands: Sequence[Array], most: int = WORK) -> list[Array] | None:
    """None if the op is not one that we fold, or would fill more than `most` elements."""
    name, kinds = operation.name.removeprefix("stablehlo."), [result.type for result in operation.results]
    if name not in NAMES or not all(kind.has_static_shape and editing.has_dtype(kind) for kind in kinds):
        return None
    shape, dtype = tuple(kinds[0].shape), hlo.numpy_dtype(editing.dtype_in(kinds[0]))
    try:
        with np.errstate(all="ignore"):
            if name in _VIEWS:
                return [_VIEWS[name](operation, shape, dtype, *operands)]
            if name in elementwise.NAMES:
                few = [*map(compact, operands)]
                require(math.prod(np.broadcast_shapes(*(x.shape for x in few))) <= most)
                return [np.broadcast_to(elementwise.apply(operation, name, dtype, *few), shape)]
            if name == "reshape" and (
                compact(operands[0]).size == 1 or operands[0].squeeze().shape == _squeezed(shape)
            ):
                return [operands[0].reshape(shape)]
            require(math.prod(shape) <= most)
            results = _OTHERS[name](operation, shape, *operands)
            return results if isinstance(results, list) else [np.asarray(results)]
    except NotFolded:
        return None


def known(handle: Any, depth: int = _DEPTH) -> Array | None:
    """The elements of a value that follows from constants in a few steps."""
    source = editing.producer(handle)
    if not depth or source is None or source.name.removeprefix("stablehlo.") not in NAMES:
        return None
    operands = []
    for operand in source.operands:
        operands.append(known(operand, depth - 1))
        if operands[-1] is None:
            return None
    results = evaluated(source, operands, _TERMS)  # type: ignore[arg-type]
    return results[handle.result_number] if results else None


def known_number(handle: Any) -> Any:
    """The Python number that all elements of a value are, or None."""
    source = editing.producer(handle)
    array = known(source.operands[0] if source and source.name.endswith("dynamic_broadcast_in_dim") else handle)
    few = None if array is None else arrays.without_repeats(array)
    return None if few is None or few.size != 1 else few.item()


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _iota(operation: Any, shape: Any, dtype: np.dtype) -> Array:
    axis = operation.attributes["iota_dimension"].value
    require(math.prod(shape) > 0 and shape[axis] <= _TERMS)
    return np.broadcast_to(placed(rounded(np.arange(shape[axis]), dtype), [axis], len(shape)), shape)


def placed(x: Array, axes: Sequence[int], rank: int) -> Array:
    """With its axes at these places among `rank`, and the others of size 1."""
    x = x.transpose(sorted(range(x.ndim), key=axes.__getitem__))
    return x[(*(slice(None) if axis in axes else None for axis in range(rank)), ...)]


def _broadcast(operation: Any, shape: Any, dtype: np.dtype, x: Array) -> Array:
    return np.broadcast_to(
        placed(x, [*operation.attributes["broadcast_dimensions"]], len(shape)) if x.ndim else x, shape
    )


def _slice(operation: Any, shape: Any, dtype: np.dtype, x: Array) -> Array:
    bounds = (operation.attributes[name] for name in ("start_indices", "limit_indices", "strides"))
    index: Any = (*map(slice, *bounds), ...)
    return x[index]


def _transpose(operation: Any, shape: Any, dtype: np.dtype, x: Array) -> Array:
    return x.transpose([*operation.attributes["permutation"]])


def _reverse(operation: Any, shape: Any, dtype: np.dtype, x: Array) -> Array:
    return np.asarray(np.flip(x, tuple(operation.attributes["dimensions"])))


def _reshape(operation: Any, shape: Any, x: Array) -> Array:
    return x.reshape(shape)


def _window(x: Array, shape: Sequence[int], starts: Sequence[Array]) -> tuple[Any, ...]:
    firsts = [min(max(int(start), 0), whole - size) for start, whole, size in zip(starts, x.shape, shape)]
    return (*(slice(first, first + size) for first, size in zip(firsts, shape)), ...)


def _update_slice(operation: Any, shape: Any, x: Array, update: Array, *starts: Array) -> Array:
    x = x.copy()
    x[_window(x, update.shape, starts)] = update
    return x


def _padded(x: Array, fill: Array, low: Sequence[int], high: Sequence[int], interior: Sequence[int]) -> Array:
    for axis, (before, after, gap) in enumerate(zip(low, high, interior)):
        if before or after or gap:
            size = x.shape[axis]
            positions = before + np.arange(size) * (gap + 1)
            length = before + size + max(size - 1, 0) * gap + after
            inside, source = (positions >= 0) & (positions < length), np.moveaxis(x, axis, 0)
            whole = np.full((length, *source.shape[1:]), fill)
            whole[positions[inside]] = source[inside]
            x = np.moveaxis(whole, 0, axis)
    return x


def _pad(operation: Any, shape: Any, x: Array, fill: Array) -> Array:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    return _padded(x, fill, *(operation.attributes[name] for name in names))


def _positions(addresses: geometry.Addresses, indices: Array, shape: Sequence[int], lasts: Any = None) -> list[Array]:
    """Along each axis of the operand. A gather clamps the starts of its windows, to `lasts`."""
    require(indices.dtype != np.uint64)
    positions = [np.zeros([1] * len(shape), np.int64)] * addresses.rank
    for axis, source in addresses.following.items():
        positions[axis] = placed(np.arange(shape[source]), [source], len(shape))
    indices = indices[..., None] if addresses.vector_axis == indices.ndim else indices
    for component, axis in enumerate(addresses.indexed):
        starts = np.asarray(indices.take(component, addresses.vector_axis), np.int64)
        starts = np.asarray(starts if lasts is None else starts.clip(0, lasts[axis]))
        positions[axis] = positions[axis] + placed(starts, addresses.points, len(shape))
    return [np.broadcast_to(each, shape) for each in positions]


def _gather(operation: Any, shape: Any, x: Array, indices: Array) -> Array:
    require(x.size and math.prod(shape))
    lasts = [size - length for size, length in zip(x.shape, operation.attributes["slice_sizes"])]
    return np.broadcast_to(x[tuple(_positions(geometry.addresses(operation), indices, shape, lasts))], shape)


def _scatter(operation: Any, shape: Any, x: Array, *others: Array) -> Array:
    require(len(others) == 2 and x.size and x.ndim and 0 < others[1].size <= WORK)
    indices, updates = others
    positions = _positions(geometry.addresses(operation), indices, updates.shape)
    inside = np.all([(each >= 0) & (each < size) for each, size in zip(positions, x.shape)], 0).ravel()
    places = np.ravel_multi_index([each.ravel()[inside] for each in positions], x.shape)
    flat, updates = x.flatten(), updates.ravel()[inside]
    while places.size:  # the first update to each place, then the second
        targets, firsts = np.unique(places, return_index=True)
        (flat[targets],) = _applied(operation.regions[0], flat[targets], updates[firsts])
        places, updates = np.delete(places, firsts), np.delete(updates, firsts)
    return flat.reshape(shape)


def _applied(region: Any, *arguments: Array) -> list[Array]:
    """The body of a `reduce` or its kin, on whole arrays."""
    *body, end = region.blocks[0].operations
    values = dict(zip(region.blocks[0].arguments, arguments))

    def operands(operation: Any) -> list[Any]:
        found = [values[x] if x in values else known(x) for x in operation.operands]
        require(all(x is not None for x in found))
        return found

    for each in (view.operation for view in body if view.operation.name != "stablehlo.constant"):
        require((name := each.name.removeprefix("stablehlo.")) in elementwise.NAMES)
        values[each.result] = elementwise.apply(
            each, name, hlo.numpy_dtype(editing.dtype_of(each.result)), *operands(each)
        )
    return [np.broadcast_to(x, np.broadcast_shapes(*(y.shape for y in arguments))) for x in operands(end)]


def _folded(operation: Any, shape: Any, terms: Sequence[Array], starts: Sequence[Array]) -> list[Array]:
    """The elements for each result are those of the axes after the first `len(shape)`."""
    require(0 < terms[0].size <= _TERMS and (terms[0].itemsize > 1 or terms[0].dtype.kind in "biu"))
    terms = [x.reshape(*shape, -1) for x in terms]
    terms = [np.concatenate([np.full((*shape, 1), start), x], -1) for start, x in zip(starts, terms)]
    for name, function in (("add", np.add), ("multiply", np.multiply)):
        if editing.folds_by(operation, name) and terms[0].dtype.kind in "fVc":  # in no fixed order, so rounded once
            return [rounded(function.reduce(extended(terms[0]), -1, initial=None), terms[0].dtype)]
    while (count := terms[0].shape[-1]) > 1:
        pairs = _applied(operation.regions[0], *(x[..., at : count - 1 + at : 2] for at in (0, 1) for x in terms))
        terms = [np.concatenate([pair, x[..., count - count % 2 :]], -1) for pair, x in zip(pairs, terms)]
    return [x[..., 0] for x in terms]


def _reduce(operation: Any, shape: Any, *operands: Array) -> list[Array]:
    count, axes = len(operands) // 2, [*operation.attributes["dimensions"]]
    terms = [np.moveaxis(x, axes, range(len(shape), x.ndim)) for x in operands[:count]]
    return _folded(operation, shape, terms, operands[count:])


def _reduce_window(operation: Any, shape: Any, *operands: Array) -> list[Array]:
    count, (lengths, strides, gaps, spreads, low, high) = len(operands) // 2, geometry.windows(operation)
    require(math.prod(shape) and shape)
    spans, steps = [(n - 1) * gap + 1 for n, gap in zip(lengths, gaps)], [slice(0, None, n) for n in strides + gaps]
    require(math.prod(shape) * math.prod(lengths) <= _TERMS and operands[0].size <= _TERMS)
    padded = [_padded(x, start, low, high, [n - 1 for n in spreads]) for x, start in zip(operands, operands[count:])]
    return _folded(operation, shape, [sliding_window_view(x, spans)[tuple(steps)] for x in padded], operands[count:])


def _sort(operation: Any, shape: Any, *operands: Array) -> list[Array]:
    """An element's place is the number of those that come before it."""
    axis = operation.attributes["dimension"].value
    require(0 < math.prod(shape) * shape[axis] <= _TERMS)
    rows = [np.moveaxis(x, axis, -1) for x in operands]
    (before,) = _applied(operation.regions[0], *(side for x in rows for side in (x[..., :, None], x[..., None, :])))
    is_tie = ~before & ~before.swapaxes(-1, -2)
    order = (before | np.triu(is_tie, 1)).sum(-2).argsort(-1, kind="stable")
    return [np.moveaxis(np.take_along_axis(x, order, -1), -1, axis) for x in rows]


def _dot_general(operation: Any, shape: Any, a: Array, b: Array) -> Array:
    """Its sums have no fixed order, so they are rounded once."""
    numbers = stablehlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"])
    dtype = hlo.numpy_dtype(editing.dtype_of(operation.result))
    terms = math.prod(a.shape[axis] for axis in numbers.lhs_contracting_dimensions)
    require(0 < math.prod(shape) * terms <= _TERMS and dtype.kind != "b" and (a.itemsize > 1 or a.dtype.kind in "iu"))

    def rows(x: Array, batch: list[int], summed: list[int]) -> Array:
        x = x.transpose([*batch, *(axis for axis in range(x.ndim) if axis not in batch + summed), *summed])
        return extended(x.astype(dtype)).reshape(math.prod(x.shape[: len(batch)]), -1, terms)

    left = rows(a, numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions)
    right = rows(b, numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions)
    return rounded(left @ right.swapaxes(1, 2), dtype).reshape(shape)


_VIEWS: dict[str, Callable[..., Array]] = {
    "constant": lambda operation, *_: arrays.read(operation),
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "reverse": _reverse,
    "slice": _slice,
    "dynamic_slice": lambda operation, shape, dtype, x, *starts: x[_window(x, shape, starts)],
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "concatenate": lambda operation, shape, *parts: np.concatenate(parts, operation.attributes["dimension"].value),
    "dynamic_update_slice": _update_slice,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "sort": _sort,
    "dot_general": _dot_general,
}
NAMES = {*_VIEWS, *_OTHERS, *elementwise.NAMES}
