"""What views and literals mean once no tensor shares memory with another."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from fxhlo_maps import hlo
from fxhlo_maps.decompositions.table import decomposition
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.schemas import Op, bind, overloads

aten = torch.ops.aten


@decomposition(aten.lift_fresh_copy, aten.lift_fresh, aten.lift)
def fresh_literal(literal: Tensor) -> Tensor:
    return literal.clone()


@decomposition(torch.ops.prims.resize)
def resize(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.resize_(shape)


def _overloads(names: str) -> set[Op]:
    return {overload for name in names.split() for overload in overloads(getattr(aten, name))}


_KEEP_ORDER = _overloads(
    "alias detach view reshape _unsafe_view view_as reshape_as flatten unflatten ravel squeeze unsqueeze contiguous to "
    "type_as dropout"
) - {aten.view.dtype}
_SPLITS = _overloads("split split_with_sizes chunk unsafe_split unsafe_split_with_sizes unsafe_chunk")


def _put_narrowed(base: Tensor, new: Tensor, axis: int, start: int, length: int) -> Tensor:
    start = start + base.shape[axis] * torch.sym_min(torch.sym_max(-start, 0), 1)
    return base.slice_scatter(new, axis, start, start + length)


# For a view, the base with `new` in the view's place. The view's own arguments follow.
_INVERSES = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.narrow.default: _put_narrowed,
    aten.diagonal.default: aten.diagonal_scatter.default,
    aten.mT.default: lambda base, new: new.mT,
    aten.t.default: lambda base, new: new.t(),
    aten.transpose.int: lambda base, new, first, second: new.transpose(first, second),
    aten.permute.default: lambda base, new, order: new.movedim(list(range(len(order))), list(order)),
    aten.movedim.int: lambda base, new, source, destination: new.movedim(destination, source),
    aten.view.dtype: lambda base, new, dtype: new.view(base.dtype),
    aten.view_as_real.default: lambda base, new: torch.view_as_complex(new),
    aten.view_as_complex.default: lambda base, new: torch.view_as_real(new),
    aten.real.default: lambda base, new: torch.complex(new, base.imag) if base.is_complex() else new,
    aten.imag.default: lambda base, new: torch.complex(base.real, new),
    aten.conj.default: lambda base, new: new.conj_physical(),
    aten._conj.default: lambda base, new: new.conj_physical(),
    aten._neg_view.default: lambda base, new: -new,
}
_CONJUGATING = {aten.mH.default, aten.matrix_H.default, aten.adjoint.default}


def is_invertible(view: Op) -> bool:
    """Whether a view is known to show no element twice, so that it reads back what is written through it."""
    return view in _KEEP_ORDER or view in _SPLITS or view in _INVERSES or view is aten.unbind.int


@decomposition()
def write_through(
    base: Tensor, new: Tensor, view: Op, args: Sequence[Any], kwargs: Mapping[str, Any], index: int | None
) -> Tensor:
    """`base` after `view(*args, **kwargs)`, or that call's result number `index`, is overwritten by `new`.

    In `args`, `...` stands for the base.
    """

    def viewed(tensor: Tensor) -> Any:
        return view(*map_aggregate(args, lambda leaf: tensor if leaf is ... else leaf), **kwargs)

    if view in _KEEP_ORDER:
        return new.reshape(base.shape)
    if view in _INVERSES:
        return _INVERSES[view](base, new, *args[1:], **kwargs)
    if view is aten.unbind.int:
        return base.select_scatter(new, bind(view, args, kwargs)["dim"], index)
    if view in _SPLITS and index is not None:
        pieces = list(viewed(base))
        pieces[index] = new
        return torch.cat(pieces, bind(view, args, kwargs)["dim"])
    # Any other view says where its elements lie when it is taken of their positions. It may show one element twice, as
    # `expand` does, and then the copy that has not changed must not undo the write: it goes to a spare place.
    size = base.numel()
    results = viewed(base), viewed(torch.arange(size).view(base.shape))
    old, positions = results if index is None else [result[index] for result in results]
    positions = torch.where(_same_bits(new, old), size, positions)
    new = new.conj_physical() if view in _CONJUGATING else new
    return aten._unsafe_index_put(_lengthened(base.flatten(), 1), [positions], new)[:size].view(base.shape)


def _same_bits(a: Tensor, b: Tensor) -> Tensor:
    if a.is_complex():
        a, b = a.resolve_conj(), b.resolve_conj()
        return _same_bits(a.real, b.real) & _same_bits(a.imag, b.imag)
    bits = hlo.SIGNED_OF_WIDTH[a.itemsize]
    return a.view(bits) == b.view(bits) if a.is_floating_point() else a == b


def _lengthened(vector: Tensor, count: int) -> Tensor:
    return torch.cat([vector, vector.new_zeros(count)])


@decomposition()
def read_storage(
    owner: Tensor, layout: Sequence[int], shape: Sequence[int], strides: Sequence[int], start: int
) -> Tensor:
    """`as_strided` on the memory of `owner`, whose storage offset and strides are `layout`."""
    offset, *steps = layout
    order = _memory_order(owner, steps)
    first = start - offset
    if any(statically_known_true(size == 0) for size in shape):
        return owner.new_empty(shape)
    if first < 0 or first + sum((size - 1) * stride for size, stride in zip(shape, strides)) >= owner.numel():
        raise UnsupportedError("as_strided reads memory outside the tensor that it is given")
    positions = torch.full((), first)
    for size, stride in zip(shape, strides):
        positions = positions[..., None] + torch.arange(size) * stride
    return aten._unsafe_index(owner.permute(order).reshape(-1), [positions])


@decomposition()
def resize_storage(owner: Tensor, steps: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """`resize_` of a tensor with the strides `steps`. It keeps the order of memory, and adds to its end."""
    memory = owner.permute(_memory_order(owner, steps)).reshape(-1)
    return read_storage(_lengthened(memory, math.prod(shape)), (0, 1), shape, strides, 0)


def _memory_order(tensor: Tensor, strides: Sequence[int]) -> list[int]:
    """The axes from outermost to innermost."""
    order = [axis for axis, size in enumerate(tensor.shape) if statically_known_true(size == 1)]
    step = 1
    while len(order) < tensor.dim():
        axis = next(
            (axis for axis in reversed(range(tensor.dim())) if axis not in order and strides[axis] == step), None
        )
        if axis is None and tensor.numel() != 0:
            raise UnsupportedError(
                "as_strided reads a tensor with gaps or overlaps in memory, which a module cannot see"
            )
        if axis is None:
            return list(range(tensor.dim()))
        order.insert(0, axis)
        step *= tensor.shape[axis]
    return order
