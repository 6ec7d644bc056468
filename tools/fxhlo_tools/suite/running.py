"""Runs the cases of a suite on a back end, and reports as a table, JSON or JUnit XML."""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from xml.etree import ElementTree

from fxhlo import archive
from fxhlo.backends.protocol import Backend, BackendFailure, ProtocolError
from fxhlo.checking import sample_verdict
from fxhlo.checking.probes import WRONG, called
from fxhlo.runtime import Runtime
from fxhlo_maps.errors import ArchiveError
from fxhlo_tools.suite.folder import Case
from fxhlo_tools.terminal import shortened, table

OK, DAMAGED = "ok", "damaged"
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class Verdict:
    case: Case
    kind: str  # "ok", "wrong", "refused", "crash", "hang" or "damaged"
    message: str
    seconds: float
    # Of the result that is furthest beyond its allowance, or nearest to it.
    error: float | None = None
    allowed: float | None = None

    @property
    def ok(self) -> bool:
        return self.kind == OK


def judge(suite: Path, case: Case, backend: Backend, tolerance: float | None) -> Verdict:
    start = time.monotonic()
    try:
        saved = archive.read(suite / case.name)
        if saved.sample is None:
            raise ArchiveError(f"{case.name} holds no sample")
        rows = called(sample_verdict.judge, Runtime(saved.modules[0], backend), saved.sample, tolerance)[1]
    except BackendFailure as failure:
        return Verdict(case, failure.kind, failure.message, time.monotonic() - start)
    except (ArchiveError, ProtocolError) as error:
        return Verdict(
            case, DAMAGED if isinstance(error, ArchiveError) else WRONG, str(error), time.monotonic() - start
        )
    message = "\n".join(
        f"{row.label}: error {row.error:.2g}, allowed {row.allowed:.2g} ({row.difference})"
        for row in rows
        if not row.ok
    )
    worst = max(rows, key=lambda row: (not row.ok, row.error / (row.allowed or 1)), default=None)
    errors = (worst.error, worst.allowed) if worst else ()
    return Verdict(case, WRONG if message else OK, message, time.monotonic() - start, *errors)


def suspects(verdicts: Sequence[Verdict]) -> list[tuple[str, int]]:
    """The StableHLO ops that no passing case holds, each with the number of cases that do."""
    proven = {op for verdict in verdicts if verdict.ok for op in verdict.case.stablehlo}
    failed = (verdict.case for verdict in verdicts if verdict.kind not in (OK, DAMAGED))
    return Counter(op for case in failed for op in case.stablehlo if op not in proven).most_common()


def as_text(verdicts: Sequence[Verdict]) -> str:
    rows = [("result", "case", "error", "types", "source")]
    for verdict in verdicts:
        case, error = verdict.case, "" if verdict.error is None else f"{verdict.error:.1e}"
        where = " in ".join(filter(None, (case.source, case.module)))
        rows.append(
            (verdict.kind if verdict.ok else verdict.kind.upper(), case.name, error, shortened(case.types, 60), where)
        )
    failures = [f"{each.case.name}: {each.message}".replace("\n", "\n  ") for each in verdicts if not each.ok]
    unproven = ", ".join(f"{op.removeprefix('stablehlo.')} ({count})" for op, count in suspects(verdicts))
    counts = Counter(verdict.kind for verdict in verdicts)
    summary = f"{'FAIL' if failures else 'PASS'}: {counts.pop(OK, 0)} of {len(verdicts)} cases pass"
    summary += "".join(f", {count} {kind}" for kind, count in counts.most_common())
    sections = [table(rows), "\n".join(failures), unproven and f"Ops that only failing cases hold: {unproven}", summary]
    return "\n\n".join(filter(None, sections))


def as_json(verdicts: Sequence[Verdict], backend: str) -> str:
    """JSON has no infinity, so such an error is null."""
    cases = [
        asdict(each.case)
        | {"ok": each.ok, "kind": each.kind, "message": each.message, "seconds": round(each.seconds, 3)}
        | {"error": _finite(each.error), "allowed": _finite(each.allowed)}
        for each in verdicts
    ]
    counts = Counter(verdict.kind for verdict in verdicts)
    summary = {"ok": all(each.ok for each in verdicts), "backend": backend, "counts": counts}
    return json.dumps(summary | {"suspects": dict(suspects(verdicts)), "cases": cases}, indent=2)


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def as_junit(verdicts: Sequence[Verdict], backend: str) -> bytes:
    """Every fault of the back end is a failure. Only a damaged case, which tells nothing of it, is an error."""

    def element(parent: ElementTree.Element, tag: str, text: str = "", /, **attributes: object) -> ElementTree.Element:
        clean = {name: _NOT_XML.sub("?", str(value)) for name, value in attributes.items()}
        child = ElementTree.SubElement(parent, tag, clean)
        child.text = _NOT_XML.sub("?", text)
        return child

    tags = [None if each.ok else "error" if each.kind == DAMAGED else "failure" for each in verdicts]
    totals = {"tests": len(tags), "failures": tags.count("failure"), "errors": tags.count("error"), "skipped": 0}
    root = ElementTree.Element("testsuites", name="fxhlo run")
    suite = element(root, "testsuite", name=backend, **totals, time=f"{sum(each.seconds for each in verdicts):.3f}")
    for verdict, tag in zip(verdicts, tags):
        case = verdict.case
        test = element(suite, "testcase", classname=case.op, name=case.name, time=f"{verdict.seconds:.3f}")
        if tag:
            text = "\n".join(filter(None, (verdict.message, case.types, case.module, case.source)))
            element(test, tag, text, type=verdict.kind, message=verdict.message.partition("\n")[0])
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"
