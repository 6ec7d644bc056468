"""The compilers that run a module: XLA and plugins through PJRT, IREE, the interpreter, or a user's function."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from fxhlo.backends import process
from fxhlo.backends.function import Function
from fxhlo.backends.interpreter import Interpreter
from fxhlo.backends.iree import Iree
from fxhlo.backends.pjrt import Pjrt, Plugin
from fxhlo.backends.protocol import Backend, Loaded, NumpyBackend, require_static
from fxhlo.options import Options
from fxhlo.transforms import modules, serializing
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error

__all__ = ["load", "run"]

_NAMED: dict[str, type[Interpreter | Iree]] = {"interpreter": Interpreter, "iree": Iree}


def run(module: bytes | str, arrays: Sequence[np.ndarray], backend: Any = None) -> list[np.ndarray]:
    """The results of `@main`, for a module given as a portable artifact or as text.

    `backend` is a PJRT platform such as "cpu" (None is JAX's default), the path of a PJRT plugin, "interpreter",
    "iree", or a function from a portable artifact and a list of arrays to a list of arrays.
    """
    return load(module, backend)(arrays)


def load(module: bytes | str, backend: Any = None, *, cache: str | os.PathLike[str] | None = None) -> Loaded:
    """Like `run`, but compiles once and gives a function of the arrays."""
    artifact = module if isinstance(module, bytes) else serializing.portable(_read(module))
    found = find(backend, cache)
    if isinstance(found, Function):
        return functools.partial(found.run, artifact)
    parsed = _read(artifact)
    if isinstance(found, NumpyBackend):
        found.prepare(parsed)
        return found.load(parsed)
    require_static(parsed, "XLA compiles")
    executable = found.executable(parsed)

    def loaded(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = executable([found.put(hlo.from_numpy(np.asarray(array))) for array in arrays])
        return [hlo.to_numpy(found.get(result)) for result in results]

    return loaded


def _read(module: bytes | str) -> Any:
    try:
        parsed = serializing.from_portable(module) if isinstance(module, bytes) else modules.parse(module)
        modules.main_of(parsed)
    except (KeyError, ValueError, modules.MLIRError) as error:
        raise Error(f"expected a module with a @main, as a StableHLO portable artifact or as text: {error}") from None
    return parsed


def chosen_by(options: Options) -> Backend:
    """A `device` is looked for at the first call, so that an import does not start XLA."""
    return Pjrt(options.device, options.cache) if options.backend is None else find(options.backend, options.cache)


def find(backend: Any, cache: str | os.PathLike[str] | None = None) -> Backend:
    """For anything that `run` takes. Only PJRT's executables can go into a cache."""
    if isinstance(backend, Backend):
        return backend
    if callable(backend):
        return Function(backend)
    if backend in _NAMED:
        return _NAMED[backend]()
    process.refuse_after_fork()
    if _is_plugin(backend):
        return Plugin(os.path.abspath(backend), cache)
    try:
        return Pjrt(Pjrt(backend).device, cache)
    except Error as error:
        raise Error(f'{error}\nA back end may also be "interpreter", "iree" or the path of a PJRT plugin.') from None


def name_of(backend: Any) -> str:
    """For anything but a function, a name that finds the back end again from any folder."""
    if callable(backend):
        return getattr(backend, "__name__", type(backend).__name__)
    return os.path.abspath(backend) if _is_plugin(backend) else str(backend)


def _is_plugin(backend: Any) -> bool:
    return isinstance(backend, os.PathLike) or str(backend).endswith((".so", ".dylib", ".dll"))
