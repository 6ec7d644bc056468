"""`module=` imports one submodule, for the inputs that it gets in its model."""

import copy

import pytest
import torch
from torch import nn

import fxhlo
from young_compilers import lacking


class Gate(nn.Module):
    def forward(self, x, *, gates, power=1):
        return x.cos() * gates["first"] ** power


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.unused = nn.BatchNorm1d(4), Gate(), nn.ReLU()
        self.layers = nn.ModuleList([nn.Linear(4, 6), nn.Linear(12, 2)])
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        y = self.gate(self.layers[0](self.norm(x.sin_())), gates={"first": x[:, :1] + torch.rand(())}, power=2)
        return self.layers[1].forward(torch.cat([y, y], 1).repeat(2, 1))


def test_a_layer_takes_its_own_arguments_and_weights():
    model, x = Net(), torch.randn(3, 4)
    program = fxhlo.export(model, (x,), module="layers.1")
    assert set(program.weights) == {"weight", "bias"}
    torch.testing.assert_close(program(y := torch.randn(6, 12)), model.layers[1](y))

    gate = fxhlo.export(model, (x,), module="gate")
    y, gates = torch.randn(3, 6), {"first": torch.randn(3, 1)}
    torch.testing.assert_close(gate(y, gates=gates, power=2), model.gate(y, gates=gates, power=2))


def test_the_model_and_its_inputs_are_left_as_they_were():
    model, x = Net(), torch.randn(3, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    fxhlo.export(model, (x,), module="gate")
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert model.calls == 0 and "forward" not in vars(model.gate) and not model.gate._forward_pre_hooks


def test_check_runs_the_layer_alone_on_its_real_inputs():
    model, x, seen = Net().eval(), torch.randn(3, 4), []

    def backend(module, arrays):
        seen.extend(arrays)
        return lacking("sine")(module, arrays)

    assert fxhlo.check(model, (x,), module="layers.0", backend=backend).ok
    assert any(array.shape == (3, 4) and torch.tensor(array).equal(model.norm(x.sin())) for array in seen)
    assert not fxhlo.check(model, (x,), module="gate", backend=lacking("cosine")).ok


@pytest.mark.parametrize("path, shape", [("gate", ("batch", 6)), ("layers.1", None)])
def test_sizes_follow_the_dynamic_axes_of_the_whole_model(path, shape):
    model, x, options = Net().eval(), torch.randn(3, 4), {"module": path, "dynamic_shapes": [{0: "batch"}]}
    program = fxhlo.export(model, (x,), **options)
    assert "tensor<?x" in program.text() and shape in (None, tuple(program.signature.inputs[0].shape))
    report = fxhlo.check(model, (x,), more_inputs=[((torch.randn(7, 4),), {})], **options)
    assert report.ok and len(report.outputs) == 2


def test_a_fused_transformer_layer_still_calls_its_parts():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x, mask = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8), torch.arange(10).view(2, 5) > 7
    with torch.no_grad():
        assert fxhlo.check(model, (x,), {"src_key_padding_mask": mask}, module="layers.1.self_attn").ok


def test_a_layer_of_an_exported_program():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Sequential(nn.Tanh(), nn.Linear(3, 2))), torch.randn(2, 4)
    report = fxhlo.check(torch.export.export(model, (x,)), (x,), module="1.0")
    assert report.ok and [row.type for row in report.outputs] == ["float32[2, 3]"]


@pytest.mark.parametrize(
    "path, words",
    [
        ("layer.0", "no submodule 'layer.0'; the nearest are layers.0"),
        ("zzzzzz", "it has norm, gate"),
        ("unused", "does not call 'unused'"),
        ("layers", "such as 'layers.0'"),
    ],
)
def test_a_wrong_path_is_explained(path, words):
    with pytest.raises(ValueError, match=words):
        fxhlo.export(Net(), (torch.randn(3, 4),), module=path)


def test_what_the_model_does_to_a_layer_is_not_silently_lost():
    class Tuning(nn.Module):
        def __init__(self):
            super().__init__()
            self.leaky = nn.LeakyReLU(0.1)

        def forward(self, x):
            self.leaky.negative_slope = 0.5
            return self.leaky(x)

    with pytest.raises(fxhlo.UnsupportedError, match="other results outside its model"):
        fxhlo.export(Tuning(), (-torch.ones(2),), module="leaky")


def test_a_cache_that_the_layer_fills_comes_back_after_its_outputs():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=9)).eval()
    report = fxhlo.check(model, (torch.tensor([[1, 2, 3]]),), module="h.1")
    assert report.ok and report.outputs[0].type == "float32[1, 3, 8]"
    assert sum(row.type == "float32[1, 2, 3, 4]" for row in report.outputs) == 4  # keys and values of both layers


def test_a_parameter_that_the_model_writes_to_is_put_back():
    model = nn.Sequential(nn.Embedding(4, 3, max_norm=0.1), nn.Linear(3, 2))
    before = model[0].weight.clone()
    fxhlo.export(model, (torch.tensor([1, 2]),), module="1")
    assert model[0].weight.equal(before)
