"""Every call sees the weights that the model has at that moment, however they lie in memory."""

from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import jax
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fxhlo
from fxhlo.backends import pjrt
from support import assert_same

X = torch.linspace(-1, 1, 16).view(2, 8)


def transposed(model, folder):
    model[0].weight.data = model[0].weight.data.T.contiguous().T


def in_one_vector(model, folder):
    nn.utils.vector_to_parameters(torch.randn(73)[1:], model.parameters())


def mapped(model, folder):
    save_file(model.state_dict(), folder / "weights.safetensors")
    model.load_state_dict(load_file(folder / "weights.safetensors"), assign=True)


def from_numpy(model, folder):
    model[0].weight.data = torch.from_numpy(torch.randn(65).numpy()[1:]).view(8, 8)


def fused_step(model):
    model(X).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.5, fused=True).step()


EDITS = [
    lambda model: model[0].weight.data[3, 2].add_(5),
    fused_step,
    lambda model: model[0].weight.detach().numpy().__imul__(2),
    lambda model: setattr(model[0].weight, "data", model[0].weight.data.T),
    lambda model: (model.share_memory(), [torch.full((8, 8), 7.0) for _ in range(9)]),
    lambda model: model[0].bias.data.zero_(),
    lambda model: model.load_state_dict(nn.Sequential(nn.Linear(8, 8)).state_dict(), assign=True),
    lambda model: model[0].weight.data.neg_(),
]


@pytest.mark.parametrize("lay_out", [lambda *_: None, transposed, in_one_vector, mapped, from_numpy])
def test_every_kind_of_change_is_followed(lay_out, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8))
    lay_out(model, tmp_path)
    program = fxhlo.export(model, (X,), dynamic_shapes=({0: "n"},))
    mesh = jax.make_mesh((2,), ("d",), devices=jax.devices("cpu"))
    programs = program, program.specialize(n=2), program.shard(mesh, {"*weight": jax.sharding.PartitionSpec("d")})
    for edit in [lambda model: None, *EDITS]:
        edit(model)
        for each in programs:
            assert_same(each(X), model(X).detach())
        assert_same(dict(program.weights), dict(model.state_dict()))


@pytest.mark.parametrize("lay_out", [transposed, in_one_vector, mapped])
def test_a_weight_that_has_not_changed_is_not_read_again(lay_out, tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(8, 8))
    lay_out(model, tmp_path)
    program = fxhlo.export(model, (X,))
    program.save(tmp_path / "saved")
    loaded = fxhlo.load(tmp_path / "saved")
    program(X), loaded(X), model(X)
    monkeypatch.delattr(pjrt.Pjrt, "put_weight")
    assert_same((program(X), loaded(X)), (model(X).detach(),) * 2)


def test_a_write_through_an_earlier_numpy_array_is_followed():
    array = torch.randn(65).numpy()[1:]
    model = nn.Linear(8, 8)
    model.weight.data = torch.from_numpy(array).view(8, 8)
    program = fxhlo.export(model, (X,))
    program(X)
    array *= 2
    assert model.weight.flatten().tolist() == array.tolist()
    assert_same(program(X), model(X).detach())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.scale = nn.Linear(8, 8), nn.Linear(8, 8), torch.tensor(2.0)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x)) * self.scale


REFUSED = {
    r"first.weight was float32\[8, 8\] at import, and is now float16": lambda model: model.half(),
    "first.bias was .* and is now no dense tensor": lambda model: setattr(model.first, "bias", None),
    "second has been replaced": lambda model: setattr(model, "second", nn.Identity()),
    "were one weight at import": lambda model: setattr(model.second, "weight", nn.Parameter(torch.ones(8, 8))),
    "scale has changed, but is a constant": lambda model: model.scale.data.add_(1),
    "on the meta device": lambda model: model.to("meta"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_change_that_cannot_be_followed_is_refused(cause):
    model = Tied()
    program = fxhlo.export(model, (X,))
    frozen = program.with_weights({name: program.weights[name].clone() for name in [*program.weights, "scale"]})
    before = program(X)
    REFUSED[cause](model)
    with pytest.raises(fxhlo.InputError, match=cause):
        program(X)
    assert_same(frozen(X), before)


def test_narrowed_weights_follow_too():
    model, x = nn.Linear(8, 8).double(), X.double()
    program = fxhlo.export(model, (x,), target="narrow")
    program(x)
    model.weight.data.mul_(2)
    assert_same(program(x), model(x).detach(), rtol=1e-5, atol=1e-5)


def test_reset_goes_back_to_the_import_from_a_derived_program():
    norm = nn.BatchNorm1d(8)
    program = fxhlo.export(norm, (X,), dynamic_shapes=({0: "n"},))
    program(X)
    given = program.with_weights({"running_mean": torch.ones(8)})
    for derived, mean in ((program.specialize(n=2), 0), (program.with_weights({}), 0), (given, 1)):
        derived(X)
        assert derived.weights["num_batches_tracked"] == 2
        derived.reset()
        assert derived.weights["num_batches_tracked"] == 0 and (derived.weights["running_mean"] == mean).all()


def test_weights_in_a_closure_and_in_a_list_are_followed():
    layer, tables = nn.Linear(8, 100), [torch.randn(3, 100)]

    def model(x):
        return layer(x) + tables[0].sum(0)

    program = fxhlo.export(model, (X,))
    program(X)
    layer.weight, tables[0] = nn.Parameter(torch.randn(100, 8)), torch.randn(3, 100)
    assert_same(program(X), model(X))


CHANGES = {
    "replaced": lambda model: model.__setitem__(1, nn.Tanh()),
    "appended": lambda model: model.append(nn.Tanh()),
    "deleted": lambda model: model.__delitem__(1),
    "given a bias": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(8))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_of_another_build_is_refused(change):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU())
    program = fxhlo.export(model, (X,))
    snapshot, expected = program.with_weights({"0.weight": model[0].weight.detach().clone()}), program(X)
    CHANGES[change](model)
    with pytest.raises(fxhlo.InputError, match="import the model again"):
        program(X)
    assert_same(snapshot(X), expected)


def test_a_call_waits_while_another_thread_imports_the_model():
    model, calls = nn.Linear(8, 8), []
    program, expected = fxhlo.export(model, (X,)), model(X)
    with ThreadPoolExecutor(1) as pool:

        def call_meanwhile(*_):
            calls.append(pool.submit(program, X))
            wait(calls, timeout=0.2)

        with mock.patch.object(torch.nn.functional, "linear", side_effect=lambda x, *_: call_meanwhile() or x):
            fxhlo.export(model, (X,))
        assert_same(calls[0].result(), expected)
