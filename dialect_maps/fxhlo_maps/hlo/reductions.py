"""Ops that combine the elements along axes: reduce, windows, running totals and sort."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import channels, sizes
from fxhlo_maps.hlo.builder import Region, array_attribute, emit_many, listed
from fxhlo_maps.hlo.dtypes import TensorType, highest, lowest
from fxhlo_maps.hlo.value import Operand, Value

# Takes one element of each value, twice over, and gives one of each.
Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


def _combiner(values: Sequence[Value], combine: Combine) -> Region:
    scalars = [TensorType((), value.dtype) for value in values]
    return Region(scalars * 2, lambda *both: combine(both[: len(values)], both[len(values) :]))


def _identities(values: Sequence[Value], identities: Sequence[Operand]) -> list[Value]:
    return [hlo.as_value(identity, value.dtype) for value, identity in zip(values, identities, strict=True)]


def reduce(
    values: Sequence[Value], identities: Sequence[Operand], axes: Sequence[int], combine: Combine, keepdim: bool = False
) -> list[Value]:
    """Reduce several values of one shape together. `combine` must be associative and commutative."""
    if not axes:
        return list(values)
    shape = values[0].shape
    order = list(range(len(shape)))
    if channels.stay_last(*values):
        order, values = channels.last_order(len(shape)), list(map(channels.channels_last, values))
    kept = [axis for axis in order if axis not in axes]
    types = [TensorType(tuple(shape[axis] for axis in kept), value.dtype) for value in values]
    operands = [*values, *_identities(values, identities)]
    body = _combiner(values, combine)
    results = emit_many("reduce", operands, types, [body], dimensions=array_attribute(sorted(map(order.index, axes))))
    results = [hlo.transpose(result, map(kept.index, sorted(kept))) for result in results]
    if not keepdim:
        return results
    return [hlo.reshape(result, [1 if axis in axes else size for axis, size in enumerate(shape)]) for result in results]


def _reduction(name: str, identity: Callable[[torch.dtype], Operand]) -> Callable[..., Value]:
    def apply(x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
        return reduce([x], [identity(x.dtype)], axes, lambda a, b: [getattr(hlo, name)(*a, *b)], keepdim)[0]

    return apply


_plain_sum = _reduction("add", lambda dtype: 0)
reduce_product = _reduction("multiply", lambda dtype: 1)
reduce_max = _reduction("maximum", lowest)
reduce_min = _reduction("minimum", highest)
reduce_any = _reduction("bitwise_or", lambda dtype: False)
reduce_all = _reduction("bitwise_and", lambda dtype: True)


def reduce_sum(x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
    if channels.is_global_pooling(x, axes):
        totals = channels.sum_pixels(x)
        return hlo.reshape(totals, [*totals.shape, *[1] * len(axes)]) if keepdim else totals
    return _plain_sum(x, axes, keepdim)


def reduce_window(
    values: Sequence[Value],
    identities: Sequence[Operand],
    combine: Combine,
    window: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Sequence[tuple[sizes.Size, sizes.Size]] | None = None,
    dilations: Sequence[int] | None = None,
) -> list[Value]:
    """Reduce each window of a static size, padding with the identities. Every list has one entry for each axis."""
    rank = values[0].rank
    strides, dilations, padding = strides or [1] * rank, dilations or [1] * rank, padding or [(0, 0)] * rank
    if channels.any_channels_last(values):
        lists = map(channels.in_last_order, (window, strides, padding, dilations))
        results = _reduce_window(list(map(channels.channels_last, values)), identities, combine, *lists)
        return list(map(channels.channels_first, results))
    return _reduce_window(values, identities, combine, window, strides, padding, dilations)


def _reduce_window(
    values: Sequence[Value], identities: Sequence[Operand], combine: Combine, *lists: Any
) -> list[Value]:
    window, strides, padding, dilations = lists
    rank, starts = values[0].rank, _identities(values, identities)
    padding = [(sizes.plain(low), sizes.plain(high)) for low, high in padding]
    if not all(map(sizes.is_static, padding)):
        values = [hlo.pad(value, start, *zip(*padding)) for value, start in zip(values, starts)]
        padding = [(0, 0)] * rank
    shape = tuple(map(window_count, values[0].shape, window, strides, padding, dilations))
    return emit_many(
        "reduce_window",
        [*values, *starts],
        [TensorType(shape, value.dtype) for value in values],
        [_combiner(values, combine)],
        window_dimensions=array_attribute(window),
        window_strides=array_attribute(strides),
        window_dilations=array_attribute(dilations),
        padding=padding_attribute(padding),
    )


def window_count(
    size: sizes.Size, window: sizes.Size, stride: int, padding: Sequence[sizes.Size], dilation: int
) -> sizes.Size:
    count = sizes.plain(sizes.floor_divide(sizes.plain(size + sum(padding) - dilation * (window - 1) - 1), stride) + 1)
    return max(count, 0) if isinstance(count, int) else count


def padding_attribute(padding: Sequence[Sequence[int]]) -> str:
    return f"dense<{listed(map(listed, padding)) if padding else ''}> : tensor<{len(padding)}x2xi64>"


def cumulative(values: Sequence[Value], axis: int, combine: Combine) -> list[Value]:
    """Running results of an associative `combine`, which gets whole tensors: the earlier ones, then the later.

    Each round doubles the span that an element covers, so a loop of log2(length) rounds serves any length.
    """
    shape = values[0].shape
    if shape[axis] in (0, 1):
        return list(values)

    def double(span: Value, *totals: Value) -> list[Value]:
        source = hlo.arange(shape[axis]) - span
        earlier = [hlo.take(total, hlo.maximum(source, 0), axis) for total in totals]
        joined = combine(earlier, totals)
        inside = [hlo.broadcast_in_dim(source >= 0, total.shape, [axis]) for total in totals]
        return [span * 2, *map(hlo.select, inside, joined, totals)]

    return hlo.while_loop(lambda span, *_: span < shape[axis], double, [hlo.as_value(1, hlo.INDEX), *values])[1:]


def cumulative_sum(x: Value, axis: int) -> Value:
    length = x.shape[axis]
    if not isinstance(length, int) or length <= 1:
        return cumulative([x], axis, lambda a, b: [a[0] + b[0]])[0]
    # Compilers know this window for a running total.
    padding = [(length - 1 if other == axis else 0, 0) for other in range(x.rank)]
    return reduce_window([x], [0], lambda a, b: [a[0] + b[0]], hlo.replaced([1] * x.rank, axis, length), None, padding)[
        0
    ]


def sort(
    values: Sequence[Value], axis: int, before: Callable[[Sequence[Value], Sequence[Value]], Value]
) -> list[Value]:
    """Sort several values of one shape together, stably. `before` compares one element of each with another."""
    scalars = [TensorType((), value.dtype) for value in values for _ in range(2)]
    order = Region(scalars, lambda *pairs: [before(pairs[0::2], pairs[1::2])])
    types = [value.type for value in values]
    return emit_many("sort", values, types, [order], dimension=f"{axis} : i64", is_stable="true")
