"""Tensors that share memory in eager, on some paths, and do not in the graph.

After `y = x if condition else 2 * x`, a write to `y` may or may not reach `x`. That matters only if `x` is read later.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

import torch

from fxhlo.adapters.storage import identity, storage_identity

GiveUp = Callable[[], NoReturn]


class Sharing:
    def __init__(self) -> None:
        self.sources: set[int] = set()  # the storages of inputs and weights, which are read after the call
        self._links: defaultdict[int, dict[int, GiveUp]] = defaultdict(dict)
        self._stale_storages: dict[int, GiveUp] = {}
        self._stale_tensors: dict[int, GiveUp] = {}

    def link(self, tensor: torch.Tensor, others: Iterable[torch.Tensor], give_up: GiveUp) -> None:
        for other in map(storage_identity, others):
            self._links[storage_identity(tensor)][other] = self._links[other][storage_identity(tensor)] = give_up

    def link_between(self, a: torch.Tensor, b: torch.Tensor) -> GiveUp | None:
        return dict(self._linked(a)).get(storage_identity(b))

    def _linked(self, tensor: torch.Tensor) -> Iterator[tuple[int, GiveUp]]:
        waiting, seen = [storage_identity(tensor)], {storage_identity(tensor)}
        while waiting:
            for other, give_up in self._links.get(waiting.pop(), {}).items():
                if other not in seen:
                    seen.add(other)
                    waiting.append(other)
                    yield other, give_up

    def outdate(self, tensors: Iterable[torch.Tensor], give_up: GiveUp) -> None:
        self._stale_tensors |= dict.fromkeys(map(identity, tensors), give_up)

    def note_write(self, tensor: torch.Tensor) -> None:
        for other, give_up in self._linked(tensor):
            if other in self.sources:
                give_up()
            self._stale_storages[other] = give_up

    def note_read(self, tensor: torch.Tensor) -> None:
        if give_up := self._stale_tensors.get(identity(tensor)) or self._stale_storages.get(storage_identity(tensor)):
            give_up()
