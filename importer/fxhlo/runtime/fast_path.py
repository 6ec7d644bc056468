"""The short way through a call that is like the one before. For a small program, the long way is most of the cost."""

from collections.abc import Sequence
from typing import Any

import torch

from fxhlo.adapters import storage, xla
from fxhlo.backends.pjrt import Pjrt
from fxhlo.backends.protocol import HOST, Executable

_BYTES_HELD = 2**16  # a view keeps its tensor's memory alive, and beside a larger call it costs nothing to make
_address = torch.Tensor.data_ptr


def _is_small(tensors: Sequence[torch.Tensor]) -> bool:
    return sum([x.untyped_storage().nbytes() for x in tensors]) <= _BYTES_HELD


class FastPath:
    """Runs a plain program on arguments that fit those of a checked call, which leaves nothing to check."""

    def __init__(self, device: Pjrt, executable: Executable, checked: Sequence[torch.Tensor]) -> None:
        self.fits = storage.likeness_test(checked)
        self._device, self._executable = device, executable
        self._where = checked[0].device if checked else HOST
        self._views: tuple[list[int] | None, list[Any]] = None, []  # the addresses of the last inputs, and their arrays
        # With no input, nothing shows that the device is the host.
        self._keeps_views = bool(checked) and all(map(device.can_view, checked)) and _is_small(checked)

    def run(self, weights: Sequence[Any], args: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device = self._device
        if not self._keeps_views:
            results = self._executable([*weights, *map(device.put, args)])
            return [device.get(result, self._where) for result in results]
        # A view shows whatever lies at its address now, so a loop that refills its inputs needs no new one.
        addresses, (held, arrays) = [*map(_address, args)], self._views
        if addresses != held:
            arrays = [*map(device.view, args)]
            if all(map(device.is_aligned, addresses)) and _is_small(args):
                self._views = addresses, arrays
        return xla.from_host(self._executable([*weights, *arrays]))
