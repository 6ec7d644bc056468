"""A seeded slice of the mutation score, and the whole through its command."""

import subprocess
import sys
from pathlib import Path

import pytest

from mutation.score import DTYPES, outcomes
from support import compiling_quickly

pytest.importorskip("transformers")


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "float32"), ("vit", "bfloat16")])
def test_faults_that_matter_fail_and_are_located(name, dtype, tmp_path):
    with compiling_quickly():
        found = [each for each in outcomes(name, DTYPES[dtype], 5, cache=tmp_path) if each.matters]
    assert len(found) >= 3
    assert [each for each in found if not (each.fails and each.is_located)] == []


@pytest.mark.slow
def test_the_whole_score():
    command = [sys.executable, "-m", "tests.mutation"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
