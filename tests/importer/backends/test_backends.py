import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

import fxhlo
from fxhlo import backends
from fxhlo_maps import hlo

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.complex64)


def on_the_interpreter(module, arrays):
    assert isinstance(module, bytes) and all(isinstance(array, np.ndarray) for array in arrays)
    return backends.run(module, arrays, "interpreter")


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "iree", on_the_interpreter])
def test_every_dtype_goes_in_and_comes_out(backend):
    if backend == "iree":
        pytest.importorskip("iree.compiler")

    def model(tensors, mask, scalar):
        return [*(x + x for x in tensors), ~mask, scalar * 3, torch.ones(3, dtype=torch.bfloat16)]

    args = ([(torch.rand(2, 3) * 50).to(dtype) for dtype in DTYPES], torch.rand(11) > 0.5, torch.tensor(2**40))
    program = fxhlo.export(model, args)
    results = backends.run(program.bytecode(), program.arguments(*args), backend)
    torch.testing.assert_close([hlo.from_numpy(result) for result in results], model(*args), rtol=0, atol=0)


def test_a_module_may_be_text():
    program = fxhlo.export(lambda x: -x, (torch.ones(2),))
    assert backends.run(program.text(), [np.array([1, 2], np.float32)])[0].tolist() == [-1, -2]


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
@pytest.mark.parametrize("junk", [b"", b"\x00junk", "not MLIR"])
def test_what_is_no_module_is_explained(junk, backend):
    with pytest.raises(fxhlo.Error, match="expected a module with a @main"):
        backends.load(junk, backend)


def test_an_unknown_back_end_lists_the_choices():
    with pytest.raises(fxhlo.Error, match=r"(?s)no PJRT device 'abacus'.*interpreter"):
        backends.load(b"", "abacus")


def test_a_device_number_that_is_too_high_is_explained():
    with pytest.raises(fxhlo.Error, match="'cpu:7': the numbers go from 0 to 3"):
        backends.load(b"", "cpu:7")


def test_a_file_that_is_no_plugin_is_named(tmp_path):
    (tmp_path / "plugin.so").write_text("not a library")
    with pytest.raises(fxhlo.Error, match=r"cannot load the PJRT plugin .*plugin\.so"):
        backends.load(b"", tmp_path / "plugin.so")


def test_an_op_that_would_abort_the_interpreter_is_refused():
    text = """func.func @main(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
      %y = stablehlo.dot %x, %x : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
      return %y : tensor<2x2xf32>
    }"""
    with pytest.raises(fxhlo.Error, match=r"cannot run stablehlo\.dot"):
        backends.load(text, "interpreter")


def test_the_interpreter_refuses_dynamic_shapes_and_arrays_of_another_type():
    program = fxhlo.export(lambda x: -x, (torch.ones(2),), dynamic_shapes=[{0: "n"}])
    with pytest.raises(fxhlo.Error, match="only static shapes"):
        backends.load(program.bytecode(), "interpreter")
    with pytest.raises(fxhlo.Error, match="cannot run the module"):
        backends.run(program.specialize(n=2).bytecode(), [np.ones(2, np.int32)], "interpreter")


@pytest.mark.parametrize("backend", ["interpreter", "iree"])
def test_the_process_survives_bad_divisors_and_indices(backend):
    """Gathers clamp and scatters drop, as the specification says. It leaves the quotients open."""
    if backend == "iree":
        pytest.importorskip("iree.compiler")
    text = """func.func @main(%x: tensor<3xi64>, %y: tensor<3xi64>, %at: tensor<3xi64>)
        -> (tensor<3xi64>, tensor<3xi64>, tensor<i64>, tensor<3xi64>, tensor<3xi64>) {
      %quotient = stablehlo.divide %x, %y : tensor<3xi64>
      %rest = stablehlo.remainder %x, %y : tensor<3xi64>
      %zero = stablehlo.constant dense<0> : tensor<i64>
      %fixed = stablehlo.divide %zero, %zero : tensor<i64>
      %read = "stablehlo.gather"(%y, %at) {slice_sizes = array<i64: 1>, dimension_numbers = #stablehlo.gather<
        collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}
        : (tensor<3xi64>, tensor<3xi64>) -> tensor<3xi64>
      %written = "stablehlo.scatter"(%y, %at, %x) ({
        ^body(%old: tensor<i64>, %new: tensor<i64>):
          stablehlo.return %new : tensor<i64>
      }) {scatter_dimension_numbers = #stablehlo.scatter<
        inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}
        : (tensor<3xi64>, tensor<3xi64>, tensor<3xi64>) -> tensor<3xi64>
      return %quotient, %rest, %fixed, %read, %written
        : tensor<3xi64>, tensor<3xi64>, tensor<i64>, tensor<3xi64>, tensor<3xi64>
    }"""
    arrays = np.array([[5, -(2**63), 7], [0, -1, 2], [2**32 + 1, -(10**9), 0]])
    quotient, rest, _, read, written = backends.run(text, list(arrays), backend)
    assert (quotient[2], rest[2], read.tolist(), written.tolist()) == (3, 1, [2, 0, 0], [7, -1, 2])


def test_iree_names_the_linker_that_float64_needs(monkeypatch):
    pytest.importorskip("iree.compiler")
    monkeypatch.setenv("PATH", "")
    single, double = (fxhlo.export(torch.exp, (torch.ones(1, dtype=dtype),)) for dtype in DTYPES[:2])
    assert backends.run(single.bytecode(), [np.zeros(1, np.float32)], "iree") == [1]
    with pytest.raises(fxhlo.Error, match="needs the system's linker"):
        backends.load(double.bytecode(), "iree")


def test_a_scatter_and_a_crop_run_on_the_older_emitters_too():
    if jax.__version_info__ >= (0, 11):
        pytest.skip("this XLA may have no such flag")
    script = (
        "print(fxhlo.export(lambda x: torch.constant_pad_nd(x.diag(), (-1, 1)), (x := torch.ones(2),))(x).tolist())"
    )
    flags = {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"}
    done = subprocess.run(
        [sys.executable, "-c", f"import torch, fxhlo; {script}"], env=os.environ | flags, capture_output=True, text=True
    )
    assert done.stdout == "[[0.0, 0.0], [1.0, 0.0]]\n", done.stderr
