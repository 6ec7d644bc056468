"""How long a user waits for `fxhlo check`, against release 0.1.0."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.bench.measuring import Figures, interleaved, timed
from tools.bench.models import MODELS

_RELEASE, _ROOT = "625b05a", Path(__file__).parents[2]
_CALL = f"check hf:{MODELS['SmolLM2-135M'].hub_name} --dtype float32 --dynamic batch,length --at batch=3,length=40"
_FLAGS = {"as it is": ([], 3), "with every node": (["--every-node"], 1)}  # and how many rounds


def _seconds(root: Path, flags: list[str]) -> float:
    path = os.pathsep.join(str(root / folder) for folder in ("importer", "dialect_maps", "tools"))
    command = [sys.executable, "-m", "fxhlo_tools", *_CALL.split(), *flags]
    return timed(
        lambda: subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, capture_output=True)
    )[0]


def measure_verdict(call: argparse.Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", _RELEASE], cwd=_ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        roots = {"fxhlo": _ROOT, "release": Path(folder)}
        return {
            name: interleaved({each: functools.partial(_seconds, root, flags) for each, root in roots.items()}, rounds)
            for name, (flags, rounds) in _FLAGS.items()
        }
