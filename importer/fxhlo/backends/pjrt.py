"""One PJRT device: compiling for it, and moving tensors to and from it."""

import functools
import hashlib
import os
from typing import Any

import jax
import numpy as np
import torch
from jax.extend import backend
from torch.utils.dlpack import from_dlpack

from fxhlo.adapters import storage, xla
from fxhlo.backends import exact, forms, large_reductions
from fxhlo.backends.compilation_cache import CompilationCache
from fxhlo.backends.protocol import HOST, Backend, Executable, is_row_major
from fxhlo.transforms import in_place, modules, quantized_types, serializing
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error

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
    """Its first device, and its file's digest."""
    try:
        device = xla.plugin_device(path)
        with open(path, "rb") as file:
            return device, hashlib.file_digest(file, "sha256").hexdigest()
    except (RuntimeError, OSError) as error:
        raise Error(f"cannot load the PJRT plugin {path}: {error}") from None


class Pjrt(Backend):
    is_foreign = False

    def __init__(self, choice: Any, cache: str | os.PathLike[str] | None = None) -> None:
        self.choice, self.cache = choice, None if cache is None else CompilationCache(cache)

    @functools.cached_property
    def device(self) -> Any:
        return find_device(self.choice)

    @functools.cached_property
    def is_host(self) -> bool:
        return self.device.platform == "cpu" and not self.is_foreign

    @property
    def _is_cuda(self) -> bool:
        return "cuda" in self.device.client.platform_version

    @property
    def _takes_faster_forms(self) -> bool:
        return self.is_host

    def prepare(self, module: Any) -> None:
        in_place.keep_in_place(module)
        if self._takes_faster_forms:
            forms.before_rounding(module)
        exact.prepare(module, "cuda" if self._is_cuda else self.device.platform)
        if self._takes_faster_forms:
            forms.after_rounding(module)
        if self.device.platform == "cpu":
            large_reductions.keep_exact(module)

    def compile(self, module: Any) -> Executable:
        return xla.Executable(self._load(module))

    def overrides(self) -> dict[str, Any]:
        """Our compile options. The passes that XLA_FLAGS turns off stay off."""
        settings = EXACT | (_ON_CPU if self.is_host else _NO_TRITON if self._is_cuda else {})
        defaults = backend.get_compile_options(1, 1)  # whose parts do not keep it alive
        given = defaults.executable_build_options.debug_options.xla_disable_hlo_passes
        passes = [*filter(None, given.split(",")), "algsimp"]  # it takes floats for real numbers
        # It leaves that pass transposes to cancel. Without it, those of bfloat16 or float8 pile up until XLA crashes.
        passes.append("reshape-mover")
        if self.is_host:
            passes.append("cse_barrier_expander")  # which would drop each barrier before ops are fused
        if self.is_host and "xla_cpu_use_fusion_emitters" not in os.environ.get("XLA_FLAGS", "") + str(settings):
            # It turns a scatter at one position into an op that fusion duplicates, so a step would copy its KV cache 4
            # times. The older emitters cannot do without it.
            passes.append("scatter_expander")
        return settings | {"xla_disable_hlo_passes": ",".join(passes)}

    def _load(self, module: Any) -> Any:
        options = backend.get_compile_options(1, 1, np.array([[self.device]]), env_options_overrides=self.overrides())
        if self.cache is None:
            return self._compile(modules.to_bytes(module), options)
        client = self.device.client
        path = self.cache.path([serializing.portable(module), options.SerializeAsString(), self._toolchain().encode()])
        if stored := self.cache.read(path):
            return client.deserialize_executable(stored, [self.device], options)
        executable = self._compile(modules.to_bytes(module), options)
        self.cache.write(path, lambda: client.serialize_executable(executable))
        return executable

    def _toolchain(self) -> str:
        return repr((xla.toolchain(self.device), os.environ.get("XLA_FLAGS")))

    def _compile(self, module: bytes, options: Any) -> Any:
        try:
            return self.device.client.compile_and_load(module, [self.device], options)
        except RuntimeError as error:
            if "No FFI handler registered" not in str(error):
                raise
            raise Error(f"the module has a custom call that this device does not implement: {error}") from None

    def text(self, executable: Any) -> str:
        return executable.loaded.hlo_modules()[0].to_string()

    def wait(self, array: Any) -> None:
        array.block_until_ready()

    def put(self, tensor: torch.Tensor) -> Any:
        """The tensor on this device. It shares the tensor's memory if that is on the device, row-major and aligned."""
        if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.dtype is torch.float4_e2m1fn_x2:
            tensor = tensor.view(torch.uint8)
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
        is_marked = tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
        return self.is_host and is_dense and not is_marked and tensor.dtype is not torch.float4_e2m1fn_x2

    def shares(self, tensor: torch.Tensor, dtype: torch.dtype) -> bool:
        if not is_row_major(tensor, dtype):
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
        return xla.view(tensor, self.device)

    def is_aligned(self, address: int) -> bool:
        return address % _HOST_ALIGNMENT == 0

    def put_weight(self, name: str, tensor: torch.Tensor, *, is_state: bool) -> Any:
        """XLA updates in place only the memory that the device owns."""
        with jax.enable_x64(True):
            return jax.device_put(self.put(tensor), self.device, may_alias=False) if is_state else self.put(tensor)

    def get(self, array: Any, where: torch.device = HOST) -> torch.Tensor:
        if self.is_host:
            (tensor,) = xla.from_host([array])
            return tensor if where == HOST else tensor.to(where)
        if where.type == "cuda" and self.device.platform == "gpu":
            tensor = from_dlpack(array)
        else:
            tensor = hlo.from_numpy(np.asarray(array))
        return tensor.to(where)


class Plugin(Pjrt):
    """The first device of a PJRT plugin, which may take no tensor by DLPack, and may not be XLA at all."""

    is_foreign = True

    def __init__(self, path: str, cache: str | os.PathLike[str] | None = None) -> None:
        device, self._digest = _plugin(path)
        super().__init__(device, cache)

    def prepare(self, module: Any) -> None:
        quantized_types.make_arithmetic(module)

    def _toolchain(self) -> str:
        return super()._toolchain() + self._digest


def _row_major(tensor: torch.Tensor) -> torch.Tensor:
    """Torch allows any stride on an axis of size 1, which XLA would take for another layout."""
    tensor = tensor.contiguous()
    return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor
