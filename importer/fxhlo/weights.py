"""A program's weights and state, on the host and on the device."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fxhlo import torch_internals as internals
from fxhlo.lower import RANDOM_STATE, Lowered
from fxhlo.pjrt import Device
from fxhlo.signature import WEIGHT_ROLES
from fxhlo_maps import hlo
from fxhlo_maps.errors import InputError


class Store:
    """Holds the leading arguments of `@main`.

    Weights that the program only reads stay shared with the model: they go to the device once, and again only after an
    in-place change. Those that it writes to are copied at import, so that neither side sees the other's writes.
    """

    def __init__(self, lowered: Lowered) -> None:
        self.names = [slot.name for slot in lowered.signature.arguments if slot.role in (*WEIGHT_ROLES, RANDOM_STATE)]
        self.state = lowered.signature.state
        self.initial = {
            name: tensor.detach().clone() if name in self.state else tensor.detach()
            for name, tensor in lowered.weights.items()
        }
        if RANDOM_STATE not in self.initial:
            self.reseed(torch.initial_seed())
        self._shared = [(index, name) for index, name in enumerate(self.names) if name not in self.state]
        self._positions = {name: index for index, name in enumerate(self.names)}
        self._arrays: list[Any] = [None] * len(self.names)
        self._edits: list[int | None] = [None] * len(self.names)
        self._device: Device | None = None

    def reseed(self, seed: int) -> None:
        if RANDOM_STATE in self.state:
            self.initial[RANDOM_STATE] = hlo.initial_random_state(seed)

    def reset(self) -> None:
        for name in self.state:
            self._arrays[self._positions[name]] = None

    def arrays(self, device: Device) -> list[Any]:
        self._device = device
        for index, name in self._shared:
            edits = internals.edit_count(self.initial[name])
            if edits != self._edits[index]:
                self._arrays[index] = device.put_weight(name, self._with_data(name), is_state=False)
                self._edits[index] = edits
        for name in self.state:
            if self._arrays[self._positions[name]] is None:
                self._arrays[self._positions[name]] = device.put_weight(name, self._with_data(name), is_state=True)
        return self._arrays

    def _with_data(self, name: str) -> torch.Tensor:
        if self.initial[name].is_meta:
            raise InputError(f"{name} is on the meta device, so it has no values to run with")
        return self.initial[name]

    def carry_over(self, results: Sequence[Any]) -> None:
        for name, index in self.state.items():
            self._arrays[self._positions[name]] = results[index]

    def current(self, name: str) -> torch.Tensor:
        if name not in self.state:
            return self.initial[name]
        array = self._arrays[self._positions[name]]
        if array is None or self._device is None:
            return self.initial[name].clone()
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
