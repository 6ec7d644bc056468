"""Weights as constants, other weights for one module, and models that have none."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import fxhlo
from fxhlo.backends import pjrt
from support import assert_matches_eager, assert_same, cloned


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(20, 20), nn.Linear(20, 20)
        self.second.weight = self.first.weight
        self.register_buffer("total", torch.randn(()))
        self.register_buffer("scale", torch.randn(()), persistent=False)

    def forward(self, x):
        self.total += 1
        return self.second(self.first(x)) * self.scale + self.total


X = torch.linspace(-1, 1, 20)


def test_constants_leave_only_the_state_and_the_inputs_as_arguments():
    program = assert_matches_eager(Model(), (X,), (-X,), options={"weights": "constants"})
    assert [slot.name for slot in program.signature.arguments] == ["total", "x"]
    assert "elided" not in program.text() and program.text(elide=True).count("elided") == 1
    assert "dense_resource" not in program.text()


def test_other_weights_need_no_import_and_no_compile(monkeypatch):
    model, other = Model(), Model()
    program = fxhlo.export(model, (X,))
    assert_same(program(X), model(X))
    monkeypatch.delattr(pjrt.Pjrt, "_compile")
    rebound = program.with_weights(other.state_dict() | {"scale": other.scale})
    for _ in range(2):
        assert_same(rebound(X), other(X))
    assert_same(program(X), model(X))

    partly = program.with_weights({"second.weight": other.first.weight})
    model.first.weight = model.second.weight = other.first.weight
    assert_same(partly(X), model(X))


def test_weights_that_do_not_fit_are_named():
    program, ones = fxhlo.export(Model(), (X,)), torch.ones(20, 20)
    mistakes = {
        "no weight named third.weight": {"third.weight": ones},
        r"first.bias: expected float32\[20\], but got float32\[20, 20\]": {"first.bias": ones},
        r"but got float64\[20, 20\]": {"first.weight": ones.double()},
        "a torch tensor, but got a ndarray": {"first.weight": ones.numpy()},
        "are one weight in this program, but their values differ": {"first.weight": ones, "second.weight": -ones},
    }
    for cause, weights in mistakes.items():
        with pytest.raises(fxhlo.InputError, match=cause):
            program.with_weights(weights)
    with pytest.raises(TypeError, match="state_dict"):
        program.with_weights(Model())
    model = Model()
    baked = fxhlo.export(model, (X,), weights="constants")
    assert baked.with_weights(model.state_dict() | {"total": torch.tensor(7.0)}).weights["total"] == 7
    with pytest.raises(fxhlo.InputError, match="first.weight is a constant in this module"):
        baked.with_weights({"first.weight": ones})


def test_constants_do_not_follow_the_model():
    model = nn.Linear(20, 2)
    baked, before = fxhlo.export(model, (X,), weights="constants"), cloned(dict(model.state_dict()))
    model.reset_parameters()
    assert_same(dict(baked.weights), before)
    with pytest.raises(fxhlo.InputError, match="weight is a constant in this module"):
        baked.with_weights(model.state_dict())
    with pytest.raises(fxhlo.UnsupportedError, match="weight is on the meta device"):
        fxhlo.export(model.to("meta"), (X.to("meta"),), weights="constants")


def test_a_model_on_the_meta_device_is_saved_without_weights_and_given_them_later(tmp_path):
    with torch.device("meta"):
        empty = Model()
    model = Model()
    program = fxhlo.export(empty, (X.to("meta"),))
    assert program.bytecode() == fxhlo.export(model, (X,)).bytecode()
    program.save(tmp_path)
    for each in (program, fxhlo.load(tmp_path)):
        with pytest.raises(fxhlo.InputError, match="scale is on the meta device"):
            each.with_weights(model.state_dict())(X)
        assert_same(each.with_weights(model.state_dict() | {"scale": model.scale})(X), model(X))


LLAMA_8B = """
import torch, transformers

def build():
    sizes = dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, vocab_size=128256)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, use_cache=False)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
        assert model.num_parameters() > 8e9
        return model, (torch.zeros(1, 128, dtype=torch.int64),)
"""
# getrusage would count the memory of the process that this one was forked from.
DUMP = """
from fxhlo_tools.cli import main
assert main(["dump", "llama.py:build", "-o", "llama.mlir"]) == 0
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.cuda), reason="CUDA's libraries alone take more")
def test_an_8b_llama_dumps_in_little_memory(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "llama.py").write_text(LLAMA_8B)
    result = subprocess.run([sys.executable, "-c", DUMP], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) * 1024 < 1.5e9
    assert (
        'tensor<4096x14336xbf16> {fxhlo.name = "model.layers.31.mlp.down_proj.weight"'
        in (tmp_path / "llama.mlir").read_text()
    )
