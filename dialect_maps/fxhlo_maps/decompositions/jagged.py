"""The two ops between a jagged tensor's values and its padded form, on which its reductions rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxhlo_maps.decompositions.table import decomposition
from fxhlo_maps.errors import UnsupportedError

aten = torch.ops.aten


def _only(offsets: Sequence[Tensor]) -> Tensor:
    if len(offsets) != 1:
        raise UnsupportedError("a tensor with several jagged axes is not supported")
    return offsets[0]


@decomposition(aten._jagged_to_padded_dense_forward)
def padded(values: Tensor, offsets: Sequence[Tensor], lengths: Sequence[int], padding_value: float = 0.0) -> Tensor:
    edges = _only(offsets)
    rows = edges[:-1, None] + torch.arange(lengths[0])
    # One more row, which holds the padding.
    table = torch.cat([values, values.new_full((1, *values.shape[1:]), padding_value)])
    return table[torch.where(rows < edges[1:, None], rows, values.shape[0])]


@decomposition(aten._padded_dense_to_jagged_forward)
def jagged(dense: Tensor, offsets: Sequence[Tensor], total: Any = None) -> Tensor:
    edges = _only(offsets)
    if total is None:
        return dense[torch.arange(dense.shape[1]) < edges.diff()[:, None]]
    rows = torch.arange(total)
    owners = torch.searchsorted(edges, rows, right=True) - 1
    return dense[owners, rows - edges[owners]]
