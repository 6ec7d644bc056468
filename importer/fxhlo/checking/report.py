"""What a check found, as text, JSON and HTML."""

import contextlib
import json
import math
import os
import textwrap
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fxhlo import rendering
from fxhlo.checking import page, reproducer
from fxhlo.checking.findings import Fault, NodeResult, OutputResult
from fxhlo_maps.errors import Error


@dataclass(frozen=True, repr=False)
class Report:
    """Made by `fxhlo.check`. It is true if the check passed."""

    outputs: tuple[OutputResult, ...]
    faults: tuple[Fault, ...]
    nodes: tuple[NodeResult, ...]  # empty unless the nodes were examined
    examined_call: int  # the call that `nodes` describes
    notes: tuple[str, ...]
    backend: str
    is_complete: bool = True  # False if the nodes had to be examined, and could not be
    _is_named: bool = True  # whether `backend` is enough to find the back end again
    _module: Any = None

    @property
    def ok(self) -> bool:
        return self.is_complete and not self.faults and all(output.ok for output in self.outputs)

    @property
    def first_divergence(self) -> NodeResult | None:
        return next((fault.nodes[0] for fault in self.faults if fault.nodes), None)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  " + "  ".join(cell.ljust(n) for cell, n in zip(row, widths) if n).rstrip() for row in rows]
        sections = [f"{'PASS' if self.ok else 'FAIL'}: {self._headline()}", *["\n".join(table)] * bool(self.outputs)]
        sections += [f"{title}:\n{textwrap.indent(str(fault), '  ')}" for title, fault in self._titled_faults()]
        return "\n\n".join([*sections, *self._remarks()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return rendering.render("summary.html", report=self)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return rendering.render("report.html", report=self, **page.contents(self.nodes, self.faults, self._module))

    def to_json(self) -> str:
        """Numbers that JSON lacks are the strings "inf", "-inf" and "nan". Complex numbers are strings too."""

        def node(result: NodeResult) -> dict[str, Any]:
            return asdict(result) | {"source": result.source, "own_error": result.own_error}

        def fault(found: Fault) -> dict[str, Any]:
            fields = asdict(replace(found, nodes=(), reproducer=None)) | {"nodes": list(map(node, found.nodes))}
            return {name: value for name, value in fields.items() if name != "reproducer"}

        findings = {
            "ok": self.ok,
            "backend": self.backend,
            "outputs": [asdict(output) | {"error": output.error, "ok": output.ok} for output in self.outputs],
            "first_divergence": self.first_divergence and node(self.first_divergence),
            "faults": list(map(fault, self.faults)),
            "is_complete": self.is_complete,
            "notes": self.notes,
            "examined_call": self.examined_call,
            "nodes": list(map(node, self.nodes)),
        }
        return json.dumps(_plain(findings), indent=2)

    def write_reproducer(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each fault alone: the first in this folder, the others in `fault_2` and so on. Gives the folders."""
        faults = {number: fault for number, fault in enumerate(self.faults, 1) if fault.reproducer}
        if not faults:
            raise Error("no node is at fault, so there is nothing to reproduce")
        for earlier in Path(folder).glob("fault_[0-9]*"):
            reproducer.clear(earlier)
            with contextlib.suppress(OSError):  # the user has put something there
                earlier.rmdir()
        folders = [Path(folder) / (f"fault_{number}" if number > min(faults) else "") for number in faults]
        for fault, place in zip(faults.values(), folders):
            title = fault.ops + (f" at {fault.nodes[0].source or fault.nodes[0].node}" if fault.nodes else "")
            fault.reproducer.write(place, title, self.backend if self._is_named else None)
        return folders

    def _titled_faults(self) -> list[tuple[str, Fault]]:
        call = self._in_call(self.examined_call)
        if len(self.faults) == 1 and self.faults[0].together == 1:
            return [(f"First node at fault{call}", self.faults[0])]
        return [
            (f"Fault {number} of {len(self.faults)}{call}: {fault.headline(self.backend)}", fault)
            for number, fault in enumerate(self.faults, 1)
        ]

    def _headline(self) -> str:
        if self.faults:
            more = len(self.faults) - 1
            others = f", and {more} more fault{'s' * (more > 1)} follow{'s' * (more == 1)}" * bool(more)
            return self.faults[0].headline(self.backend) + others
        if not self.is_complete and all(output.ok for output in self.outputs):
            return f"the outputs on {self.backend} cannot show every fault, and the nodes could not be examined"
        if not self.ok:
            wrong = sum(not output.ok for output in self.outputs)
            return f"{wrong} of {len(self.outputs)} results on {self.backend} differ from eager PyTorch"
        but = ", as far as random numbers let it be compared" * any(each.allowed is None for each in self.outputs)
        return f"the module on {self.backend} matches eager PyTorch{but}"

    def _in_call(self, call: int) -> str:
        return f" in call {call + 1}" if call or any(output.call for output in self.outputs) else ""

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
                    output.label,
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
