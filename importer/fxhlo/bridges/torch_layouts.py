"""Lays results out in memory as eager would. Later code may `view` them, or write through one to another."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from fxhlo.adapters import storage
from fxhlo.capture import graphs
from fxhlo_maps.hlo import sizes


class Layout(NamedTuple):
    storage: int  # equal for tensors that share their memory
    strides: tuple[Any, ...]
    offset: Any
    device: torch.device
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, example: torch.Tensor) -> "Layout":
        *strides, offset = graphs.type_of([*example.stride(), example.storage_offset()])
        memory = storage.storage_identity(example)
        return cls(memory, tuple(strides), offset, example.device, example.is_conj(), example.is_neg())

    def substituted(self, values: Mapping[sympy.Symbol, int]) -> "Layout":
        *strides, offset = (sizes.substituted(size, values) for size in (*self.strides, self.offset))
        return self._replace(strides=tuple(strides), offset=offset)


def laid_out(results: Sequence[Any], layouts: Mapping[int, Layout]) -> list[Any]:
    """The results, with those at the positions in `layouts` copied if they do not lie so already."""
    results, sharing = list(results), dict[int, list[int]]()
    for index, layout in layouts.items():
        results[index] = results[index].to(layout.device)
        if results[index].numel() and sizes.is_static((*layout.strides, layout.offset)):
            sharing.setdefault(layout.storage, []).append(index)
    for group in sharing.values():
        first = layouts[group[0]]
        if len(group) == 1 and (first.strides, first.offset) == (results[group[0]].stride(), 0):
            continue
        memory = torch.UntypedStorage(max(_end(results[index], layouts[index]) for index in group), device=first.device)
        for index in group:
            results[index] = _copied_into(memory, results[index], layouts[index])
    return results


def _end(tensor: torch.Tensor, layout: Layout) -> int:
    last = layout.offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, layout.strides))
    return (last + 1) * tensor.itemsize


def _copied_into(memory: torch.UntypedStorage, tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    placed = tensor.new_empty(0).set_(memory, layout.offset, tensor.shape, layout.strides)
    placed = placed.conj() if layout.is_conj else placed
    placed = torch.ops.aten._neg_view(placed) if layout.is_neg else placed
    distinct = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
    placed[distinct].copy_(tensor[distinct])
    return placed.detach()
