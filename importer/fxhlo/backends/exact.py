"""Keeps XLA from changing a module's arithmetic. Nothing here changes what the module means."""

from typing import Any

import numpy as np
import torch

from fxhlo.backends import large_reductions, repeated_axes, subnormals
from fxhlo.transforms import editing, quantized_types
from fxhlo.transforms.editing import op_names
from fxhlo.transforms.modules import operations_in
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

_SUMS = op_names("add subtract reduce")
# Once a kernel is compiled, these leave nothing between a product and its sum.
_TRANSPARENT = editing.MOVES | op_names("negate convert real imag")
_ALGEBRA = op_names("""add subtract multiply divide power sqrt rsqrt exponential log abs maximum minimum convert compare
    reduce dot_general convolution""")


def prepare(module: Any, platform: str, *, has_simplifier: bool = False) -> None:
    """All that XLA needs on this platform, given whether its algebraic simplifier will run."""
    quantized_types.make_arithmetic(module)
    editing.inline_composites(module)
    if platform == "cpu":
        subnormals.keep(module)
    if platform == "cuda":
        editing.rewrite(module, {"divide": rounded_quotient})
    editing.rewrite(module, {"add": _sum_with_zero, "subtract": _sum_with_zero})
    round_products(module)
    if platform == "cpu":
        repeated_axes.keep_from_reductions(module)
    if has_simplifier and platform == "cpu":  # our own runtime does this last, after its faster forms
        large_reductions.keep_exact(module)
    if has_simplifier:
        hide_operands(module)
    else:
        editing.rewrite(module, {"pad": _cropped_by_slice, "broadcast_in_dim": _without_unit_axes})


def _sum_with_zero(operation: Any, x: Value, y: Value) -> Value | None:
    """XLA's emitters drop a sum with 0.0, which should turn -0.0 into 0.0."""
    is_difference = operation.name == "stablehlo.subtract"
    for other, term in ((x, y), (y, x))[: 1 if is_difference else 2] if x.dtype.is_floating_point else ():
        zeros = editing.constant_values(term.handle)
        if zeros is not None and not zeros.any() and (np.signbit(zeros) == is_difference).all():
            return hlo.select(other == 0, 0, other)
    return None


def round_products(module: Any) -> None:
    """LLVM fuses a product into the sum that follows, and so skips its rounding. No compile option stops that."""
    with editing.editing(module):
        for operation in filter(_is_product, operations_in(module.operation)):
            if editing.dtype_of(operation.result).is_floating_point and _reaches_sum(operation.result):
                editing.wrap(operation, repeated_axes.computed)


def _is_product(operation: Any) -> bool:
    """Of one term for each element, as an outer product is too."""
    if operation.name == "stablehlo.dot_general":
        return "contracting_dimensions" not in str(operation.attributes["dot_dimension_numbers"])
    return operation.name == "stablehlo.multiply"


def _reaches_sum(product: Any) -> bool:
    pending, seen = [product], set()
    while pending:
        for user in (use.owner.operation for use in pending.pop().uses):
            if user.name in _SUMS:
                return True
            if user.name in _TRANSPARENT and user not in seen:
                seen.add(user)
                pending += user.results
    return False


def rounded_quotient(division: Any, x: Value, y: Value) -> Value | None:
    """On CUDA, XLA's float32 quotients are up to 2 ulp off, so `(41 * x / 41).floor()` would not be eager's.

    None lies so near a tie that two roundings in float64 could show. LLVM would narrow a plain division again.
    """
    if hlo.widened(x.dtype) != torch.float32:
        return None
    return (x.to(torch.float64) * (1 / y.to(torch.float64))).to(torch.float32).to(x.dtype)


def _cropped_by_slice(pad: Any, x: Value, fill: Value) -> Value | None:
    """XLA's older emitters rely on the simplifier to take negative amounts out."""
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    low, high, interior = (list(pad.attributes[name]) for name in names)
    if min((*low, *high), default=0) >= 0 or not pad.result.type.has_static_shape:
        return None
    padded = hlo.pad(x, fill, [max(n, 0) for n in low], [max(n, 0) for n in high], interior)
    for axis, (before, size) in enumerate(zip(low, pad.result.type.shape)):
        padded = hlo.slice_axis(padded, axis, max(-before, 0), size)
    return padded


def _without_unit_axes(broadcast: Any, x: Value) -> Value | None:
    """XLA stretches an axis of size 1 in three steps, which it leaves to the simplifier to join.

    Fused into a reduction by YNNPACK as they are, they give wrong numbers or write out of bounds.
    """
    axes, shape = [*broadcast.attributes["broadcast_dimensions"]], broadcast.result.type.shape
    if all(size == shape[axis] for size, axis in zip(x.shape, axes)):
        return None
    kept = {axis: size for size, axis in zip(x.shape, axes) if size != 1}
    if (source := editing.producer(x.handle)) and source.name == "stablehlo.reshape":
        x = editing.value(source.operands[0])
    return hlo.broadcast_in_dim(hlo.reshape(x, [*kept.values()]), shape, kept)


def hide_operands(module: Any) -> None:
    """Where XLA's simplifier cannot be turned off, let it see each op only by itself."""
    with editing.editing(module):
        for operation in operations_in(module.operation):
            if operation.name in _ALGEBRA and editing.is_outside_reductions(operation):
                with editing.before(operation):
                    for position, operand in enumerate(operation.operands):
                        if not hlo.is_integer(editing.dtype_of(operand)):
                            operation.operands[position] = hlo.barrier([editing.value(operand)])[0].handle
