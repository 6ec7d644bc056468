"""Compiles a module with IREE for this machine's CPU, and runs it."""

import re
import shutil
import textwrap
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fxhlo.backends import iree_workarounds
from fxhlo.backends.protocol import Loaded, NumpyBackend
from fxhlo.transforms import editing, serializing
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error, UnsupportedError

# Evaluating constants takes a second compilation, for work that loading the module does in no time.
_FLAGS = ["--iree-llvmcpu-target-cpu=host", "--iree-opt-const-eval=false"]
# IREE would otherwise compute float64 in float32. Its own linker has no `exp` or `sin` for it, but the system's has.
_FOR_FLOAT64 = ["--iree-input-demote-f64-to-f32=false", "--iree-llvmcpu-link-embedded=false"]
_LINES_SHOWN, _LONGEST_LINE = 8, 400
_ELEMENT_TYPES = {
    "bool": "BOOL_8",
    "bfloat16": "BFLOAT_16",
    "float8_e4m3fn": "FLOAT_8_E4M3_FN",
    "float8_e4m3fnuz": "FLOAT_8_E4M3_FNUZ",
    "float8_e5m2": "FLOAT_8_E5M2",
    "float8_e5m2fnuz": "FLOAT_8_E5M2_FNUZ",
}


class Iree(NumpyBackend):
    def prepare(self, module: Any) -> None:
        iree_workarounds.prepare(module)

    def load(self, module: Any) -> Loaded:
        return _load(serializing.text(module), editing.result_dtypes(module))


def _load(text: str, results: Sequence[torch.dtype]) -> Loaded:
    """Buffers go in and out as plain bits, because IREE's NumPy interface lacks bfloat16 and float8."""
    try:
        from iree import compiler, runtime
    except ImportError as error:
        raise Error("the iree back end needs IREE: pip install iree-base-compiler iree-base-runtime") from error
    flags = _FLAGS + _FOR_FLOAT64 * ("f64>" in text)
    try:
        binary = compiler.compile_str(text, target_backends=["llvm-cpu"], input_type="stablehlo", extra_args=flags)
    except compiler.CompilerToolError as error:
        advice = "\nIt takes few dynamic shapes; fix the sizes with Program.specialize first." * ("?x" in text)
        reason = _first_diagnostic(str(error), text)
        raise UnsupportedError(f"IREE cannot compile the module: {reason}{advice}") from error
    context = runtime.SystemContext(config=runtime.Config("local-sync"))
    loaded = runtime.VmModule.copy_buffer(context.instance, binary)
    context.add_vm_module(loaded)
    device, lock = context.config.device, threading.Lock()  # a context serves one call at a time

    def put(array: np.ndarray) -> Any:
        name = _ELEMENT_TYPES.get(array.dtype.name, f"{array.dtype.name.rstrip('0123456789')}_{8 * array.itemsize}")
        bits = np.asarray(array, order="C").view(_plain(array.dtype))
        kind = getattr(runtime.HalElementType, name.upper())
        return device.allocator.allocate_buffer_copy(
            runtime.MemoryType.DEVICE_LOCAL, runtime.BufferUsage.DEFAULT, device, bits, kind
        )

    def get(view: Any, dtype: np.dtype) -> np.ndarray:
        return np.array(view.map().asarray(view.shape, _plain(dtype))).view(dtype)

    def call(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        given, taken = runtime.VmVariantList(len(arrays)), runtime.VmVariantList(len(results))
        for array in arrays:
            given.push_ref(put(array))
        try:
            with lock:
                context.vm_context.invoke(loaded.lookup_function("main"), given, taken)
        except (ValueError, RuntimeError) as error:
            raise Error(f"IREE cannot run the module: {error}") from error
        return [
            get(taken.get_as_object(index, runtime.HalBufferView), hlo.numpy_dtype(dtype))
            for index, dtype in enumerate(results)
        ]

    return call


def _first_diagnostic(report: str, text: str) -> str:
    """The whole report quotes the module, in lines that can be megabytes long."""
    if "failed to link executable" in report and not shutil.which("ld"):
        return "it computes in float64, for which IREE needs the system's linker, ld"
    found = re.search(r"^<stdin>:(\d+):\d+: error: (.*)", report, re.MULTILINE)
    lines = [found[2], text.split("\n")[int(found[1]) - 1].strip()] if found else report.splitlines()[:_LINES_SHOWN]
    return "\n  ".join(textwrap.shorten(line, _LONGEST_LINE) for line in lines)


def _plain(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}") if dtype.name in _ELEMENT_TYPES else dtype
