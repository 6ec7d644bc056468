"""`fxhlo export`, `fxhlo run`, and the flags that choose a target and the form of the weights."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import fxhlo
from fxhlo.backends import pjrt


@pytest.fixture
def exported(fxhlo_command, source):
    result = fxhlo_command("export", source(), "--dynamic", "batch", "--sample", "-o", "saved")
    assert result == (0, "", "")
    Path("net.py").unlink()
    return fxhlo.load("saved")


def test_run_reads_and_writes_both_formats(fxhlo_command, exported):
    inputs = {"x": torch.randn(3, 5, 4), "scale": torch.randn(3, 1, 3)}
    expected = exported(**inputs)
    safetensors.torch.save_file(inputs, "in.safetensors")
    np.savez_compressed("named.npz", scale=inputs["scale"].numpy().astype(">f4"), x=np.asfortranarray(inputs["x"]))
    np.savez("ordered.npz", *inputs.values())
    np.savez("mixed.npz", inputs["x"], scale=inputs["scale"])
    for file in ("in.safetensors", "named.npz", "ordered.npz", "mixed.npz"):
        result = fxhlo_command("run", "saved", "--inputs", file, "-o", "out.npz")
        assert result.status == 0 and result.out.startswith("output: float32[3, 5, 3] = [")
        np.testing.assert_array_equal(np.load("out.npz")["output"], expected)
    assert fxhlo_command("run", "saved", "--inputs", "named.npz", "-o", "out.safetensors").status == 0
    assert torch.equal(safetensors.torch.load_file("out.safetensors")["output"], expected)


def test_the_sample_is_compared(fxhlo_command, exported):
    for flags in ([], ["--backend", "interpreter"]):
        result = fxhlo_command("run", "saved", *flags)
        assert result.status == 0 and result.out.startswith("ok    output: float32[2, 5, 3], error ")
    assert fxhlo_command("export", "saved", "--target-version", "1.0.0", "-o", "older").status == 0
    assert fxhlo_command("run", "older").out.startswith("ok ")
    args = (torch.randn(2, 5, 4), torch.randn(2, 1, 3))
    exported.save("wrong", args, expected=exported(*args) * 1.01)
    result = fxhlo_command("run", "wrong")
    assert result.status == 1 and result.out.startswith("FAIL  output")
    assert fxhlo_command("run", "wrong", "--tolerance", "0.1").status == 0


def test_a_second_run_finds_its_executable_in_the_cache(fxhlo_command, exported, monkeypatch):
    assert fxhlo_command("run", "saved", "--cache", "cache", "--backend", "cpu").status == 0
    monkeypatch.delattr(pjrt.Pjrt, "_compile")
    assert fxhlo_command("run", "saved", "--cache", "cache", "--backend", "cpu").out.startswith("ok ")
    fxhlo_command("run", "saved", "--cache", "cache", "--backend", "iree").assert_one_line(2, "makes none")
    fxhlo_command("run", "saved", "--cache", "saved/module.mlir").assert_one_line(2, "not a folder")


def test_a_saved_folder_is_a_source(fxhlo_command, exported):
    assert fxhlo_command("dump", "saved").out.strip() == exported.text().strip()
    assert "tensor<7x5x4xf32>" in fxhlo_command("dump", "saved", "--size", "batch=7").out
    fxhlo_command("export", "saved", "--format", "torch-xla", "-o", "xla").assert_one_line(1, "size ranges", "batch")
    assert fxhlo_command("export", "saved", "--size", "batch=2", "--format", "torch-xla", "-o", "xla").status == 0
    assert Path("xla/functions/forward.bytecode").is_file()
    fxhlo_command("dump", "saved", "--target", "narrow").assert_one_line(2, "already imported")
    fxhlo_command("check", "saved").assert_one_line(2, "holds no PyTorch model")


def test_wrong_calls_get_one_line(fxhlo_command, exported):
    np.savez("short.npz", x=np.ones((2, 5, 4), np.float32))
    np.savez("double.npz", np.ones((2, 5, 4)), np.ones((2, 1, 3)))
    np.savez("pickled.npz", x=np.array([{}]))
    Path("cut.npz").write_bytes(Path("short.npz").read_bytes()[:50])
    np.savez("bfloat16.npz", x=np.ones(2, ml_dtypes.bfloat16))
    torch.save({"x": torch.ones(2)}, "torch.npz")
    np.savez_compressed("garbled.npz", x=np.arange(100))
    whole = Path("garbled.npz").read_bytes()
    Path("garbled.npz").write_bytes(whole[:55] + b"\xff" * 15 + whole[70:])
    Path("cut.safetensors").write_bytes(b"12345678")
    causes = {"short.npz": "expected the inputs x, scale", "double.npz": "wrong dtype", "pickled.npz": "allow_pickle"}
    causes |= dict.fromkeys(["cut.npz", "cut.safetensors", "none.npz"], "cannot read")
    causes |= {"bfloat16.npz": "need a .safetensors", "torch.npz": "not an array", "garbled.npz": "decompressing"}
    for file, cause in causes.items():
        fxhlo_command("run", "saved", "--inputs", file).assert_one_line(2, cause)
    for command, file in [("run", "weights.safetensors"), ("dump", "module.mlir"), ("dump", "manifest.json")]:
        fxhlo_command(command, "saved", "-o", f"saved/{file}").assert_one_line(2, "part of a saved program")
    for tolerance in ("-1", "nan", "0,1"):
        result = fxhlo_command("run", "saved", "--tolerance", tolerance)
        assert result.status == 2 and "not negative" in result.err
    fxhlo_command("run", "saved", "--size", "batch=2").assert_one_line(2, "holds no sample", "x, scale")
    fxhlo_command("export", "saved", "--target-version", "99.0.0", "-o", "new").assert_one_line(2, "from 0.9.0 to")
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    fxhlo_command("export", "saved", "-o", "mine").assert_one_line(2, "not a saved program")
    Path("saved/weights.safetensors").write_bytes(b"")
    fxhlo_command("run", "saved").assert_one_line(2, "weights.safetensors is truncated")


def test_constants_can_be_elided(fxhlo_command, source):
    name = source("def build(): return torch.nn.Linear(40, 30), (torch.ones(2, 40),)")
    whole, short = (fxhlo_command("dump", name, "--weights", "constants", *flag).out for flag in ([], ["--elide"]))
    assert "%arg1" not in whole and "elided" not in whole
    assert short.count("elided") == 1 and len(short) < len(whole) / 4


def test_a_target_may_share_a_file_and_a_custom_op_with_the_model(fxhlo_command, source):
    name = source("""
        import fxhlo

        @torch.library.custom_op("command_tests::triple", mutates_args=())
        def triple(x: torch.Tensor) -> torch.Tensor:
            return x * 3

        triple.register_fake(torch.empty_like)
        Net.forward = lambda self, x, scale: triple(self.linear(x))
        mine = fxhlo.Target(rules={torch.ops.command_tests.triple: lambda x: x * 3}, composites=[torch.nn.Linear])
    """)
    assert '"torch.Linear"' in fxhlo_command("dump", name, "--target", "net.py:mine").out
    assert fxhlo_command("check", name, "--target", "net.py:mine").status == 0
    for target in ("wide", "net.py:build"):
        fxhlo_command("dump", name, "--target", target).assert_one_line(2, "narrow, tiled or a fxhlo.Target")
