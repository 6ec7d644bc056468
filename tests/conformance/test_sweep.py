"""The operator sweep as tests: float32 entry by entry, and each other mode whole, through its command."""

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


@pytest.mark.slow
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "float32"])
def test_other_modes(mode, tmp_path):
    command = [sys.executable, "-m", "tests.conformance", "--mode", mode, "--results", tmp_path / "results.json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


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
    monkeypatch.setattr(fxhlo, "import_program", lambda exported: import_program(exported, rules=rules))
    assert try_entry("float32", "t", together=together).status == status
