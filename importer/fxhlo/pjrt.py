"""One PJRT device: compiling for it, and moving tensors to and from it. The one file that uses jax's private API."""

import functools
import hashlib
import os
import uuid
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib
import numpy as np
import torch
from jax._src import xla_bridge
from jax.extend import backend
from jaxlib import _jax, xla_client
from torch.utils.dlpack import from_dlpack, to_dlpack

from fxhlo import modules, quantized_types, storage
from fxhlo import torch_internals as internals
from fxhlo.compilation_cache import CompilationCache
from fxhlo.transforms import exact
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error

HOST = torch.device("cpu")
# XLA would otherwise skip the rounding in float32 -> bfloat16 -> float32, which eager performs.
EXACT = {"xla_allow_excess_precision": False}
# `xla_cpu_prefer_vector_width` stays at its default: with 512 bits, XLA's `atan` is wrong.
_ON_CPU = {
    # Its `rsqrt` would otherwise refine the processor's estimate, which is both slower and less exact than dividing.
    "xla_cpu_enable_platform_dependent_math": False,
    # XLA's CPU back end allocates its scratch memory at each call. The less it needs, the fewer pages fault.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
    # The ops that go to YNNPACK, less convolutions: on x86, Eigen's are faster, grouped ones by up to three times.
    _ON_CPU["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
# Fusing a slice into a Triton product can abort the process. cuBLAS does the products instead.
_NO_TRITON = {"xla_gpu_enable_triton_gemm": False}
# XLA's GPU back end takes any address by DLPack, and then refuses to run on one that is not a multiple of this.
_GPU_ALIGNMENT = 16
# Its CPU back end copies what lies at a worse address than this, at which torch allocates.
_HOST_ALIGNMENT = 64


def has_started() -> bool:
    """Whether XLA has its threads."""
    return xla_bridge.backends_are_initialized()


def find_device(choice: Any) -> Any:
    """From None (JAX's default), a platform such as "cpu", a name such as "cuda:1", or a JAX device."""
    if choice is None:
        choice = jax.config.jax_default_device
    if isinstance(choice, jax.Device):
        return choice
    platform, _, index = str(choice or "").partition(":")
    try:
        devices = jax.local_devices(backend=platform or None)
    except RuntimeError as error:
        raise Error(f"there is no PJRT device {str(choice)!r}: {error}") from None
    numbered = {str(number): device for number, device in enumerate(devices)}
    if (index or "0") not in numbered:
        raise Error(f"there is no PJRT device {str(choice)!r}: the numbers go from 0 to {len(devices) - 1}")
    return numbered[index or "0"]


@functools.cache
def _plugin(path: str) -> tuple[Any, str]:
    """The first device of a PJRT plugin, and its file's digest. JAX's list of back ends stays as it is."""
    name = f"plugin_{uuid.uuid4().hex}"
    try:
        xla_client.load_pjrt_plugin_dynamically(name, path)
        xla_client.initialize_pjrt_plugin(name)
        with open(path, "rb") as file:
            return xla_client.make_c_api_client(name).local_devices()[0], hashlib.file_digest(
                file, "sha256"
            ).hexdigest()
    except (RuntimeError, OSError) as error:
        raise Error(f"cannot load the PJRT plugin {path}: {error}") from None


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


class Device:
    is_foreign = False  # whether this is the user's compiler, which gets a module as it is

    def __init__(self, choice: Any, cache: str | os.PathLike[str] | None = None) -> None:
        self.device = find_device(choice)
        self.cache = None if cache is None else CompilationCache(cache)
        self.is_host = self.device.platform == "cpu"
        self._is_cuda = "cuda" in self.device.client.platform_version
        self.settings = EXACT | (_ON_CPU if self.is_host else _NO_TRITON if self._is_cuda else {})

    def prepare(self, module: Any) -> None:
        """Edit a module so that XLA computes what it says."""
        exact.prepare(module, "cuda" if self._is_cuda else self.device.platform)

    def compile(self, module: Any) -> Any:
        """The module is changed, so it must be the caller's own copy."""
        self.prepare(module)
        return Executable(self._load(module))

    def overrides(self) -> dict[str, Any]:
        """Our compile options. The passes that XLA_FLAGS turns off stay off."""
        defaults = backend.get_compile_options(1, 1)  # whose parts do not keep it alive
        given = defaults.executable_build_options.debug_options.xla_disable_hlo_passes
        passes = [*filter(None, given.split(",")), "algsimp"]  # it takes floats for real numbers
        if self.is_host and "xla_cpu_use_fusion_emitters" not in os.environ.get("XLA_FLAGS", "") + str(self.settings):
            # It turns a scatter at one position into an op that fusion duplicates, so a step would copy its KV cache 4
            # times. The older emitters cannot do without it.
            passes.append("scatter_expander")
        return self.settings | {"xla_disable_hlo_passes": ",".join(passes)}

    def _load(self, module: Any) -> Any:
        options = backend.get_compile_options(1, 1, np.array([[self.device]]), env_options_overrides=self.overrides())
        if self.cache is None:
            return self._compile(modules.to_bytes(module), options)
        client = self.device.client
        path = self.cache.path([modules.portable(module), options.SerializeAsString(), self._toolchain().encode()])
        if stored := self.cache.read(path):
            return client.deserialize_executable(stored, [self.device], options)
        executable = self._compile(modules.to_bytes(module), options)
        self.cache.write(path, lambda: client.serialize_executable(executable))
        return executable

    def _toolchain(self) -> str:
        """What else decides the machine code. On the CPU, the topology names the processor's features."""
        topology = xla_client.get_topology_for_devices([self.device]).fingerprint()
        versions = jaxlib.__version__, self.device.client.platform_version
        return repr((versions, topology, self.device.device_kind, os.environ.get("XLA_FLAGS")))

    def _compile(self, module: bytes, options: Any) -> Any:
        try:
            return self.device.client.compile_and_load(module, [self.device], options)
        except RuntimeError as error:
            if "No FFI handler registered" not in str(error):
                raise
            raise Error(f"the module has a custom call that this device does not implement: {error}") from None

    def text(self, executable: Any) -> str:
        return executable.loaded.hlo_modules()[0].to_string()

    def run(self, executable: Any, arguments: Sequence[Any]) -> list[Any]:
        return executable(arguments)

    def put(self, tensor: torch.Tensor) -> Any:
        """The tensor on this device. It shares the tensor's memory if that is on the device, row-major and aligned."""
        if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        if self.is_host and tensor.is_cpu and tensor.numel():
            return self.view(_row_major(tensor))
        with jax.enable_x64(True):  # or JAX would narrow 64-bit types
            if tensor.is_cuda and self.device.platform == "gpu" and tensor.numel():
                tensor = _row_major(tensor)
                aligned = tensor.clone() if tensor.data_ptr() % _GPU_ALIGNMENT else tensor
                return jax.dlpack.from_dlpack(aligned, device=self.device)
            return jax.device_put(hlo.to_numpy(tensor), self.device)

    def can_view(self, tensor: torch.Tensor) -> bool:
        """Whether `view` takes the tensor as it is."""
        is_dense = tensor.is_cpu and tensor.numel() > 0 and tensor.stride() == _row_major(tensor).stride()
        return self.is_host and is_dense and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())

    def shares(self, tensor: torch.Tensor, dtype: torch.dtype) -> bool:
        """Whether `put` gives an array of this dtype in the tensor's own memory."""
        if (
            tensor.dtype != dtype
            or not (tensor.numel() and tensor.is_contiguous())
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            return False
        address = storage.address(tensor) + tensor.storage_offset() * tensor.itemsize
        if self.is_host:
            return tensor.is_cpu and self.is_aligned(address)
        is_here = (
            tensor.is_cuda and self.device.platform == "gpu" and tensor.device.index == self.device.local_hardware_id
        )
        return is_here and address % _GPU_ALIGNMENT == 0

    def view(self, tensor: torch.Tensor) -> Any:
        """An array in the tensor's own memory, provided that its address `is_aligned`."""
        return _jax.dlpack_managed_tensor_to_buffer(to_dlpack(tensor), self.device, None)

    def is_aligned(self, address: int) -> bool:
        return address % _HOST_ALIGNMENT == 0

    def put_copy(self, tensor: torch.Tensor) -> Any:
        """The tensor in memory that the device owns, which is all that XLA will update in place."""
        with jax.enable_x64(True):
            return jax.device_put(self.put(tensor), self.device, may_alias=False)

    def put_weight(self, name: str, tensor: torch.Tensor, *, is_state: bool) -> Any:
        """A mesh of devices places it by its name."""
        return self.put_copy(tensor) if is_state else self.put(tensor)

    def get(self, array: Any, where: torch.device) -> torch.Tensor:
        """Waits for the array, and takes over its memory if it is already where it is wanted."""
        if self.is_host:
            (tensor,) = from_host([array])
            return tensor if where == HOST else tensor.to(where)
        if where.type == "cuda" and self.device.platform == "gpu":
            tensor = from_dlpack(array)
        else:
            tensor = hlo.from_numpy(np.asarray(array))
        return tensor.to(where)


class Plugin(Device):
    """The first device of a PJRT plugin, which may take no tensor by DLPack, and may not be XLA at all."""

    is_foreign = True

    def __init__(self, path: str, cache: str | os.PathLike[str] | None = None) -> None:
        device, self._digest = _plugin(path)
        super().__init__(device, cache)
        self.is_host, self.settings = False, self.settings if self._is_cuda else EXACT

    def prepare(self, module: Any) -> None:
        quantized_types.make_arithmetic(module)

    def _toolchain(self) -> str:
        return super()._toolchain() + self._digest


def from_host(arrays: Sequence[Any]) -> list[torch.Tensor]:
    """Waits for arrays on the CPU, and takes over their memory."""
    return [*map(internals.from_capsule, map(_jax.buffer_to_dlpack_managed_tensor, arrays))]


def _row_major(tensor: torch.Tensor) -> torch.Tensor:
    """Torch allows any stride on an axis of size 1, which XLA would take for another layout."""
    tensor = tensor.contiguous()
    return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor
