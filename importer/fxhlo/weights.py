"""A program's weights and state, on the host and on the device."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fxhlo.following import Follower, require_values
from fxhlo.lower import RANDOM_STATE, Lowered
from fxhlo.pjrt import Device
from fxhlo.signature import WEIGHT_ROLES
from fxhlo_maps import hlo


class Store:
    """Holds the leading arguments of `@main`.

    Weights that the program only reads follow the model's. Those that it writes to were copied at import, so that
    neither side sees the other's writes.
    """

    def __init__(self, lowered: Lowered) -> None:
        self.names = [slot.name for slot in lowered.signature.arguments if slot.role in (*WEIGHT_ROLES, RANDOM_STATE)]
        self.state = lowered.signature.state
        self.initial = dict(lowered.weights)  # what `reset` goes back to
        self._start = dict(self.initial)  # the state, until it goes to the device
        self._follower = Follower(lowered)
        self._positions = {name: index for index, name in enumerate(self.names)}
        self._arrays: list[Any] = [None] * len(self.names)
        self._device: Device | None = None

    def reseed(self, seed: int) -> None:
        if RANDOM_STATE in self.state:
            self.initial[RANDOM_STATE] = hlo.initial_random_state(seed)

    def reset(self) -> None:
        self.set_state({name: self.initial[name] for name in self.state})

    def set_state(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._start |= tensors
        for name in tensors:
            self._arrays[self._positions[name]] = None

    def arrays(self, device: Device) -> list[Any]:
        self._device = device
        self._follower.update(self._arrays, device)
        for name in self.state:
            if self._arrays[self._positions[name]] is None:
                tensor = require_values(name, self._start[name])
                self._arrays[self._positions[name]] = device.put_weight(name, tensor, is_state=True)
                self._start[name] = self.initial[name]
        return self._arrays

    def carry_over(self, results: Sequence[Any]) -> None:
        for name, index in self.state.items():
            self._arrays[self._positions[name]] = results[index]

    def current(self, name: str) -> torch.Tensor:
        if name not in self.state:
            return self._follower.current(name) if name in self._follower else self.initial[name]
        array = self._arrays[self._positions[name]]
        if array is None or self._device is None:
            return self._start[name].clone()
        return self._device.get(array, self.initial[name].device).clone()  # the next call reuses that memory


class Weights(Mapping[str, torch.Tensor]):
    """Lists the names in the model's state_dict. Other buffers and constants are found by their argument's name."""

    def __init__(self, store: Store, holders: Mapping[str, str], lock: Any) -> None:
        self._store, self._holders, self._lock = store, holders, lock

    def __getitem__(self, name: str) -> torch.Tensor:
        with self._lock:
            return self._store.current(self._holders.get(name, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)

    def __repr__(self) -> str:
        return f"Weights({list(self)})"
