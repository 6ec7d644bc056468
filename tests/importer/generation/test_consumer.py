"""A saved generator can be driven without fxhlo, torch or transformers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxhlo
from language_models import tiny

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "drive_folder.py"
ALONE = f"""
import runpy, sys
sys.modules.update(dict.fromkeys(["fxhlo", "torch", "jax", "transformers"]))
runpy.run_path({str(EXAMPLE)!r})
"""


@pytest.mark.slow
def test_the_documented_loop_gives_eagers_tokens(tmp_path):
    pytest.importorskip("iree")
    model, prompt = tiny("llama"), [5, 17, 33, 8, 61, 90, 12]
    fxhlo.export_generator(model, max_length=16, chunk=4).save(tmp_path)
    command = [sys.executable, "-c", ALONE, tmp_path, 9, *prompt]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (expected,) = model.generate(torch.tensor([prompt]), max_new_tokens=9).tolist()
    assert list(map(int, result.stdout.split())) == expected
    assert len(set(expected[len(prompt) :])) > 3
