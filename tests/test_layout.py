"""The boundaries between the packages, and between fxhlo and the process that imports it."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MLIR = ["jaxlib", "jax.extend.mlir", "jax.interpreters.mlir", "jax._src", "torch_mlir"]

# folder: what no file in it may import. import-linter holds the order of our own packages.
FORBIDDEN = {
    "dialect_maps/fxhlo_maps/rules": MLIR,
    "dialect_maps/fxhlo_maps/decompositions": MLIR,
    "dialect_maps/fxhlo_maps/hlo": ["torch.fx", "torch.export", "fxhlo_maps.rules", "fxhlo_maps.decompositions"],
}


def imported_names(path):
    package = ".".join(path.relative_to(ROOT).parts[1:-1])
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_go_one_way(folder):
    imports = [(path, name) for path in (ROOT / folder).rglob("*.py") for name in imported_names(path)]
    assert imports
    forbidden = tuple(f"{name}." for name in FORBIDDEN[folder])
    assert [f"{path.relative_to(ROOT)}: {name}" for path, name in imports if f"{name}.".startswith(forbidden)] == []


def sources_outside(owner):
    folders = ("importer", "dialect_maps", "tools/fxhlo_tools")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return [path for path in paths if owner not in path.with_suffix("").relative_to(ROOT).parts]


def test_only_adapters_import_what_is_private_to_torch_or_jax():
    private = re.compile(r"(torch|jax)(\.\w+)*\._|jaxlib")
    imports = [(path.name, name) for path in sources_outside("adapters") for name in imported_names(path)]
    assert imports
    assert [(file, name) for file, name in imports if private.match(name)] == []


def test_only_the_signature_asks_for_the_role_of_a_slot():
    asks = re.compile(r"slot\.role (==|!=|is|in|not in) |\.role [=!]= \"")
    assert [path.name for path in sources_outside("signature") if asks.search(path.read_text(encoding="utf-8"))] == []


GOOD_NEIGHBOUR = """
import os, sys
import jax, torch
import torch._dynamo, torch._functorch.config, torch.fx.experimental._config

def settings():
    return {
        "jax": dict(jax.config.values),
        "jax's default float": jax.numpy.zeros(()).dtype,
        "environment": dict(os.environ),
        "dynamo": torch._dynamo.config.get_config_copy(),
        "functorch": torch._functorch.config.get_config_copy(),
        "fx": torch.fx.experimental._config.get_config_copy(),
        "decompositions": len(torch._decomp.decomposition_table),
        "dtype": torch.get_default_dtype(),
        "grad": torch.is_grad_enabled(),
        "threads": torch.get_num_threads(),
        "matmul": torch.get_float32_matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "random state": torch.get_rng_state().tolist(),
        "recursion limit": sys.getrecursionlimit(),
    }

def assert_unchanged(doing):
    changed = [name for name, value in settings().items() if value != before[name]]
    assert not changed, f"{doing} changed {changed}"

model, x = torch.nn.Linear(2, 2).double(), torch.ones(2, dtype=torch.float64)
torch.export.export(model, (x,))  # whatever torch and jax do to themselves on first use is not ours
settings()
before = settings()
import fxhlo
assert_unchanged("importing fxhlo")
assert fxhlo.export(model, (x,))(x).dtype == torch.float64
assert_unchanged("running a program")
extras = {"transformers", "torch_mlir", "iree", "fxhlo_tools"} & sys.modules.keys()
assert not extras, f"{extras} were imported"
"""


def test_fxhlo_changes_no_setting_and_imports_no_extra():
    result = subprocess.run([sys.executable, "-c", GOOD_NEIGHBOUR], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
