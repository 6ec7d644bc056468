"""Folds batch norm into the constant weights of the convolution or the matrix product before it.

This is the one fold that rounds otherwise: `(x @ w + b) * s + t` becomes `x @ (w * s) + (b * s + t)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms import editing
from fxhlo.transforms.folding.evaluation import placed
from fxhlo.transforms.folding.identities import Knowledge
from fxhlo_maps.hlo.builder import current


class _PerChannel(NamedTuple):
    """The operand of an op that is a broadcast of one number for each position on an axis."""

    broadcast: Any
    numbers: np.ndarray
    axis: int | None  # None if there is but one
    other: Any


def fold(multiply: Any, known: Knowledge, is_inverse_deviation: Callable[[Any], bool], stored: Any) -> list[Any] | None:
    """What replaces the product with the scale. `stored(array)` gives a new constant."""
    scale, users = _per_channel(multiply, known), [use.owner.operation for use in multiply.result.uses]
    if not (scale and is_inverse_deviation(scale.broadcast.operands[0])) or [x.name for x in users] != [
        "stablehlo.add"
    ]:
        return None
    shift = _per_channel(users[0], known)
    if not shift or shift.axis != scale.axis or not (found := _product_behind(scale.other, scale.axis, known)):
        return None
    product, weight_axis, bias = found
    weight = known.array(product.operands[1])
    if weight is None or weight.dtype != scale.numbers.dtype or weight.dtype not in (np.float32, np.float64):
        return None
    with np.errstate(all="ignore"):
        scaled = weight * (scale.numbers if weight_axis is None else placed(scale.numbers, [weight_axis], weight.ndim))
        offset = shift.numbers if bias is None else bias[1].numbers * scale.numbers + shift.numbers
    vanishes = np.count_nonzero(scaled) < np.count_nonzero(weight) and scale.numbers.all()
    if vanishes or not (np.isfinite(scaled).all() and np.isfinite(offset).all()):
        return None
    with editing.before(product):
        product.operands[1] = stored(scaled)
    if bias is not None:
        bias[0].result.replace_all_uses_with(bias[1].other)
        with editing.before(users[0]):
            copy = shift.broadcast.clone(current().scope.end).operation
        with editing.before(copy):
            copy.operands[0] = stored(offset.reshape(copy.operands[0].type.shape))
        users[0].operands[[*users[0].operands].index(shift.broadcast.result)] = copy.result
    return [bias[1].other if bias and scale.other == bias[0].result else scale.other]


def _per_channel(operation: Any, known: Knowledge) -> _PerChannel | None:
    x, y = operation.operands
    for fixed, other in ((y, x), (x, y)):
        broadcast = editing.producer(fixed)
        if broadcast is None or not broadcast.name.endswith("broadcast_in_dim"):
            continue
        source = known.array(broadcast.operands[0])
        if source is not None and source.ndim and source.size == max(source.shape):
            axes = [axis for axis, n in zip(broadcast.attributes["broadcast_dimensions"], source.shape) if n != 1]
            return _PerChannel(broadcast, source.ravel(), axes[0] if axes else None, other)
    return None


def _product_behind(handle: Any, axis: int | None, known: Knowledge) -> tuple[Any, int | None, Any] | None:
    """With the axis of its weight that gives this one, and any sum with a bias. Nothing else may read those."""
    bias = None
    while len([*handle.uses]) == 1 and (source := editing.producer(handle)):
        name, shape = source.name.removeprefix("stablehlo."), handle.type.shape
        if name in ("convolution", "dot_general"):
            weight_axes = _weight_axes(source)
            return (source, weight_axes.get(axis), bias) if axis is None or axis in weight_axes else None
        if name == "add" and bias is None and (term := _per_channel(source, known)) and term.axis == axis:
            bias, handle = (source, term), term.other
        elif name == "transpose":
            axis, handle = None if axis is None else source.attributes["permutation"][axis], source.operands[0]
        elif name.endswith("reshape") and axis in (None, len(shape) - 1):
            handle = source.operands[0]
            if handle.type.shape[-1:] != shape[-1:]:
                return None
            axis = None if axis is None else handle.type.rank - 1
        else:
            return None
    return None


def _weight_axes(product: Any) -> dict[int | None, int]:
    """By the result's axis, those of the second operand that are not summed over."""
    if product.name == "stablehlo.convolution":
        numbers = stablehlo.ConvDimensionNumbers(product.attributes["dimension_numbers"])
        return {numbers.output_feature_dimension: numbers.kernel_output_feature_dimension}
    numbers = stablehlo.DotDimensionNumbers(product.attributes["dot_dimension_numbers"])
    taken = numbers.rhs_batching_dimensions + numbers.rhs_contracting_dimensions
    free = [axis for axis in range(product.operands[1].type.rank) if axis not in taken]
    return dict(enumerate(free, product.result.type.rank - len(free)))
