"""Keeps the weights that a program only reads, on its device, equal to the user's.

Where the device shares a weight's memory, it sees every write, and only a move has to be noticed. Any other weight is
copied again when its memory may have been written to.
"""

import contextlib
import operator
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch

from fxhlo.adapters import storage
from fxhlo.adapters.torch_internals import one_trace_at_a_time
from fxhlo.backends.protocol import Backend
from fxhlo.lowering.weights import Weights
from fxhlo.signature import Slot
from fxhlo.transforms.narrowing import fitted
from fxhlo_maps.errors import InputError
from fxhlo_maps.hlo import TensorType

_IMPORT_AGAIN = "import the model again"


class Follower:
    def __init__(self, weights: Weights, slots: Mapping[str, Slot], state: Collection[str], backend: Backend) -> None:
        self._origins, self._imported, self._backend = weights.origins, weights.tensors, backend
        self._followed = [name for name in self._origins.tensors if name not in state]
        self._slots = {name: slots[name] for name in self._followed if name in slots}
        self._unread = weights.unread.intersection(self._followed).difference(slots)
        self._constants = [name for name in self._followed if name not in slots and name not in self._unread]
        ways = (*self._origins.entries.values(), self._origins.frame)
        places = {(id(entry.table), entry.key): entry for way in ways for entry in way}.values()
        self._tables, self._keys = [entry.table for entry in places], [entry.key for entry in places]
        self._sized = [each.table for each in self._origins.tables]
        self._lengths = [each.length for each in self._origins.tables]
        # What the last call found: in those places, as the weights' objects, and as their memory.
        self._held: list[Any] | None = None
        self._tensors: dict[str, torch.Tensor] = {}
        self._views: list[torch.Tensor] = []
        self._counting: list[torch.Tensor] = []
        self._last_marks: list[int] = []
        self._stamps: dict[str, Hashable] = {}
        self._copied: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self._slots or name in self._unread

    def current(self, name: str) -> torch.Tensor:
        with self._without_traces():
            tensor = self._find(name).detach()
        return fitted(self._slots[name], tensor) if name in self._slots else tensor

    def update(self, arrays: dict[str, Any]) -> None:
        """Bring these arguments of `@main` up to date."""
        if self._has_moved():
            with self._without_traces():
                self._look_again(arrays)
        else:
            for name in self._copied:
                self._put(name, arrays, is_shared=False)
        for name in self._constants:
            if not is_same(self._tensors[name], self._imported[name]):
                raise InputError(f"{name} has changed, but is a constant in this module; {_IMPORT_AGAIN}")

    def _has_moved(self) -> bool:
        """Every call asks, so no step of this is Python's."""
        try:
            return not (
                self._held is not None
                and all(map(operator.is_, map(operator.getitem, self._tables, self._keys), self._held))
                and [*map(len, self._sized)] == self._lengths
                and all(map(torch.Tensor.is_set_to, self._tensors.values(), self._views))
                and self._marks() == self._last_marks
            )
        except LookupError:
            return True

    def _without_traces(self) -> contextlib.AbstractContextManager[Any]:
        """While another thread imports the model, it holds fake weights."""
        return one_trace_at_a_time() if self._tables else contextlib.nullcontext()

    def _check_frame(self) -> None:
        changed = [entry.path for entry in self._origins.frame if entry.now() is not entry.held]
        changed += [path or "top level" for path, table, length in self._origins.tables if len(table) != length]
        if changed:
            raise InputError(f"the model's {changed[0]} has been replaced or changed since the import; {_IMPORT_AGAIN}")

    def _marks(self) -> list[int]:
        """A write that torch counts hands a shared weight over again, which makes a GPU wait for that write."""
        return [*map(storage.address, self._views), *map(storage.write_count, self._counting)]

    def _look_again(self, arrays: dict[str, Any]) -> None:
        self._held = None  # until all is done, should this be interrupted
        self._tensors = {name: self._find(name) for name in self._followed}
        self._check_frame()
        for name, tensor in self._tensors.items():
            require_values(name, tensor)

        def unshared() -> list[str]:
            shared = (
                name for name, slot in self._slots.items() if self._backend.shares(self._tensors[name], slot.dtype)
            )
            return sorted(self._slots.keys() - shared)

        storage.read_in([self._tensors[name] for name in unshared()])
        self._copied = unshared()
        for name in self._slots:
            self._put(name, arrays, is_shared=name not in self._copied)
        self._views = [tensor.detach() for tensor in self._tensors.values()]
        self._counting = [tensor for tensor in self._tensors.values() if not tensor.is_inference()]
        self._last_marks = self._marks()
        self._held = [*map(operator.getitem, self._tables, self._keys)]

    def _put(self, name: str, arrays: dict[str, Any], is_shared: bool) -> None:
        tensor, slot = self._tensors[name], self._slots[name]
        edition = storage.edit_count(tensor), None if is_shared or not tensor.numel() else storage.edition(tensor)
        stamp = storage.address(tensor), tensor.storage_offset(), tensor.stride(), tensor.is_conj(), edition
        if stamp != self._stamps.get(name):
            # To hand the device the weight itself would count as a write.
            given = tensor.detach() if is_shared else tensor.detach().clone(memory_format=torch.contiguous_format)
            arrays[name] = self._backend.put_weight(name, fitted(slot, given), is_state=False)
            self._stamps[name] = stamp

    def _find(self, name: str) -> torch.Tensor:
        """The tensor that the model now has for this weight."""
        found = {}
        for entry in self._origins.entries.get(name, ()):
            if isinstance(entry.held, torch.Tensor):
                found[entry.path] = entry.now()
            elif entry.now() is not entry.held:
                raise InputError(f"the model's {entry.path} has been replaced since the import; {_IMPORT_AGAIN}")
        (first, tensor), *others = (found or {name: self._origins.tensors[name]}).items()
        for path, each in ((first, tensor), *others):
            self._check_type(name, path, each)
            if each is not tensor and not is_same(each, tensor):
                raise InputError(f"{first} and {path} were one weight at import, and now differ; {_IMPORT_AGAIN}")
        return tensor

    def _check_type(self, name: str, path: str, tensor: Any) -> None:
        imported = self._imported[name]
        dtypes = imported.dtype, self._slots[name].model_dtype if name in self._slots else imported.dtype
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        if not (is_dense and tensor.shape == imported.shape and tensor.dtype in dtypes):
            now = TensorType(tuple(tensor.shape), tensor.dtype) if is_dense else "no dense tensor"
            then = TensorType(tuple(imported.shape), dtypes[1])
            raise InputError(f"the model's {path} was {then} at import, and is now {now}; {_IMPORT_AGAIN}")
        if not tensor.is_meta and tensor.numel() and not tensor.untyped_storage().nbytes():
            raise InputError(f"the model's {path} has no memory of its own")


def require_values(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise InputError(f"{name} is on the meta device, so it has no values to run with")
    return tensor


def is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """NaN counts as itself."""
    if a.is_meta or b.is_meta:
        return a.is_meta and b.is_meta
    a = a.to(b.device)
    return a.is_set_to(b) or a.equal(b) or bool(((a == b) | (a != a) & (b != b)).all())
