"""What views and literals mean once no tensor shares memory with another."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxhlo_maps.decompositions.table import decomposition
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.schemas import Op, overloads

aten = torch.ops.aten


@decomposition(aten.lift_fresh_copy, aten.lift_fresh, aten.lift)
def fresh_literal(literal: Tensor) -> Tensor:
    return literal.clone()


_KEEP_ORDER = {
    overload
    for name in "alias detach view reshape _unsafe_view view_as reshape_as flatten unflatten ravel squeeze unsqueeze "
    "contiguous to type_as dropout".split()
    for overload in overloads(getattr(aten, name))
} - {aten.view.dtype}

# For a view, the base with `new` in the view's place. The view's own arguments follow.
_INVERSES = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.t.default: lambda base, new: new.t(),
    aten.transpose.int: lambda base, new, first, second: new.transpose(first, second),
    aten.permute.default: lambda base, new, order: new.movedim(list(range(len(order))), list(order)),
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


@decomposition()
def write_through(
    base: Tensor, new: Tensor, view: Op, args: Sequence[Any], kwargs: Mapping[str, Any], index: int | None
) -> Tensor:
    """`base` after `view(base, *args, **kwargs)`, or that call's result number `index`, is overwritten by `new`."""
    if view in _KEEP_ORDER:
        return new.reshape(base.shape)
    if view in _INVERSES:
        return _INVERSES[view](base, new, *args, **kwargs)
    # Any other view says where its elements lie when it is taken of their positions.
    positions = view(torch.arange(base.numel()).view(base.shape), *args, **kwargs)
    positions = positions if index is None else positions[index]
    new = new.conj_physical() if view in _CONJUGATING else new
    return base.flatten().index_put((positions,), new).view(base.shape)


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
    return torch.embedding(owner.permute(order).reshape(-1, 1), positions).squeeze(-1)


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
