"""`Bundle`: several programs over one set of weights and state."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fxhlo import archive
from fxhlo.backends.protocol import Backend
from fxhlo.lowering import Lowered
from fxhlo.program import Program
from fxhlo.retracing import Traces
from fxhlo.runtime import Runtime
from fxhlo.runtime.store import StateDict, Store, joined_weights

Tracing = Callable[[str, Runtime], Traces]  # for an entry point, what traces the model again


class Bundle(Mapping[str, Program]):
    """The programs by the names of their methods. What one writes, the others read. Made by `export_methods`."""

    def __init__(
        self, entry_points: Mapping[str, Sequence[Lowered]], backend: Backend, traces: Tracing | None = None
    ) -> None:
        modules = [lowered for each in entry_points.values() for lowered in each]
        self._store, self._holders = Store.for_modules(modules, backend), joined_weights(modules).holders
        self._runtimes = {
            name: [Runtime(lowered, backend, self._store) for lowered in each] for name, each in entry_points.items()
        }
        self._programs = {
            name: Program(runtimes, traces and traces(name, runtimes[0])) for name, runtimes in self._runtimes.items()
        }

    def __getitem__(self, name: str) -> Program:
        if name not in self._programs:
            raise KeyError(f"there is no entry point {name}; the entry points are {', '.join(self)}")
        return self._programs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._programs)

    def __len__(self) -> int:
        return len(self._programs)

    def __repr__(self) -> str:
        return "".join([f"<fxhlo.{type(self).__name__}", *(f"\n  {name}: {self[name]}" for name in self), ">"])

    @property
    def weights(self) -> Mapping[str, torch.Tensor]:
        """As `Program.weights`, for all the programs."""
        return StateDict(self._store, self._holders)

    def reset(self, *, seed: int | None = None) -> None:
        """Put the state of all the programs back as it was at import."""
        next(iter(self.values())).reset(seed=seed)

    def save(self, folder: str | os.PathLike[str], *, target_version: str | None = None) -> None:
        """Write the modules, the weights and the current state to a folder, for `fxhlo.load` or another compiler."""
        archive.write(Path(folder), self._saved(), target_version)

    def _saved(self) -> archive.Saved:
        return archive.Saved(self._snapshots({}))

    def _snapshots(self, given: Mapping[str, torch.Tensor]) -> dict[str | None, list[Lowered]]:
        """The modules with these tensors, and with the current ones for the rest."""
        with self._store.lock:
            now = {name: given[name] if name in given else self._store.current(name) for name in self._store.initial}

        def snapshot(lowered: Lowered) -> Lowered:
            return replace(lowered, weights=lowered.weights.updated({x: now[x] for x in lowered.weights.tensors}))

        return {name: [snapshot(each.lowered) for each in runtimes] for name, runtimes in self._runtimes.items()}
