"""Weights that share memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph

from fxhlo.adapters import storage
from fxhlo.adapters import torch_internals as internals
from fxhlo.capture import Captured, Source
from fxhlo.capture.graphs import Rewriter, map_leaves, placeholders
from fxhlo_maps.errors import UnsupportedError


def extent(tensor: torch.Tensor) -> Any:
    """Equal for tensors that read the same memory in the same way, and so always hold the same values."""
    layout = map_leaves(internals.expression, (tensor.storage_offset(), tuple(tensor.shape), tensor.stride()))
    return storage.storage_identity(tensor), layout, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def merge_tied_weights(captured: Captured) -> Captured:
    """Keep one placeholder for each distinct weight, and note for each state_dict name the weight that holds it."""
    first: dict[Any, int] = {}
    owners = [
        first.setdefault(
            index if source.is_input or source.example.layout != torch.strided else extent(source.example),
            index,
        )
        for index, source in enumerate(captured.sources)
    ]
    holders = {
        source.name: captured.sources[owner].name
        for source, owner in zip(captured.sources, owners)
        if source.in_state_dict
    }
    kept = list(first.values())
    if len(kept) == len(owners):
        return replace(captured, holders=holders)
    rewriter, inputs = Rewriter(), placeholders(captured.graph)
    graph = rewriter.graph = Graph(captured.graph.owning_module)
    merged = {index: rewriter.placeholder(inputs[index]) for index in kept}
    graph.output(graph.graph_copy(captured.graph, {node: merged[owner] for node, owner in zip(inputs, owners)}))
    sources = [captured.sources[index] for index in kept]
    updated = [kept.index(owners[index]) for index in captured.updated]
    return replace(captured, graph=graph, sources=sources, updated=updated, holders=holders)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the spans of memory that two tensors cover meet."""
    if a.device != b.device or a.is_meta or not (a.numel() and b.numel()):
        return False
    ends = [
        x.data_ptr() + x.itemsize * (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride()))) for x in (a, b)
    ]
    return a.data_ptr() < ends[1] and b.data_ptr() < ends[0]


def refuse_overlapping_state(sources: Sequence[Source], written: Sequence[int]) -> None:
    """Each weight is an argument of its own, so a write to one could not reach another."""
    state = [sources[index] for index in written if not sources[index].is_input]
    by_storage: dict[int, list[Source]] = {}
    for source in sources if state else ():
        if not source.is_input:
            by_storage.setdefault(storage.storage_identity(source.example), []).append(source)
    for source in state:
        for other in by_storage[storage.storage_identity(source.example)]:
            if other is not source and overlap(source.example, other.example):
                raise UnsupportedError(f"the program writes to {source.name}, which shares memory with {other.name}")
