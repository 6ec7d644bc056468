"""The operator sweep as tests: all of float32, a slice of every other mode and back end, and the whole as a command."""

import functools
import gc
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fxhlo
from conformance import coverage
from conformance.modes import MODES
from conformance.outcomes import Status, excused, expectations, known_failures
from conformance.trial import try_entry
from fxhlo_maps import hlo

ROOT = Path(__file__).parents[2]
KNOWN = known_failures()
OTHER_MODES = [mode for mode in MODES if mode != "float32"]

pytestmark = pytest.mark.filterwarnings("ignore")  # the samples include every deprecated op


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Or every full collection walks all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


def assert_as_on_record(mode, name, backend="cpu", **options):
    outcome = try_entry(mode, name, backend=backend, **options)
    assert outcome.status in expectations(backend)[mode, name], outcome.detail


@pytest.mark.parametrize("name", MODES["float32"].names())
def test_float32(name):
    assert_as_on_record("float32", name, together=True)


@pytest.mark.parametrize(("mode", "name"), [(mode, name) for mode in OTHER_MODES for name in MODES[mode].names(8)])
def test_a_slice_of_other_modes(mode, name):
    assert_as_on_record(mode, name, together=True)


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
    assert_as_on_record("float32", name, backend, together=True)


def assert_sweep_passes(folder, *flags):
    command = [sys.executable, "-m", "tests.conformance", *flags, "--results", folder / "results.json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
def test_float32_with_a_module_for_each_sample(tmp_path):
    assert_sweep_passes(tmp_path, "--thorough")


@pytest.mark.slow
@pytest.mark.parametrize("mode", OTHER_MODES)
def test_other_modes(mode, tmp_path):
    assert_sweep_passes(tmp_path, "--mode", mode)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["interpreter", "iree"])
def test_other_back_ends(backend, tmp_path):
    if backend == "iree":
        pytest.importorskip("iree.compiler")
    assert_sweep_passes(tmp_path, "--backend", backend)
    assert [path.name for path in tmp_path.iterdir()] == [f"results-{backend}.json"]


def test_the_records_name_entries_and_failures_are_in_the_manual():
    assert {*KNOWN, *excused()} <= {(mode, name) for mode in MODES for name in MODES[mode].names()}
    assert coverage.known_failures_section() in (ROOT / "docs/coverage.md").read_text(encoding="utf-8")


def test_a_new_excuse_is_not_accepted(monkeypatch):
    monkeypatch.setattr(torch.export, "export", mock.Mock(side_effect=RuntimeError))
    assert try_entry("float32", "t").status == Status.NOT_CAPTURED
    with pytest.raises(AssertionError):
        assert_as_on_record("float32", "t")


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
