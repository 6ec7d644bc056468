"""XLA's sort calls a function for each comparison. These forms compare integers, and order no more than is read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms import editing
from fxhlo.transforms.editing import producer
from fxhlo.transforms.folding import arrays
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.hlo.builder import current, emit_many, string_attribute
from fxhlo_maps.rules.reductions import over_axes, sorting

_SHORTEST, _SHORTEST_TO_COUNT = 256, 2**13
_INDEX_BITS = 2**32 - 1
_LARGEST_SHARE_OF_TOP = 8  # a heap for more than an eighth of a row costs as much as a sort


def sort(op: Any, x: Value, *others: Value) -> Sequence[Value] | None:
    """For the sort that torch's ops are lowered to, which gives the values and their indices."""
    axis = op.attributes["dimension"].value
    if x.shape[axis] < _SHORTEST or 0 in x.shape:
        return None
    descending = _direction(op, x, others, axis, lambda descending: sorting.sort(x, axis, descending))
    if descending is None:
        return None
    users = [use.owner.operation for result in op.results for use in result.uses]
    keys = _keys(x, descending) if x.dtype.itemsize <= 4 else None

    def picked(order: Value) -> list[Value]:
        return [hlo.take_along(x, order, axis), order.to(others[0].dtype)]

    if keys is not None and (count := _leading(users, axis)) and count * _LARGEST_SHARE_OF_TOP <= x.shape[axis]:
        firsts = picked(_top(keys, axis, count))
        for user in users:
            user.operands[0] = firsts[user.operands[0].result_number].handle
        return None
    if keys is not None and (position := _position(users, x, axis)):
        for user in users:
            with editing.before(user):
                both = picked(_select(keys, axis, position(user)))
                user.result.replace_all_uses_with(both[user.operands[0].result_number].handle)
        return None
    if hlo.is_integer(x.dtype) and next(iter(op.results[1].uses), None) is None:
        is_long_vector = x.rank == 1 and x.numel >= _SHORTEST_TO_COUNT
        ordered = _counted_if_dense(x) if is_long_vector else _ascending(x, axis)
        return [hlo.reverse(ordered, [axis] * descending), *others]
    if keys is None:
        return None
    return picked(_ascending(_with_indices(keys, axis), axis) & _INDEX_BITS)


def extreme(op: Any, x: Value, *others: Value) -> Sequence[Value] | None:
    """For the reduction that gives the greatest or the least value of each row, and its first index."""
    if len(others) != 3 or len(op.attributes["dimensions"]) != 1:
        return None
    (axis,) = op.attributes["dimensions"]
    if x.shape[axis] < _SHORTEST or 0 in x.shape or x.dtype.itemsize > 4:
        return None
    rules = over_axes.smallest_with_index, over_axes.largest_with_index
    is_largest = _direction(op, x, others[:1], axis, lambda largest: rules[largest](x, axis, False))
    if is_largest is None:
        return None
    keys = _keys(x, descending=is_largest)
    if x.dtype.is_floating_point and not is_largest:  # NaN wins here too
        keys = hlo.select(keys == torch.iinfo(hlo.SIGNED_OF_WIDTH[x.dtype.itemsize]).max, -(2**31), keys)
    index = hlo.reduce_min(_with_indices(keys, axis), [axis], keepdim=True) & _INDEX_BITS
    return [hlo.squeeze(each, [axis]) for each in (hlo.take_along(x, index, axis), index.to(others[0].dtype))]


def _direction(op: Any, x: Value, others: Sequence[Value], axis: int, lower: Callable[[bool], Any]) -> bool | None:
    """Whether the op puts the greatest first, found by lowering both kinds again. None if it is neither."""
    if len(others) != 1 or not _counts_along(others[0].handle, axis):
        return None
    if x.dtype.is_complex or x.dtype == torch.bool or (x.dtype.is_floating_point and x.dtype.itemsize == 1):
        return None
    matches = (each for each in (False, True) if _order_of(lower(each)[0].handle.owner.operation) == _order_of(op))
    return next(matches, None)


def _with_indices(keys: Value, axis: int) -> Value:
    return keys.to(torch.int64) << 32 | hlo.iota(keys.shape, axis)


def _order_of(op: Any) -> list[Any]:
    """The comparison, as what each of its ops does to which values."""
    block = op.regions[0].blocks[0]
    values = [*block.arguments, *(result for each in block.operations for result in each.results)]
    return [
        (
            each.name,
            [*map(str, dict(each.attributes).values())],
            [x in values and values.index(x) for x in each.operands],
        )
        for each in block.operations
    ]


def _keys(x: Value, descending: bool) -> Value:
    """32-bit integers in torch's order: every NaN is last, and the two zeros are equal."""
    if x.dtype.is_floating_point:
        signed = hlo.SIGNED_OF_WIDTH[x.dtype.itemsize]
        bits, most = hlo.bitcast(x, signed).to(torch.int32), torch.iinfo(signed).max
        size, infinity = bits & most, torch.tensor(torch.inf, dtype=x.dtype, device="cpu").view(signed).item()
        keys = hlo.select(size > infinity, most, hlo.select(bits < 0, -size, size))
    else:
        keys = hlo.bitcast(x ^ 2**31, torch.int32) if x.dtype == torch.uint32 else x.to(torch.int32)
    return ~keys if descending else keys


def _ascending(x: Value, axis: int) -> Value:
    """XLA knows this comparison, and inlines it."""
    (ordered,) = hlo.sort([x], axis, lambda a, b: a[0] < b[0])
    ordered.handle.owner.attributes["is_stable"] = current().attribute("false")
    return ordered


def _counted_if_dense(x: Value) -> Value:
    """A counting sort, for integers that span less than their number, as ids and labels do."""
    least, most = (extreme(x, [0]).to(torch.int64) for extreme in (hlo.reduce_min, hlo.reduce_max))

    def at_most(numbers: Value) -> Value:
        """How many of them are at most 0, at most 1, and so on."""
        counts = hlo.scatter(hlo.full([x.numel + 1], 0, torch.int64), [numbers], [0], 1, combine=hlo.add)
        return hlo.cumulative_sum(hlo.slice_axis(counts, 0, 0, x.numel), 0)

    def counted() -> list[Value]:
        ends = at_most(x.to(torch.int64) - least)  # of each value's run
        return [(least + at_most(ends)).to(x.dtype)]

    span = most - least  # negative if it overflows
    return hlo.cond((span >= 0) & (span < x.numel), counted, lambda: [_ascending(x, 0)], [x.type])[0]


def _leading(users: Sequence[Any], axis: int) -> int | None:
    """How many of each row's first elements are read, if no others are."""
    is_sliced = users and all(user.name == "stablehlo.slice" for user in users)
    return max(user.attributes["limit_indices"][axis] for user in users) if is_sliced else None


def _top(keys: Value, axis: int, count: int) -> Value:
    """The indices of the least keys. XLA's kernel wants the greatest floats, which it orders by their bits."""
    rows = hlo.move_axis(keys, axis, -1)
    bits = hlo.select(rows < 0, ~rows, rows | -(2**31))
    matrix = hlo.reshape(hlo.bitcast(bits, torch.float32), [rows.numel // rows.shape[-1], rows.shape[-1]])
    types = [TensorType((matrix.shape[0], count), dtype) for dtype in (torch.float32, torch.int32)]
    _, order = emit_many("custom_call", [matrix], types, call_target_name=string_attribute("TopK"))
    return hlo.move_axis(hlo.reshape(order, [*rows.shape[:-1], count]), -1, axis)


def _position(users: Sequence[Any], x: Value, axis: int) -> Any:
    """If each user reads one element of every row: a function from the user to the positions of those."""
    shape = list(hlo.replaced(x.shape, axis, 1))

    def position(user: Any) -> Value:
        if user.name == "stablehlo.slice":
            return hlo.full(shape, user.attributes["start_indices"][axis], torch.int32)
        index = editing.value(user.operands[1])
        index = index if index.rank == x.rank else hlo.select_index(index, x.rank, axis)
        return hlo.clamp(index, 0, x.shape[axis] - 1).to(torch.int32)

    def reads_one(user: Any) -> bool:
        if len(user.results) != 1 or user.result.type.shape != shape:
            return False
        return user.name == "stablehlo.slice" or (user.name == "stablehlo.gather" and _takes_along(user, x.rank, axis))

    return position if 0 < len(users) <= 2 and all(map(reads_one, users)) else None


def _takes_along(gather: Any, rank: int, axis: int) -> bool:
    """Whether this is `hlo.take_along`, whose other coordinates are each element's own."""
    numbers = stablehlo.GatherDimensionNumbers(gather.attributes["dimension_numbers"])
    if list(numbers.start_index_map) != list(range(rank)) or numbers.offset_dims or numbers.index_vector_dim != rank:
        return False
    stack = producer(gather.operands[1])
    parts = [] if stack is None or stack.name != "stablehlo.concatenate" else list(stack.operands)
    return rank == 1 or (len(parts) == rank and all(_counts_along(x, at) for at, x in enumerate(parts) if at != axis))


def _counts_along(handle: Any, axis: int) -> bool:
    """Whether each element is its own position along this axis: an `iota`, or what folding has made of one."""
    source: Any = producer(handle)
    shape = handle.type.shape
    name = source.name.removeprefix("stablehlo.") if source else None
    if name == "iota":
        return source.attributes["iota_dimension"].value == axis
    if name == "reshape":
        return (
            source.operands[0].type.shape == shape[:-1]
            and axis < len(shape) - 1
            and _counts_along(source.operands[0], axis)
        )
    if name == "broadcast_in_dim" and axis in (axes := list(source.attributes["broadcast_dimensions"])):
        inner = axes.index(axis)
        return source.operands[0].type.shape[inner] == shape[axis] and _counts_along(source.operands[0], inner)
    if name == "broadcast_in_dim":
        return shape[axis] == 1 and (values := editing.constant_values(handle)) is not None and not values.any()
    return name == "constant" and np.array_equal(arrays.read(source), np.indices(shape)[axis])


def _select(keys: Value, axis: int, position: Value) -> Value:
    """The index of the element that a stable sort puts at this position of each row. It is found bit by bit."""
    unsigned, indices = hlo.bitcast(keys, torch.uint32) ^ 2**31, hlo.iota(keys.shape, axis, torch.uint32)

    def count(truths: Value) -> Value:
        return hlo.reduce_sum(truths.to(torch.int32), [axis], keepdim=True)

    def at_position(numbers: Value, wanted: Value, bits: int) -> Value:
        def settle(bit: Value, found: Value) -> list[Value]:
            trial = found | bit
            return [bit >> 1, hlo.select(count(numbers < trial) <= wanted, trial, found)]

        start = hlo.as_value(1 << (bits - 1), torch.uint32), hlo.full(wanted.shape, 0, torch.uint32)
        return hlo.while_loop(lambda bit, _: bit > 0, settle, start)[1]

    key = at_position(unsigned, position, 32)
    equals, earlier = hlo.select(unsigned == key, indices, 2**32 - 1), position - count(unsigned < key)
    first = hlo.reduce_min(equals, [axis], keepdim=True)
    (index,) = hlo.cond(
        hlo.reduce_any(earlier > 0, range(keys.rank)),
        lambda: [at_position(equals, earlier, keys.shape[axis].bit_length())],
        lambda: [first],
        [first.type],
    )
    return index.to(torch.int32)
