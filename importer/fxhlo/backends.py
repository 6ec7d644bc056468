"""Runs a module of static shapes on any back end: NumPy arrays in, NumPy arrays out."""

import os
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fxhlo import modules, pjrt, process
from fxhlo.integrations import interpreter, iree
from fxhlo.transforms import editing
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error

__all__ = ["load", "run"]

Loaded = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
_LOADERS = {"interpreter": interpreter.load, "iree": iree.load}


class ProtocolError(Error):
    """A back end is not one, or gives something other than the results of `@main`."""


class BackendFailure(Error):
    """A back end gave no results for a module. The `kind` is "refused", "crash" or "hang"."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return f"the back end {FAILURES[self.kind]}: {self.message}"


FAILURES = {"refused": "refused the module", "crash": "crashed", "hang": "hung"}


def message_of(error: Exception) -> str:
    """With what a compiler said, if it ran as a command."""
    said = getattr(error, "stderr", None) or ""
    text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return f"{text}\n{said.decode(errors='replace') if isinstance(said, bytes) else said}".strip()


def run(module: bytes | str, arrays: Sequence[np.ndarray], backend: Any = None) -> list[np.ndarray]:
    """The results of `@main`, for a module given as a portable artifact or as text.

    `backend` is a PJRT platform such as "cpu" (None is JAX's default), the path of a PJRT plugin, "interpreter",
    "iree", or a function from a portable artifact and a list of arrays to a list of arrays.
    """
    return load(module, backend)(arrays)


def load(module: bytes | str, backend: Any = None, *, cache: str | os.PathLike[str] | None = None) -> Loaded:
    """Like `run`, but compiles once and gives a function of the arrays."""
    artifact = module if isinstance(module, bytes) else modules.portable(_read(module))
    if callable(backend):
        return lambda arrays: _as_arrays(backend(artifact, list(arrays)))
    if backend in _LOADERS:
        parsed = _read(artifact)
        return _LOADERS[backend](parsed, _result_dtypes(parsed))
    process.refuse_after_fork()
    device = device_for(backend, cache)
    kind = modules.main_of(_read(artifact)).attributes["function_type"].value
    if not all(tensor.has_static_shape for tensor in (*kind.inputs, *kind.results)):
        raise Error("XLA compiles only static shapes; fix the sizes with Program.specialize first")
    executable = device.compile(_read(artifact))

    def loaded(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = device.run(executable, [device.put(hlo.from_numpy(np.asarray(array))) for array in arrays])
        return [hlo.to_numpy(device.get(result, pjrt.HOST)) for result in results]

    return loaded


def call(device: pjrt.Device, module: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Compile a module that is the caller's own copy, and run it once."""
    return [device.get(x, pjrt.HOST) for x in device.run(device.compile(module), [*map(device.put, tensors)])]


def _read(module: bytes | str) -> Any:
    try:
        parsed = modules.from_portable(module) if isinstance(module, bytes) else modules.parse(module)
        modules.main_of(parsed)
    except (KeyError, ValueError, modules.MLIRError) as error:
        raise Error(f"expected a module with a @main, as a StableHLO portable artifact or as text: {error}") from None
    return parsed


def _as_arrays(results: Any) -> list[np.ndarray]:
    results = results if isinstance(results, list | tuple) else [results]
    arrays = [hlo.to_numpy(each) if isinstance(each, torch.Tensor) else np.asarray(each) for each in results]
    known = {hlo.numpy_dtype(dtype) for dtype in hlo.DTYPES}
    for result, array in zip(results, arrays):
        if array.dtype not in known:
            raise ProtocolError(
                f"a back end must give a list of arrays of numbers, but this one gave {reprlib.repr(result)}"
            )
    return arrays


def device_for(backend: Any, cache: str | os.PathLike[str] | None = None) -> pjrt.Device:
    """The back end, as a `Program` drives it. Only PJRT's executables can go into a cache."""
    if callable(backend) or backend in _LOADERS:
        return _ArrayDevice(backend)
    if _is_plugin(backend):
        return pjrt.Plugin(os.path.abspath(backend), cache)
    try:
        return pjrt.Device(backend, cache)
    except Error as error:
        raise Error(f'{error}\nA back end may also be "interpreter", "iree" or the path of a PJRT plugin.') from None


def name_of(backend: Any) -> str:
    """For anything but a function, a name that finds the back end again from any folder."""
    if callable(backend):
        return getattr(backend, "__name__", type(backend).__name__)
    return os.path.abspath(backend) if _is_plugin(backend) else str(backend)


def _is_plugin(backend: Any) -> bool:
    return isinstance(backend, os.PathLike) or str(backend).endswith((".so", ".dylib", ".dll"))


class _ArrayDevice(pjrt.Device):
    """Keeps its arrays on the host, and hands each call to a back end that is not PJRT."""

    is_foreign = True

    def __init__(self, backend: Any) -> None:
        super().__init__("cpu")
        self.backend = backend

    def compile(self, module: Any) -> Any:
        return load(modules.portable(module), self.backend), len(modules.result_types(module))

    def run(self, executable: Any, arguments: Sequence[Any]) -> list[Any]:
        call, count = executable
        results = call([np.asarray(argument) for argument in arguments])  # read-only, so the weights are safe
        if len(results) != count:
            raise ProtocolError(f"the back end gave {len(results)} results, but the module has {count}")
        return [self.put_copy(hlo.from_numpy(result)) for result in results]


def _result_dtypes(module: Any) -> list[torch.dtype]:
    return list(map(editing.dtype_in, modules.result_types(module)))
