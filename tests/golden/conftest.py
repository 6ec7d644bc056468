"""The `golden` fixture: `assert_golden`, and a run of the stored text with none of our own code."""

import shutil
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from jax.extend import backend, mlir
from jax.interpreters.mlir import make_ir_context
from torch.utils import _pytree as pytree

from fxhlo.testing import assert_golden

FOLDER = Path(__file__).parent
TORCH_MLIR_OPT = shutil.which("torch-mlir-opt", path=sysconfig.get_path("scripts"))


def run_text(text, arrays):
    """Run MLIR text on XLA with none of our own code."""
    with make_ir_context(), jax.enable_x64():
        module = mlir.ir.Module.parse(text)
        if "?" in text:
            main = mlir.ir.SymbolTable(module.operation)["main"]
            elements = [argument.type.element_type for argument in main.arguments]
            types = [f"tensor<{''.join(f'{n}x' for n in x.shape)}{element}>" for x, element in zip(arrays, elements)]
            refine = f"builtin.module(stablehlo-refine-arguments{{types={','.join(types)}}})"
            mlir.passmanager.PassManager.parse(refine).run(module.operation)
            module = mlir.ir.Module.parse(mlir.refine_polymorphic_shapes(str(module).encode()))
        client = backend.get_backend("cpu")
        device = client.devices()[0]
        executable = client.compile_and_load(str(module), [device], backend.get_compile_options(1, 1))
        return [np.array(result) for result in executable.execute([jax.device_put(x, device) for x in arrays])]


def assert_text_is_right(text, program, function, calls):
    for args in calls:
        expected = pytree.tree_leaves(function(*args))
        results = run_text(text, program.arguments(*args))
        torch.testing.assert_close([torch.from_numpy(result) for result in results], expected)
    if TORCH_MLIR_OPT:
        parsed = subprocess.run([TORCH_MLIR_OPT], input=text, capture_output=True, text=True)
        assert parsed.returncode == 0, parsed.stderr


def unpinned_packages():
    pins = (FOLDER.parent.parent / "constraints.txt").read_text().splitlines()
    return [name for name in ("torch", "jaxlib") if f"{name}=={metadata.version(name).partition('+')[0]}" not in pins]


@pytest.fixture
def golden(request):
    """`golden(name, model, calls)` holds `name.mlir` to the model's module and its results, and gives the program."""

    def compare(name, model, calls, **options):
        path, update = FOLDER / f"{name}.mlir", request.config.getoption("--update-golden")
        more = [(args, {}) for args in calls[1:]]
        try:
            program = assert_golden(path, model, calls[0], more_inputs=more, update=update, **options)
        except AssertionError as error:
            if "Its numbers are right" in str(error) and (others := unpinned_packages()):
                pytest.skip(f"the module is right, but differs with this version of {' and '.join(others)}")
            raise
        assert_text_is_right(path.read_text(encoding="utf-8"), program, model, calls)
        return program

    return compare
