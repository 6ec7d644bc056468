"""The private parts of jax and jaxlib that driving PJRT needs."""

import uuid
from collections.abc import Sequence
from typing import Any

import jaxlib
import torch
from jax._src import xla_bridge
from jaxlib import _jax, xla_client
from torch.utils.dlpack import to_dlpack

from fxhlo.adapters import storage


def has_started() -> bool:
    """Whether XLA has its threads."""
    return xla_bridge.backends_are_initialized()


def plugin_device(path: str) -> Any:
    """The first device of a PJRT plugin. JAX's list of back ends stays as it is."""
    name = f"plugin_{uuid.uuid4().hex}"
    xla_client.load_pjrt_plugin_dynamically(name, path)
    xla_client.initialize_pjrt_plugin(name)
    return xla_client.make_c_api_client(name).local_devices()[0]


def toolchain(device: Any) -> tuple[Any, ...]:
    """What decides the machine code, beside the options. On the CPU, the topology names the processor's features."""
    topology = xla_client.get_topology_for_devices([device]).fingerprint()
    return jaxlib.__version__, device.client.platform_version, topology, device.device_kind


def view(tensor: torch.Tensor, device: Any) -> Any:
    """An array in the tensor's own memory, unless its address makes XLA copy it."""
    return _jax.dlpack_managed_tensor_to_buffer(to_dlpack(tensor), device, None)


def from_host(arrays: Sequence[Any]) -> list[torch.Tensor]:
    """Waits for arrays on the CPU, and takes over their memory."""
    return [*map(storage.from_capsule, map(_jax.buffer_to_dlpack_managed_tensor, arrays))]


class Executable:
    def __init__(self, loaded: Any) -> None:
        self.loaded = loaded
        self._makers: list[Any] | None = None

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        results = self.loaded.execute_sharded(arguments)
        if self._makers is not None:
            return results.consume_with_handlers(self._makers)
        # Working out a result's type costs as much as running a small module, so only the first call does it.
        arrays = [shards[0] for shards in results.disassemble_into_single_device_arrays()]
        self._makers = [_jax.array_result_handler(x.aval, x.sharding, True, _skip_checks=True) for x in arrays]
        return arrays
