"""State that is None until the first call, as in `if self.hidden is None: self.hidden = ...`.

The module keeps tensors for it from the start, and a flag. It branches on that to a first call or a later one. What
only the second call sets, as in a delay line, has a flag of its own, and so on.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxhlo.adapters import tracing
from fxhlo.adapters.storage import storage_identity
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Source
from fxhlo.capture.graphs import type_of
from fxhlo.python_state import changes
from fxhlo.python_state.changes import Change
from fxhlo.python_state.snapshot import Slot, Snapshot, is_dense
from fxhlo.signature import Role
from fxhlo.tracing.plan import Again
from fxhlo.tracing.recorder import ModelRecorder
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes

_FLAG = "is_set"
_MOST_STAGES = 6


class LateState:
    def __init__(self, model: Any, first: Sequence[Change]) -> None:
        self._model = model
        self._stages: list[dict[str, Any]] = []  # for each call, the tree of each attribute that it is the first to set
        self._initial: dict[str, torch.Tensor] = {}
        self._lent: weakref.WeakKeyDictionary[ModelRecorder, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._add_stage({change.name: change.new for change in first if change.old is None})

    def __bool__(self) -> bool:
        return bool(self._stages)

    def __contains__(self, buffer: str) -> bool:
        return buffer in self._initial

    def holding(self, value_of: Callable[[str], torch.Tensor]) -> "LateState":
        """For a trace whose example meets these values."""
        other = copy.copy(self)
        other._stages, other._initial = [*self._stages], {name: value_of(name) for name in self._initial}
        return other

    def _add_stage(self, values: Mapping[str, Any]) -> bool:
        trees = {}
        for name, value in values.items():
            flat, tree = pytree.tree_flatten(value)
            if flat and all(is_dense(x) and sizes.is_static(type_of(x).shape) for x in flat):
                trees[name] = tree
                with tracing.in_eager():
                    zeros = [
                        torch.zeros(type_of(x).shape, dtype=x.dtype, device=getattr(x, "fake_device", "cpu"))
                        for x in flat
                    ]
                self._initial |= {f"{name}.{at}": x for at, x in enumerate(zeros)}
        if trees:
            self._stages.append(trees)
            with tracing.in_eager():
                self._initial[_flag_of(trees)] = torch.tensor(False, device="cpu")
        return bool(trees)

    def around(self, recorder: ModelRecorder, call: Callable[[], Any]) -> Callable[[], Any]:
        """The call, with this state read before it and written after it."""
        if recorder not in self._lent:
            self._lent[recorder] = {
                name: recorder.stand_in(Source(name, Role.BUFFER, x)) for name, x in self._initial.items()
            }
        lent = self._lent[recorder]

        def carried() -> Any:
            started = [*itertools.takewhile(lambda stage: lent[_flag_of(stage)], self._stages)]
            for name, tree in (each for stage in started for each in stage.items()):
                self._put({name: tree.unflatten([x.clone() for x in _held(lent, name, tree)])})
            before = Snapshot(self._model)
            empty = [name for name, slot in before.slots.items() if slot.value is None]
            outputs, slots = call(), Snapshot(self._model).slots
            filled = {name: slots[name].value for name in empty if name in slots and slots[name].value is not None}
            read = {name: x for name, x in filled.items() if changes.lines_that("LOAD", slots[name], before)}
            if started == self._stages and len(started) < _MOST_STAGES and self._add_stage(read):
                raise Again
            self._write(recorder, {name: slot.value for name, slot in slots.items()}, len(started))
            return outputs

        return carried

    def _write(self, recorder: ModelRecorder, values: Mapping[str, Any], started: int) -> None:
        lent = self._lent[recorder]
        shared = {storage_identity(node.meta["val"]) for node, each in recorder.sources.items() if not each.is_input}
        for number, stage in enumerate(self._stages):
            if number >= started and all(values.get(name) is None for name in stage):
                started = -1  # so that no later one may be set
                continue
            for name, tree in stage.items():
                (flat, found), held = pytree.tree_flatten(values.get(name)), _held(lent, name, tree)
                if started < 0 or found != tree or type_of(flat) != type_of(held):
                    raise UnsupportedError(f"{name} does not keep its shape and dtype")
                for old, new in zip(held, flat):
                    if storage_identity(new) in shared:
                        raise UnsupportedError(f"{name} does not have its memory to itself")
                    shared.add(storage_identity(new))
                    old.copy_(new.detach())
            lent[_flag_of(stage)].fill_(True)
            self._put(dict.fromkeys(stage))

    def _put(self, values: dict[str, Any]) -> None:
        slots = Snapshot(self._model).slots
        for name, value in values.items():
            slots[name].put(value)


def _flag_of(stage: Mapping[str, Any]) -> str:
    return f"{min(stage)}.{_FLAG}"


def _held(lent: Mapping[str, Any], name: str, tree: Any) -> list[torch.Tensor]:
    return [lent[f"{name}.{at}"] for at in range(tree.num_leaves)]


def value_in(slots: Mapping[str, Slot], name: str, initial: torch.Tensor) -> torch.Tensor:
    """What the model itself has for a buffer of this kind, or else the `initial` value."""
    path, _, key = name.rpartition(".")
    if path not in slots or (value := slots[path].value) is None:
        return initial
    flat = pytree.tree_leaves(value)
    return torch.tensor(True) if key == _FLAG else flat[int(key)] if key in map(str, range(len(flat))) else initial
