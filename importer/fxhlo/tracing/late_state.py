"""State that is None until the first call, as in `if self.hidden is None: self.hidden = ...`.

The module keeps tensors for it from the start, and a flag. It branches on that to a first call or a later one.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxhlo.adapters.storage import storage_identity
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Source
from fxhlo.capture.graphs import type_of
from fxhlo.python_state.changes import Change
from fxhlo.python_state.snapshot import Slot, Snapshot, is_dense
from fxhlo.signature import Role
from fxhlo.tracing.recorder import ModelRecorder
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes

_FLAG = "is_set"


class LateState:
    def __init__(self, model: Any, changes: Sequence[Change]) -> None:
        self._model = model
        self._trees: dict[str, Any] = {}  # by the name of each attribute
        self._initial: dict[str, torch.Tensor] = {}
        self._lent: weakref.WeakKeyDictionary[ModelRecorder, dict[str, Any]] = weakref.WeakKeyDictionary()
        for change in changes:
            flat, tree = pytree.tree_flatten(change.new)
            if change.old is None and flat and all(is_dense(x) and sizes.is_static(type_of(x).shape) for x in flat):
                self._trees[change.name] = tree
                for at, x in enumerate(flat):
                    self._initial[f"{change.name}.{at}"] = torch.zeros(type_of(x).shape, dtype=x.dtype, device=x.device)
        if self._trees:
            self._flag = f"{min(self._trees)}.{_FLAG}"
            self._initial[self._flag] = torch.tensor(False, device="cpu")

    def __bool__(self) -> bool:
        return bool(self._trees)

    def around(self, recorder: ModelRecorder, call: Callable[[], Any]) -> Callable[[], Any]:
        """The call, with this state read before it and written after it."""
        if recorder not in self._lent:
            self._lent[recorder] = {
                name: recorder.stand_in(Source(name, Role.BUFFER, x)) for name, x in self._initial.items()
            }
        lent = self._lent[recorder]
        held = {name: [lent[f"{name}.{at}"] for at in range(tree.num_leaves)] for name, tree in self._trees.items()}

        def carried() -> Any:
            if lent[self._flag]:
                self._put({name: tree.unflatten([x.clone() for x in held[name]]) for name, tree in self._trees.items()})
            outputs, slots = call(), Snapshot(self._model).slots
            shared = {
                storage_identity(node.meta["val"]) for node, each in recorder.sources.items() if not each.is_input
            }
            for name, tree in self._trees.items():
                flat, found = pytree.tree_flatten(slots[name].value if name in slots else None)
                if found != tree or type_of(flat) != type_of(held[name]):
                    raise UnsupportedError(f"{name} does not keep its shape and dtype")
                for old, new in zip(held[name], flat):
                    if storage_identity(new) in shared:
                        raise UnsupportedError(f"{name} does not have its memory to itself")
                    shared.add(storage_identity(new))
                    old.copy_(new.detach())
            lent[self._flag].fill_(True)
            self._put(dict.fromkeys(self._trees))
            return outputs

        return carried

    def _put(self, values: dict[str, Any]) -> None:
        slots = Snapshot(self._model).slots
        for name, value in values.items():
            slots[name].put(value)


def value_in(slots: Mapping[str, Slot], name: str, initial: torch.Tensor) -> torch.Tensor:
    """What the model itself has for a buffer of this kind, or else the `initial` value."""
    path, _, key = name.rpartition(".")
    if path not in slots or (value := slots[path].value) is None:
        return initial
    flat = pytree.tree_leaves(value)
    return torch.tensor(True) if key == _FLAG else flat[int(key)] if key in map(str, range(len(flat))) else initial
