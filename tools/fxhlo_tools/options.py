"""The flags that become options of `fxhlo.export`, for every subcommand that imports a model."""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fxhlo_tools.errors import UsageError

# Those that shape the module, and so cannot apply to a saved one.
IMPORT_FLAGS = ("checks", "weights", "quantization", "target", "ops", "layout", "module")
TIMEOUT = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("import options")
    group.add_argument("--device", metavar="NAME", help="the PJRT backend, such as cpu or cuda (default: JAX's)")
    group.add_argument(
        "--checks",
        action="store_true",
        default=None,
        help="give the module the status of the run-time checks as its last result",
    )
    group.add_argument("--weights", choices=["arguments", "constants"], help="constants: bake them into the module")
    group.add_argument(
        "--quantization", choices=["arithmetic", "types"], help="types: give quantised tensors !quant.uniform types"
    )
    group.add_argument("--target", metavar="NAME", help="cpu, narrow, tiled, or file.py:name for your own fxhlo.Target")
    group.add_argument("--ops", metavar="FILE", type=Path, help="use only the StableHLO ops that this file lists")
    group.add_argument("--layout", choices=["nchw", "nhwc"], help="give every convolution this layout")
    group.add_argument(
        "--module", metavar="PATH", help="only this submodule, such as encoder.layer.0, on the inputs that it gets"
    )


def given_for_a_model(call: argparse.Namespace) -> list[str]:
    """The flags of this call, as they are typed, that choose what is imported or how."""
    flags = ("dynamic", "size", "bound", "dtype", "task", "max_length", "entry", *IMPORT_FLAGS)
    return [f"--{flag.replace('_', '-')}" for flag in flags if getattr(call, flag) not in (None, [])]


def from_call(call: argparse.Namespace) -> dict[str, Any]:
    """The options that the call sets. The defaults are the library's."""
    options = {
        "device": call.device,
        "cache": getattr(call, "cache", None),  # only the commands that run a module take it
        "checks": call.checks,
        "weights": call.weights,
        "quantization": call.quantization,
        "target": target(call),
        "ops": op_set(call),
        "layout": call.layout,
    }
    return {name: value for name, value in options.items() if value is not None}


def target(call: argparse.Namespace) -> Any:
    if call.target is None:
        return None
    from fxhlo_maps.targets import TARGETS, Target

    found = _in_file(call, "target") or TARGETS.get(call.target)
    if not isinstance(found, Target):
        raise UsageError(f"--target: {call.target} is not {', '.join(TARGETS)} or a fxhlo.Target named as file.py:name")
    return found


def op_set(call: argparse.Namespace) -> Any:
    if call.ops is None:
        return None
    if "op_set" not in call:  # the file may be a pipe
        from fxhlo_maps.targets import read_ops

        try:
            call.op_set = read_ops(call.ops)
        except OSError as error:
            raise UsageError(f"--ops: cannot read {call.ops}: {error.strerror}") from error
        except ValueError as error:
            raise UsageError(f"--ops: {error}") from error
    return call.op_set


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        metavar="NAME",
        help="what runs the module: a PJRT platform, a plugin's .so file, interpreter, iree, or file.py:function",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        help=f"how long the back end may take for one module (default: {TIMEOUT} with --backend)",
    )
    parser.add_argument(
        "--cache", metavar="FOLDER", type=Path, help="keep what PJRT compiles here, so that the next run starts sooner"
    )


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, but got {text!r}")


def timeout(call: argparse.Namespace) -> float | None:
    """With one, the back end runs in a child process. XLA's own platforms need none."""
    is_xla = (call.backend or "cpu").partition(":")[0] in ("cpu", "cuda", "gpu", "rocm", "tpu")
    return call.timeout or (None if is_xla else TIMEOUT)


class _InFile:
    """A function that a child process gets by running its file."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        file, _, self.__name__ = name.rpartition(":")
        self._path, self._function = Path(file).resolve(), function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> Any:
        from fxhlo_tools.sources import python_file

        return python_file.find, (self._path, self.__name__, {})


def backend(call: argparse.Namespace) -> Any:
    if call.backend and call.device:
        raise UsageError("give either --backend or --device, not both")
    if call.cache and call.cache.exists() and not call.cache.is_dir():
        raise UsageError(f"--cache: {call.cache} is not a folder")
    found = _in_file(call, "backend")
    if call.cache and (found is not None or call.backend in ("interpreter", "iree")):
        raise UsageError(f"--cache keeps PJRT's executables, and {call.backend} makes none")
    if found is not None and not callable(found):
        raise UsageError(f"--backend: {call.backend} must be a function from a module's bytes and arrays to arrays")
    return call.backend if found is None else _InFile(call.backend, found)


def _in_file(call: argparse.Namespace, flag: str) -> Any:
    """What a flag names as `file.py:name`, or None if it has another form."""
    file, _, name = (getattr(call, flag) or "").rpartition(":")
    if not file.lower().endswith(".py"):
        return None
    if not Path(file).is_file():
        raise UsageError(f"--{flag}: there is no file {file}")
    from fxhlo_tools.sources import python_file

    return python_file.find(Path(file), name, call.files_run)
