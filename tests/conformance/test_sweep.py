"""The operator sweep as tests: float32 entry by entry, and each other mode and back end whole, through its command."""

import functools
import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxhlo
from conformance import coverage
from conformance.modes import MODES
from conformance.outcomes import Outcome, Status, is_surprise, known_failures
from conformance.trial import try_entry
from fxhlo_maps import hlo

ROOT = Path(__file__).parents[2]
KNOWN = known_failures()

pytestmark = pytest.mark.filterwarnings("ignore")  # the samples include every deprecated op


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Or every full collection walks all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("name", MODES["float32"].names())
def test_float32(name):
    outcome = try_entry("float32", name)
    assert not is_surprise(outcome, ("float32", name) in KNOWN), (
        outcome.detail if outcome.failed else "it no longer fails: take it out of known_failures.toml"
    )


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        (backend, name)
        for backend, count in [("interpreter", 30), ("iree", 8)]
        for name in MODES["float32"].names(count)
    ],
)
def test_a_slice_on_other_back_ends(backend, name):
    if backend == "iree":
        pytest.importorskip("iree.compiler")
    outcome = try_entry("float32", name, together=True, backend=backend)
    assert not is_surprise(outcome, ("float32", name) in known_failures(backend)), outcome.detail


def assert_sweep_passes(folder, *flags):
    command = [sys.executable, "-m", "tests.conformance", *flags, "--results", folder / "results.json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "float32"])
def test_other_modes(mode, tmp_path):
    assert_sweep_passes(tmp_path, "--mode", mode)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["interpreter", "iree"])
def test_other_back_ends(backend, tmp_path):
    if backend == "iree":
        pytest.importorskip("iree.compiler")
    assert_sweep_passes(tmp_path, "--backend", backend)
    assert [path.name for path in tmp_path.iterdir()] == [f"results-{backend}.json"]


def test_known_failures_name_entries_and_are_in_the_manual():
    assert [(mode, name) for mode, name in KNOWN if mode not in MODES or name not in MODES[mode].names()] == []
    assert coverage.known_failures_section() in (ROOT / "docs/coverage.md").read_text(encoding="utf-8")


def test_only_a_listed_refusal_is_excused():
    excused = {
        (status, known) for status in Status for known in (False, True) if not is_surprise(Outcome(status), known)
    }
    assert {status for status, known in excused if known} == {Status.REFUSED, Status.ERROR}
    assert {status for status, known in excused if not known} == {Status.PASS, Status.NOT_CAPTURED, Status.LEFT_OUT}


def transposed(x):
    return hlo.transpose(x, reversed(range(x.rank)))


def refuse(x):
    raise fxhlo.UnsupportedError("not today")


@pytest.mark.parametrize(
    ("lowering", "status"),
    [(lambda x: transposed(x) * 1.0001, Status.WRONG), (transposed, Status.PASS), (refuse, Status.REFUSED)],
)
@pytest.mark.parametrize("together", [False, True])
def test_the_sweep_notices_a_faulty_rule(lowering, status, together, monkeypatch):
    import_program = fxhlo.import_program
    rules = {torch.ops.aten.t: lowering}
    monkeypatch.setattr(fxhlo, "import_program", functools.partial(import_program, rules=rules))
    assert try_entry("float32", "t", together=together).status == status
