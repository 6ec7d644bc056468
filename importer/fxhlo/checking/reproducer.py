"""One faulty op, with its inputs and the expected result, as files for a bug report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fxhlo import modules, rendering
from fxhlo.checking.compare import is_inexact, typical
from fxhlo.checking.findings import NodeResult
from fxhlo.program import Program
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error

_FILES = ("op.mlir", "inputs.npz", "expected.npy", "reproduce.py")


@dataclass(frozen=True)
class Reproducer:
    text: str
    inputs: list[np.ndarray]
    expected: torch.Tensor
    node: NodeResult

    @classmethod
    def of(cls, program: Program, args: Sequence[Any], expected: torch.Tensor, node: NodeResult) -> Self:
        runtime = program._runtime
        arrays, sizes, _ = runtime.device_arguments(*runtime.bind(args, {}))
        text = modules.text(runtime.static_module(runtime.lowered.module, sizes))
        expected = expected.detach().to("cpu", program.signature.results[0].dtype, copy=True)  # a target may narrow it
        return cls(text, [np.array(array) for array in arrays], expected, node)

    def write(self, folder: Path, backend: str | None) -> None:
        """Replaces an earlier reproducer in the folder, and no other file."""
        script = folder / _FILES[-1]
        is_ours = script.exists() and b"fxhlo check" in script.read_bytes()
        if not is_ours and (taken := [name for name in _FILES if (folder / name).exists()]):
            raise Error(f"{folder} already holds {taken[0]}, which is not part of an earlier reproducer")
        expected, allowed = hlo.to_numpy(self.expected), self.node.allowed or 0
        text = rendering.render(
            "reproduce.py.jinja",
            node=self.node,
            backend=backend,
            dtypes=[array.dtype.name for array in self.inputs],
            result_dtype=expected.dtype.name,
            inexact=is_inexact(self.expected.dtype),
            wide="complex" if self.expected.is_complex() else "float",
            rtol=allowed,
            atol=allowed * typical(self.expected.reshape(-1)) if allowed else 0,
        )
        folder.mkdir(parents=True, exist_ok=True)
        script.write_text(text, encoding="utf-8", errors="backslashreplace")
        (folder / "op.mlir").write_text(self.text, encoding="utf-8")
        np.savez(folder / "inputs.npz", *map(_storable, self.inputs))
        np.save(folder / "expected.npy", _storable(expected))


def _storable(array: np.ndarray) -> np.ndarray:
    """NumPy's files know neither bfloat16 nor float8, so those go as their bits."""
    return array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")
