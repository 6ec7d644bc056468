"""A suite on disk: a saved program for each case, and an index."""

import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from fxhlo import archive
from fxhlo.archive import manifest
from fxhlo.archive.samples import Sample
from fxhlo.checking import sample_verdict
from fxhlo.checking.compare import type_text
from fxhlo.checking.reproducer import Reproducer
from fxhlo.checking.trial import result_positions
from fxhlo.transforms import large_constants
from fxhlo_maps.errors import ArchiveError, UnsupportedError
from fxhlo_tools.errors import CommandError, UsageError
from fxhlo_tools.suite import INDEX
from fxhlo_tools.suite.cases import Example, Recipe

CHECK = "check.mlir"
LARGEST_CHECK = 2**25  # bytes of the tensors, which it holds as text
_FORMAT, _VERSION = "fxhlo-suite", 1
_DRAFT = ".fxhlo-draft-"
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"


@dataclass(frozen=True)
class Case:
    name: str  # of its folder
    op: str
    module: str
    source: str
    types: str
    stablehlo: Sequence[str]


@dataclass(frozen=True)
class LeftOut:
    op: str
    module: str
    reason: str


def read(suite: Path) -> list[Case]:
    try:
        index = json.loads((suite / INDEX).read_bytes())
        if (index["format"], index["format_version"]) != (_FORMAT, _VERSION):
            raise ValueError(f"this fxhlo reads only version {_VERSION} of {_FORMAT}")
        cases = [Case(**each) for each in index["cases"]]
        for case in cases:
            texts = (case.op, case.module, case.source, case.types, *case.stablehlo)
            if not (re.fullmatch(_NAME, case.name) and all(isinstance(text, str) for text in texts)):
                raise ValueError(f"the case {case.name!r} is malformed")
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UsageError(f"cannot read {suite / INDEX}: {cause}") from error
    return cases


def check_destination(suite: Path) -> list[Path]:
    """Gives the folders of an earlier suite. Raises if replacing them would lose anything else."""
    if suite.exists() and not suite.is_dir():
        raise UsageError(f"cannot write {suite}: it is not a folder")
    if not (suite / INDEX).exists():
        if any(not path.name.startswith(_DRAFT) for path in suite.glob("*")):
            raise UsageError(f"cannot write {suite}: it is not empty, and is not an earlier suite")
        return []
    folders = [suite / case.name for case in read(suite) if (suite / case.name).exists()]
    for folder in folders:
        own: set[str] = set()
        with contextlib.suppress(ArchiveError, OSError):
            own = {manifest.NAME, *manifest.peek(folder)["files"]}
        files = (path for path in (folder, *folder.rglob("*")) if not path.is_dir())
        if added := [path for path in files if path.relative_to(folder).as_posix() not in own]:
            raise UsageError(f"cannot write {suite}: {added[0]} is not part of the earlier suite, and would be lost")
    return folders


class Writer:
    def __init__(self, draft: Path, precision: str | None, target_version: str | None) -> None:
        self._draft, self._precision, self._target_version = draft, precision, target_version
        self.cases: list[Case] = []
        self.left_out: list[LeftOut] = []
        self.without_check = 0

    def add(self, recipe: Recipe, example: Example) -> None:
        runtime = example.runtime
        if not runtime.signature.results:
            raise UnsupportedError("it computes no tensor")
        sample = sample_verdict.sample_of(*example, precision=self._precision)
        check = _check_text(example, sample)
        name = f"{len(self.cases) + 1:04}-{re.sub(r'[^A-Za-z0-9_.]+', '_', recipe.op)[:80]}"
        (self._draft / name).mkdir()
        saved = archive.Saved({None: [runtime.snapshot()]}, sample, attachments={CHECK: check} if check else {})
        try:
            archive.folder.write(self._draft / name, saved, self._target_version)
        except Exception:
            shutil.rmtree(self._draft / name)
            raise
        sides = (sample.inputs.values(), sample.outputs.values())
        types = " -> ".join(", ".join(map(type_text, side)) or "()" for side in sides)
        ops = sorted(large_constants.op_counts(runtime.lowered.template))
        self.cases.append(Case(name, recipe.op, recipe.module, recipe.source, types, ops))
        self.without_check += not check


def _check_text(example: Example, sample: Sample) -> bytes | None:
    """The case in StableHLO's `check` dialect."""
    runtime = example.runtime
    tensors = [*sample.inputs.values(), *sample.outputs.values(), *runtime.store.initial.values()]
    if sample.evidence is None or sum(tensor.nbytes for tensor in tensors) > LARGEST_CHECK:
        return None
    positions = result_positions(runtime.signature)
    # It takes one answer, so where several are right, that is the module's own.
    expected = [
        (positions[name, role], value if alternative is None else alternative, allowance[0])
        for name, role, value, allowance, alternative in sample.evidence.claims
    ]
    return Reproducer.of_call(runtime, example.args, example.kwargs, expected).self_contained().encode()


@contextlib.contextmanager
def writing(suite: Path, precision: str | None, target_version: str | None) -> Iterator[Writer]:
    """An earlier suite stays whole until the last case of the new one is written."""
    try:
        suite.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=suite) as name:
            yield (writer := Writer(Path(name), precision, target_version))
            _put_in_place(writer, Path(name), suite)
    except OSError as error:
        raise CommandError(f"cannot write {suite}: {error.strerror or error}") from error


def _put_in_place(writer: Writer, draft: Path, suite: Path) -> None:
    earlier = check_destination(suite)
    if taken := {suite / case.name for case in writer.cases if (suite / case.name).exists()} - set(earlier):
        raise UsageError(f"cannot write {suite}: {min(taken)} is not part of the earlier suite")
    lists = {"cases": [*map(asdict, writer.cases)], "left_out": [*map(asdict, writer.left_out)]}
    (draft / INDEX).write_text(json.dumps({"format": _FORMAT, "format_version": _VERSION, **lists}, indent=1) + "\n")
    for number, folder in enumerate(earlier):
        folder.rename(draft / f"earlier-{number}")
    for name in (INDEX, *(case.name for case in writer.cases)):  # so that a case which is missing fails
        (draft / name).replace(suite / name)
