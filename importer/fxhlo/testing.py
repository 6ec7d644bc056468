"""For users' own test suites."""

import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from fxhlo.api import check, export, import_program
from fxhlo.checking.report import Report
from fxhlo.inspecting import diff
from fxhlo.inspecting.listing import Listing
from fxhlo.program import Program
from fxhlo.transforms import modules

__all__ = ["assert_golden", "assert_matches"]

UPDATE_GOLDEN = "FXHLO_UPDATE_GOLDEN"
_ONLY_FOR_CHECK = ("more_inputs", "every_node", "precision", "gradients", "timeout")
_CHANGES_SHOWN = 40
_ADVICE = f"pass update=True, or set {UPDATE_GOLDEN}=1"


def assert_matches(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **options: Any) -> Report:
    """Run `fxhlo.check` with these arguments, and raise an AssertionError that holds the report unless it passes."""
    __tracebackhide__ = True  # pytest then points at the caller
    report = check(model, args, kwargs, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report


def assert_golden(
    path: str | os.PathLike[str],
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    update: bool = False,
    **options: Any,
) -> Program:
    """Raise an AssertionError unless the model's module is like the one at `path`, and gives eager's numbers.

    Modules are compared by structure, so comments and the numbering of values do not count. Only with `update`, or with
    FXHLO_UPDATE_GOLDEN=1 in the environment, is the file written, and then only with a module whose numbers are right.
    The `options` are those of `fxhlo.check`.
    """
    __tracebackhide__ = True
    path, update = Path(path), update or os.environ.get(UPDATE_GOLDEN, "").lower() in ("1", "true", "yes")
    if not (update or path.is_file()):
        raise AssertionError(f"there is no golden file {path}. To write it, {_ADVICE}")
    report = check(model, args, kwargs, **options)
    program = _imported(model, args, kwargs, {name: x for name, x in options.items() if name not in _ONLY_FOR_CHECK})
    changes = [] if update else diff.changes(_stored(path), Listing.of(program._runtime.lowered))
    problems = [] if report.ok else [str(report)]
    if changes:
        problems.insert(0, f"the module differs from {path}:\n{diff.as_text(changes, _CHANGES_SHOWN)}")
        problems += [f"Its numbers are right. If the change is meant, {_ADVICE}"] * report.ok
    if problems:
        raise AssertionError("\n\n".join(problems))
    if update:
        _write(path, program.text().encode())
    return program


def _imported(model: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> Program:
    if isinstance(model, ExportedProgram) and options.get("module") is None:
        return import_program(
            model, **{name: x for name, x in options.items() if name not in ("module", "dynamic_shapes")}
        )
    return export(model, args, kwargs, **options)


def _stored(path: Path) -> Listing:
    __tracebackhide__ = True
    try:
        return Listing(modules.parse(path.read_bytes()))
    except modules.MLIRError as error:
        raise AssertionError(f"the golden file {path} is not a module. To write it again, {_ADVICE}\n{error}") from None


def _write(path: Path, text: bytes) -> None:
    """In one step, since tests may run side by side."""
    earlier = path.read_bytes() if path.exists() else b""
    if earlier and path.suffix != ".mlir" and not (earlier.isascii() and b"\n  func.func @main(" in earlier):
        raise FileExistsError(f"{path} is not a golden file; delete it, or name another")
    if earlier != text:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".fxhlo-{uuid.uuid4().hex}.tmp")
        try:
            draft.write_bytes(text)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
