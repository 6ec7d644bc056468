"""The product at the heart of a mixture of experts: rows sorted by expert, each run with its own matrix."""

import torch

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.hlo.builder import current
from fxhlo_maps.registry import rule

aten = torch.ops.aten

_TILE_ROWS = 64


# The second op is named by text because it exists only once `transformers` has been imported.
@rule(aten._grouped_mm, "transformers.grouped_mm_fallback.default")
def grouped_matmul(rows: Value, matrices: Value, ends: Value | None, *, out: TensorType) -> Value:
    """Tile by tile, so that the work follows the number of rows and an idle expert costs nothing.

    A tile may run past its expert's last row. The next expert writes over that, and rows past the last are zeroed.
    """
    if ends is None:
        return hlo.matmul(rows, matrices, hlo.widened(out.dtype), "matmul").to(out.dtype)
    if (rows.rank, matrices.rank) != (2, 3):
        raise UnsupportedError("only the grouping of a matrix's rows is supported")
    count, ends = rows.shape[0], ends.to(hlo.INDEX)
    if not current().has_loops and isinstance(matrices.shape[0], int):
        return _by_every_expert(rows, matrices, ends, out)
    tile = min(count, _TILE_ROWS) if isinstance(count, int) else _TILE_ROWS
    padded = hlo.pad_axis(rows, 0, 0, 0, tile)

    def expert(index: Value, start: Value, result: Value) -> list[Value]:
        end = hlo.select_index(ends, 0, index)

        def multiply(first: Value, result: Value) -> list[Value]:
            operands = hlo.slice_axis(padded, 0, first, tile), hlo.select_index(matrices, 0, index)
            product = hlo.matmul(*operands, hlo.widened(out.dtype), "matmul").to(out.dtype)
            return [first + tile, hlo.update_slice(result, product, 0, first)]

        return [end, hlo.while_loop(lambda first, _: first < end, multiply, [start, result])[1]]

    empty = hlo.full([sizes.plain(count + tile), out.shape[1]], 0, out.dtype)
    last, result = hlo.for_loop(matrices.shape[0], expert, [hlo.as_value(0, hlo.INDEX), empty])
    return hlo.select(hlo.iota(out.shape, 0) < last, hlo.slice_axis(result, 0, 0, count), 0)


def _by_every_expert(rows: Value, matrices: Value, ends: Value, out: TensorType) -> Value:
    """With no loop on data, each matrix multiplies all rows."""
    result = hlo.full(out.shape, 0, out.dtype)
    for index in reversed(range(matrices.shape[0])):
        product = hlo.matmul(rows, hlo.select_index(matrices, 0, index), hlo.widened(out.dtype), "matmul").to(out.dtype)
        result = hlo.select(hlo.iota(out.shape, 0) < hlo.select_index(ends, 0, index), product, result)
    return result
