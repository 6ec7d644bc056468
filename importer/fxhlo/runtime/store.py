"""Weights and state, on the host and on a back end."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from fxhlo.backends.protocol import Backend
from fxhlo.lowering import Lowered
from fxhlo.lowering.weights import Weights
from fxhlo.runtime.following import Follower, require_values
from fxhlo.signature import Signature
from fxhlo.signature.signature import RANDOM_STATE
from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError


def joined_weights(modules: Sequence[Lowered]) -> Weights:
    """Of modules in which one name means one tensor."""
    weights = modules[0].weights
    for other in (lowered.weights for lowered in modules[1:]):
        tensors, holders = {**weights.tensors, **other.tensors, **weights.tensors}, {**weights.holders, **other.holders}
        weights = replace(weights.joined(other), tensors=tensors, holders=holders)
    # A module that only reads some state has the model's own tensor for it, and one that writes has a copy.
    return weights.updated({name: each.weights.tensors[name] for each in modules for name in each.signature.state})


class Store:
    """Holds the stored arguments of all the modules with these signatures, by name.

    Weights that they only read follow the model's. Those that one writes to were copied at import, so that neither
    side sees the other's writes.
    """

    def __init__(self, weights: Weights, signatures: Sequence[Signature], backend: Backend) -> None:
        self.slots = {slot.name: slot for signature in signatures for slot in signature.stored}
        self.state = [*{name: None for signature in signatures for name in signature.state}]
        self.initial = dict(weights.tensors)  # what `reset` goes back to
        self.lock = threading.RLock()
        self._draws, self._backend = any(signature.draws for signature in signatures), backend
        self._weights, self._follower = weights, Follower(weights, self.slots, self.state, backend)
        self._waiting = {name: self.initial[name] for name in self.state}  # the state that is not on the back end yet
        self._arrays: dict[str, Any] = {}

    @classmethod
    def for_modules(cls, modules: Sequence[Lowered], backend: Backend) -> Self:
        return cls(joined_weights(modules), [lowered.signature for lowered in modules], backend)

    def admit(self, weights: Weights, signature: Signature) -> None:
        """Hold another module's stored arguments too. Those that are here already keep their values."""
        with self.lock:
            stored, new = {slot.name: slot for slot in signature.stored}, [*signature.state.keys() - self.state]
            baked = self.initial.keys() - self.slots.keys() - self._weights.unread
            baked |= weights.tensors.keys() - stored.keys() - weights.unread
            if clash := baked & {*self.state, *new}:
                raise UnsupportedError(f"one trace writes to {min(clash)}, which is a constant in another")
            self.slots, self.state = stored | self.slots, [*self.state, *sorted(new)]
            self.initial = {**weights.tensors, **self.initial, **{name: weights.tensors[name] for name in new}}
            self.set_state({name: self.initial[name] for name in new})
            self._draws |= signature.draws
            self._weights = replace(self._weights.joined(weights), tensors=self.initial)
            self._follower = Follower(self._weights, self.slots, self.state, self._backend)

    def reset(self, seed: int | None = None) -> None:
        with self.lock:
            if seed is not None and self._draws:
                self.initial[RANDOM_STATE] = hlo.initial_random_state(seed)
            self.set_state({name: self.initial[name] for name in self.state})

    def set_state(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._waiting |= tensors
        for name in tensors:
            self._arrays.pop(name, None)

    def arrays(self, names: Sequence[str]) -> list[Any]:
        with self.lock:
            self._follower.update(self._arrays)
            for name, tensor in [*self._waiting.items()]:
                self._arrays[name] = self._backend.put_weight(name, require_values(name, tensor), is_state=True)
                del self._waiting[name]
            return [*map(self._arrays.__getitem__, names)]

    def carry_over(self, state: Mapping[str, int], results: Sequence[Any]) -> None:
        for name, index in state.items():
            self._arrays[name] = results[index]

    def current(self, name: str) -> torch.Tensor:
        with self.lock:
            if name in self._follower:
                return self._follower.current(name)
            if name in self._waiting:
                return self._waiting[name].clone()
            if name not in self._arrays:
                return self.initial[name]
            return self._backend.get(self._arrays[name], self.initial[name].device).clone()  # a call reuses that memory


class StateDict(Mapping[str, torch.Tensor]):
    """Lists the names in the model's state_dict. Other buffers and constants are found by their argument's name."""

    def __init__(self, store: Store, holders: Mapping[str, str]) -> None:
        self._store, self._holders = store, holders

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._store.current(self._holders.get(name, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)

    def __repr__(self) -> str:
        return f"Weights({list(self)})"
