"""What a check found, as text, JSON and HTML."""

import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fxhlo import rendering
from fxhlo.checking import page
from fxhlo.checking.findings import NodeResult, OutputResult
from fxhlo.checking.reproducer import Reproducer
from fxhlo_maps.errors import Error


@dataclass(frozen=True, repr=False)
class Report:
    """Made by `fxhlo.check`. It is true if the check passed."""

    outputs: tuple[OutputResult, ...]
    first_divergence: NodeResult | None
    nodes: tuple[NodeResult, ...]  # empty unless the nodes were examined
    examined_call: int  # the call that `nodes` describes
    notes: tuple[str, ...]
    backend: str
    _is_named: bool = True  # whether `backend` is enough to find the back end again
    _module: Any = None
    _reproducer: Reproducer | None = None

    @property
    def ok(self) -> bool:
        return self.first_divergence is None and all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  " + "  ".join(cell.ljust(n) for cell, n in zip(row, widths) if n).rstrip() for row in rows]
        sections = [f"{'PASS' if self.ok else 'FAIL'}: {self._headline()}", "\n".join(table)]
        if self.first_divergence:
            lines = [f"  {line}" for line in str(self.first_divergence).splitlines()]
            sections.append("\n".join([f"First node at fault{self._in_call(self.examined_call)}:", *lines]))
        return "\n\n".join([*sections, *self._remarks()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return rendering.render("summary.html", report=self)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return rendering.render("report.html", report=self, **page.contents(self))

    def to_json(self) -> str:
        """Numbers that JSON lacks are the strings "inf", "-inf" and "nan". Complex numbers are strings too."""

        def node(result: NodeResult) -> dict[str, Any]:
            return asdict(result) | {"source": result.source, "own_error": result.own_error}

        findings = {
            "ok": self.ok,
            "backend": self.backend,
            "outputs": [asdict(output) | {"error": output.error, "ok": output.ok} for output in self.outputs],
            "first_divergence": self.first_divergence and node(self.first_divergence),
            "notes": self.notes,
            "examined_call": self.examined_call,
            "nodes": list(map(node, self.nodes)),
        }
        return json.dumps(_plain(findings), indent=2)

    def write_reproducer(self, folder: str | os.PathLike[str]) -> None:
        """Write the first faulty op alone: op.mlir, inputs.npz, expected.npy, and reproduce.py, which runs them."""
        if self._reproducer is None:
            raise Error("no node is at fault, so there is nothing to reproduce")
        self._reproducer.write(Path(folder), self.backend if self._is_named else None)

    def _headline(self) -> str:
        if fault := self.first_divergence:
            return f"{fault.op} on {self.backend} differs from eager PyTorch"
        if not self.ok:
            wrong = sum(not output.ok for output in self.outputs)
            return f"{wrong} of {len(self.outputs)} results on {self.backend} differ from eager PyTorch"
        but = ", as far as random numbers let it be compared" * any(each.allowed is None for each in self.outputs)
        return f"the module on {self.backend} matches eager PyTorch{but}"

    def _in_call(self, call: int) -> str:
        return f" in call {call + 1}" if any(output.call for output in self.outputs) else ""

    def _rows(self) -> list[tuple[str, ...]]:
        """The table of outputs, under its headings."""
        several = any(output.call for output in self.outputs)
        rows: list[tuple[str, ...]] = [("", "call" * several, "result", "type", "error", "allowed", "max abs", "")]
        for output in self.outputs:
            figures = (output.error, output.allowed, output.difference.largest)
            rows.append(
                (
                    "ok" if output.ok else "FAIL",
                    str(output.call + 1) * several,
                    output.name + {"state": " (state)", "input": " (written input)"}.get(output.role, ""),
                    output.type,
                    *(("random", "", "") if output.allowed is None else (f"{x:.1e}" if x else "0" for x in figures)),
                    "" if output.ok else str(output.difference),
                )
            )
        return rows

    def _remarks(self) -> list[str]:
        faults = [node for node in self.nodes if node.at_fault]
        if len(faults) > 1:
            ops = ", ".join(dict.fromkeys(node.op for node in faults))
            return [f"In all, {len(faults)} of {len(self.nodes)} nodes are at fault: {ops}.", *self.notes]
        if self.nodes and self.ok:
            return [f"None of the {len(self.nodes)} nodes has more error than rounding explains.", *self.notes]
        return list(self.notes)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_foreign = isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if is_foreign else value
