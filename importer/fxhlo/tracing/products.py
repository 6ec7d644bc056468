"""Gradients of `einsum`, `matmul` and `linear`, as more einsums.

Autograd would differentiate the reshapes and the `bmm` that eager makes of them. Kept whole, they are `dot_general`s on
the model's own axes in both passes, which is also what lets a partitioner follow a sharded batch or head.
"""

import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxhlo.adapters import autograd
from fxhlo_maps.rules.linalg.einsum import Label, parse
from fxhlo_maps.schemas import Op

aten, prims = torch.ops.aten, torch.ops.prims


class _Product(torch.autograd.Function):
    """`compute()`, which gives `einsum(equation, *operands) + bias`."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], equation: str, bias: Any, *operands: Tensor) -> Tensor:
        ctx.labels, ctx.output = parse(equation, [operand.dim() for operand in operands])
        ctx.types = [(each.shape, each.dtype) for each in operands]
        ctx.bias_shape = None if bias is None else bias.shape
        # As in eager, an operand that no gradient needs may be overwritten later.
        needed = [any(each.requires_grad for each in _without(operands, index)) for index in range(len(operands))]
        ctx.save_for_backward(*(operand if keep else None for operand, keep in zip(operands, needed)))
        with autograd.below_autograd():
            return compute()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, _, for_bias, *wanted = ctx.needs_input_grad
        operands, gradients = ctx.saved_tensors, list[Tensor | None]()
        for index, (labels, (shape, dtype)) in enumerate(zip(ctx.labels, ctx.types)):
            if not wanted[index]:
                gradients.append(None)
                continue
            factors = [gradient, *(other.conj() for other in _without(operands, index))]
            result = _gradient(factors, [ctx.output, *_without(ctx.labels, index)], labels, shape)
            gradients.append(result if dtype.is_complex else result.real)
        return None, None, gradient.sum_to_size(ctx.bias_shape) if for_bias else None, *gradients


def _without(items: Sequence[Any], index: int) -> list[Any]:
    return [*items[:index], *items[index + 1 :]]


def _gradient(factors: list[Tensor], terms: list[list[Label]], labels: list[Label], shape: Sequence[int]) -> Tensor:
    """The product of all the other factors, spread over the axes of the operand that has `labels`."""
    present = dict.fromkeys(label for term in terms for label in term)
    letters = dict(zip(present, string.ascii_letters))
    stretched = {label for term, x in zip(terms, factors) for label, size in zip(term, x.shape) if not _is_one(size)}
    # An axis of size 1 that was broadcast is summed over, and one that the others lack gets the same value throughout.
    kept = [
        axis
        for axis, label in enumerate(labels)
        if label in present and labels.index(label) == axis and not (_is_one(shape[axis]) and label in stretched)
    ]
    inputs = ",".join("".join(map(letters.__getitem__, term)) for term in terms)
    result = aten.einsum.default(f"{inputs}->{''.join(letters[labels[axis]] for axis in kept)}", factors)
    if len(kept) < len(labels) or result.shape != shape:
        result = _Spread.apply(result, shape, kept)
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) != axis:  # a repeated label reads the diagonal alone
            steps = torch.arange(shape[axis], device=result.device)
            on_diagonal = _Spread.apply(steps, shape, [axis]) == _Spread.apply(steps, shape, [first])
            result = torch.where(on_diagonal, result, 0)
    return result


class _Spread(torch.autograd.Function):
    """`broadcast_in_dim`, for which torch has no gradient. A gradient penalty needs one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int], axes: list[int]) -> Tensor:
        ctx.shape, ctx.new_axes = x.shape, [axis for axis in range(len(shape)) if axis not in axes]
        with autograd.below_autograd():
            return prims.broadcast_in_dim.default(x, shape, axes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return (gradient.sum(ctx.new_axes) if ctx.new_axes else gradient).sum_to_size(ctx.shape), None, None


def _is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def _einsum(equation: str, operands: list[Tensor], *, path: list[int] | None = None) -> Tensor:
    return _Product.apply(lambda: aten.einsum.default(equation, operands, path=path), equation, None, *operands)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    rows, columns = "i" * (a.dim() > 1), "k" * (b.dim() > 1)
    equation = f"...{rows}j,...j{columns}->...{rows}{columns}"
    return _Product.apply(lambda: aten.matmul.default(a, b), equation, None, a, b)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    equation = "...i,oi->...o" if weight.dim() == 2 else "...i,i->..."
    return _Product.apply(lambda: aten.linear.default(x, weight, bias), equation, bias, x, weight)


KERNELS: dict[Op, Callable[..., Any]] = {
    aten.einsum.default: _einsum,
    aten.matmul.default: _matmul,
    aten.linear.default: _linear,
}
