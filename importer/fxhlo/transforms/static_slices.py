"""Turns the slices of a module back into `slice` ops once their sizes are known.

The specification has no slice of dynamic size. So `hlo.slice_axis` crops with a `pad`, or for a stride gathers evenly
spaced positions, and back ends do better with the plain op.
"""

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms.editing import made_by
from fxhlo_maps.hlo.builder import run_passes

# The start, the limit and the stride along each axis.
Bounds = list[tuple[int, int, int]]


def restore_slices(module: Any) -> None:
    found = []

    def note(op: Any) -> Any:
        read = _READERS.get(op.name)
        if read and all(value.type.has_static_shape for value in (*op.operands, op.result)) and (bounds := read(op)):
            found.append((op, bounds))
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    for op, bounds in found:
        operand = op.operands[0]
        if op.result.type != operand.type or any(start or stride != 1 for start, _, stride in bounds):
            with ir.InsertionPoint(op), op.location:
                operand = stablehlo.slice(operand, *map(ir.DenseI64ArrayAttr.get, map(list, zip(*bounds))))
        op.result.replace_all_uses_with(operand)
    if found:
        run_passes(module, "trivial-dce")


def _cropped(pad: Any) -> Bounds | None:
    low, high, interior = (
        list(pad.attributes[name]) for name in ("edge_padding_low", "edge_padding_high", "interior_padding")
    )
    if any(amount > 0 for amount in (*low, *high, *interior)):
        return None
    return [(-before, size + after, 1) for before, size, after in zip(low, pad.operands[0].type.shape, high)]


def _gathered(gather: Any) -> Bounds | None:
    shape, positions = gather.operands[0].type.shape, gather.operands[1]
    numbers = stablehlo.GatherDimensionNumbers(gather.attributes["dimension_numbers"])
    if positions.type.rank != 1 or numbers.index_vector_dim != 1 or not (spacing := _spacing(positions)):
        return None
    (axis,), (start, stride), (count,) = numbers.start_index_map, spacing, positions.type.shape
    limit = start + (count - 1) * stride + 1 if count else start
    others = [other for other in range(len(shape)) if other != axis]
    keeps_others = list(numbers.offset_dims) == others and gather.result.type.shape == [
        count if other == axis else size for other, size in enumerate(shape)
    ]
    if not (keeps_others and stride > 0 and 0 <= start <= limit <= shape[axis]):
        return None
    return [(start, limit, stride) if other == axis else (0, size, 1) for other, size in enumerate(shape)]


def _spacing(positions: Any) -> tuple[int, int] | None:
    """The start and the stride, if the positions are `iota * stride + start`. Folding drops `* 1` and `+ 0`."""
    start, stride = 0, 1
    if total := made_by(positions, "add"):
        positions, start = total.operands[0], _splat(total.operands[1])
    if product := made_by(positions, "multiply"):
        positions, stride = product.operands[0], _splat(product.operands[1])
    is_spaced = made_by(positions, "iota") and start is not None and stride is not None
    return (start, stride) if is_spaced else None


def _splat(value: Any) -> Any:
    if spread := made_by(value, "broadcast_in_dim"):
        value = spread.operands[0]
    constant = made_by(value, "constant")
    return constant.attributes["value"][0] if constant and constant.attributes["value"].is_splat else None


_READERS = {"stablehlo.pad": _cropped, "stablehlo.gather": _gathered}
