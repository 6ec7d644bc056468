"""One fault as files for a bug report: a static module, its inputs, and the results that it should give."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from jax.interpreters import mlir

from fxhlo import rendering
from fxhlo.backends.pjrt import Pjrt
from fxhlo.checking import rounding
from fxhlo.checking.compare import is_inexact, typical
from fxhlo.checking.probes import Bench, Finding
from fxhlo.runtime import Runtime
from fxhlo.transforms import modules, serializing
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error

_SCRIPT, _MARK = "reproduce.py", b"fxhlo check"
_FILES = ("op.mlir", "check.mlir", "inputs.npz", "expected.npy", "input_*.npy", "expected_*.npy", _SCRIPT)


@dataclass(frozen=True)
class Expected:
    position: int  # among the module's results
    tensor: torch.Tensor
    allowed: float

    @property
    def atol(self) -> float:
        return self.allowed * typical(self.tensor.reshape(-1)) if self.allowed else 0.0


@dataclass(frozen=True)
class Reproducer:
    text: str
    inputs: list[np.ndarray]
    expected: list[Expected]  # the result that is wrong comes first

    @classmethod
    def of(cls, bench: Bench, finding: Finding) -> Self:
        probe, given = finding.probe, bench.given(finding.probe)
        results = bench.results(bench.ends(probe))
        program, arguments = bench.program(probe, results, given, backend=Pjrt("cpu"))
        judged = [finding.result] if finding.result else results
        expectation, expected = bench.reference.expect(judged, given), []
        for index, result in enumerate(judged):
            if any(bench.outline[node].draws for node in probe.nodes):  # every right back end draws XLA's numbers
                value = bench.run(probe, results, given, backend=Pjrt("cpu"))[result]
                expected.append((results.index(result), value, rounding.tolerance(value.dtype, rounding.MANY)))
            else:
                allowed = expectation.loose(index, rounding.SEVERAL).worst if finding.result is None else 0
                expected.append((results.index(result), expectation.values[index], finding.verdict.allowed or allowed))
        return cls.of_call(program, arguments, {}, expected)

    @classmethod
    def of_call(cls, runtime: Runtime, args: Any, kwargs: Any, expected: Sequence[tuple[int, Any, float]]) -> Self:
        """It must run on XLA, which measures the sizes that depend on data."""
        (module, inputs), slots = runtime.static_call(args, kwargs), runtime.signature.results
        # A target may narrow a result.
        tensors = [torch.as_tensor(value).to("cpu", slots[at].dtype, copy=True) for at, value, _ in expected]
        rows = [Expected(at, x, allowed * is_inexact(x.dtype)) for (at, _, allowed), x in zip(expected, tensors)]
        return cls(serializing.text(module), [*map(hlo.to_numpy, inputs)], rows)

    def write(self, folder: Path, title: str, backend: str | None) -> None:
        """Replaces an earlier reproducer in the folder, and no other file."""
        clear(folder)
        arrays = [hlo.to_numpy(each.tensor) for each in self.expected]
        files = [
            "expected.npy" if not index else f"expected_{each.position}.npy" for index, each in enumerate(self.expected)
        ]
        script = rendering.render(
            "reproduce.py.jinja",
            title=title,
            backend=backend,
            dtypes=[array.dtype.name for array in self.inputs],
            results=[
                (each.position, file, array.dtype.name, float(f"{each.allowed:.3g}"), float(f"{each.atol:.3g}"))
                for each, file, array in zip(self.expected, files, arrays)
            ],
        )
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _SCRIPT).write_text(script, encoding="utf-8", errors="backslashreplace")
        (folder / "op.mlir").write_text(self.text, encoding="utf-8")
        (folder / "check.mlir").write_text(self.self_contained(), encoding="utf-8")
        np.savez(folder / "inputs.npz", *map(_storable, self.inputs))
        for file, array in [*zip(files, arrays), *((f"input_{index}.npy", x) for index, x in enumerate(self.inputs))]:
            np.save(folder / file, _storable(array))

    def self_contained(self) -> str:
        """With a `@main` that calls the module on its inputs and checks it, for `stablehlo-translate --interpret`."""
        module = modules.parse(self.text)
        main = modules.main_of(module)
        kind = main.attributes["function_type"].value
        modules.rename(main, "reproducer")

        def literal(array: np.ndarray) -> str:
            with module.context, main.location:
                return str(mlir.ir_attribute(np.asarray(array, order="C")))

        lines = [f"%input{index} = stablehlo.constant {literal(x)}" for index, x in enumerate(self.inputs)]
        names = [
            ", ".join(f"%{stem}{index}" for index in range(len(side)))
            for stem, side in (("input", kind.inputs), ("result", kind.results))
        ]
        lines.append(f"{names[1]}{' = ' * bool(kind.results)}func.call @reproducer({names[0]}) : {kind}")
        for each in self.expected:
            operands = f"%result{each.position}, {literal(hlo.to_numpy(each.tensor))}"
            if is_inexact(each.tensor.dtype):
                lines.append(f"check.expect_almost_eq_const {operands} {{tolerance = {_absolute(each):.3e} : f64}}")
            else:
                lines.append(f"check.expect_eq_const {operands}")
        body = textwrap.indent("\n".join([*lines, "func.return"]), "  ")
        functions = "\n".join(function.get_asm() for function in module.body.operations)
        return f"// RUN: stablehlo-translate --interpret %s\n{functions}\nfunc.func @main() {{\n{body}\n}}\n"


def clear(folder: Path) -> None:
    """Remove an earlier reproducer's files. Raises if they are somebody else's."""
    script, taken = folder / _SCRIPT, [path for pattern in _FILES for path in sorted(folder.glob(pattern))]
    if taken and not (script.is_file() and _MARK in script.read_bytes()):
        raise Error(f"{folder} already holds {taken[0].name}, which is not part of an earlier reproducer")
    for path in taken:
        path.unlink()


def _absolute(expected: Expected) -> float:
    """The dialect has one tolerance for all elements. A mask's huge numbers must not set it."""
    magnitudes = expected.tensor.to(torch.complex128).abs()
    ordinary = magnitudes[magnitudes < max(1e9, 1e3 * typical(expected.tensor.reshape(-1)))]
    return expected.atol + expected.allowed * (float(ordinary.max()) if len(ordinary) else 0.0)


def _storable(array: np.ndarray) -> np.ndarray:
    """NumPy's files know neither bfloat16 nor float8, so those go as their bits."""
    return array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")
