"""`export_methods`: several programs over one store."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxhlo

X = torch.tensor([[1.0, -2.0, 3.0], [0.5, 4.0, -1.0]])


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def write(self, x):
        return self.total.add_(self.net(x).sum(0)).norm()

    def read(self, x):
        return self.net(x) @ self.total


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.layers, self.count, self.is_on = torch.zeros(3), [torch.zeros(3)], 0, False


class InPlace(Plain):
    def write(self, x):
        return self.total.add_(x.sum(0)) + self.layers[0].sub_(x[0])

    def read(self, x):
        return x * self.total + self.layers[0]


class Overwritten(Plain):
    def write(self, x):
        self.total = x.sum(0)
        return x + 1

    def read(self, x):
        return x * self.total


class Counted(Plain):
    def write(self, x):
        self.count += 2
        return x + 1

    def read(self, x):
        return x * self.count


class Switched(Plain):
    def write(self, x):
        self.is_on = True
        return x + 1

    def read(self, x):
        return x * 2 if self.is_on else -x


class OwnConstants(Plain):
    def write(self, x):
        return x.sum() * torch.tensor([1.0] * 300)

    def read(self, x):
        return x.sum() * torch.tensor([2.0] * 300)


def assert_in_step(bundle, model):
    for scale, name in enumerate(["read", "write", "read", "write", "read"], 1):
        assert_close(bundle[name](X * scale), getattr(model, name)(X * scale))


@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {}) for kind in (Buffered, InPlace, Overwritten, Counted, Switched, OwnConstants)]
    + [(Buffered, {"weights": "constants"})],
)
def test_what_one_method_writes_the_other_reads(kind, options, tmp_path):
    model = kind()
    fresh = copy.deepcopy(model)
    bundle = fxhlo.export_methods(model, {"read": (X,), "write": (X,)}, **options)
    assert_in_step(bundle, model)
    bundle.save(tmp_path)
    assert_in_step(fxhlo.load(tmp_path), model)
    bundle.reset()
    assert_in_step(bundle, fresh)


def test_a_change_that_cannot_be_state_is_refused():
    class Lazy(nn.Module):
        memory = None

        def write(self, x):
            self.memory = x * 2
            return x + 1

        def read(self, x):
            return x * 1 if self.memory is None else x + self.memory

    model = Lazy()
    with pytest.raises(fxhlo.UnsupportedError, match="memory"):
        fxhlo.export_methods(model, {"write": (X,), "read": (X,)})
    model.write(X)
    assert_in_step(fxhlo.export_methods(model, {"write": (X,), "read": (X,)}), model)


@pytest.mark.slow
def test_setters_that_undo_one_another_and_state_behind_a_flag():
    class Switches(Plain):
        def on(self):
            self.is_on = True

        def off(self):
            self.is_on = False

        def step(self, x):
            if self.is_on:
                self.count += 1
            return x + 1

        def read(self, x):
            return x * self.count

    model, methods = Switches(), {"on": (), "off": (), "step": (X,), "read": (X,)}
    bundle = fxhlo.export_methods(model, methods)
    for name in "step read on step step read off step read".split():
        assert_close(bundle[name](*methods[name]), getattr(model, name)(*methods[name]))


def test_state_that_two_submodules_reach():
    model = nn.Module()
    model.first = model.second = Buffered()
    bundle = fxhlo.export_methods(model, {"second.write": (X,), "first.read": (X,)})
    assert_close(bundle["second.write"](X), model.second.write(X))
    assert_close(bundle["first.read"](X), model.first.read(X))


def test_buffers_that_become_one_are_refused():
    class Aliasing(Buffered):
        def keep(self):
            self.kept = self.total

    model = Aliasing()
    model.register_buffer("kept", torch.ones(3))
    with pytest.raises(fxhlo.UnsupportedError, match="another tensor's memory"):
        fxhlo.export_methods(model, {"keep": (), "write": (X,)})


def test_a_member_of_a_list_is_named_by_its_index():
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    assert_close(fxhlo.export_methods(model, {"0": (X,)})["0"](X), model[0](X))


def test_submodules_keywords_and_dynamic_shapes(tmp_path):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(3, 3), nn.Linear(3, 3)
            self.decoder.weight = self.encoder.weight

        def forward(self, x, *, scale):
            return self.decoder(self.encoder(x)) * scale

    model = Pair()
    bundle = fxhlo.export_methods(
        model,
        {"forward": (X,), "encoder": (X,), "decoder": (X,)},
        kwargs={"forward": {"scale": X}},
        dynamic_shapes={"decoder": {"input": {0: "n"}}},
    )
    assert bundle.weights.keys() == model.state_dict().keys()
    with torch.no_grad():
        model.decoder.bias.add_(1)
    bundle.save(tmp_path)
    assert len(json.loads((tmp_path / "manifest.json").read_bytes())["weights"]) == 3
    for each in (bundle, fxhlo.load(tmp_path, backend="interpreter")):
        assert list(each) == ["forward", "encoder", "decoder"]
        assert_close(each["forward"](X, scale=-X), model(X, scale=-X))
        assert_close(each["decoder"](each["encoder"](X)[:1]), model(X, scale=1)[:1])


def test_bad_names_are_refused():
    with pytest.raises(ValueError, match="has no method or submodule missing"):
        fxhlo.export_methods(Buffered(), {"missing": (X,)})
    with pytest.raises(ValueError, match="total is a Tensor"):
        fxhlo.export_methods(Buffered(), {"total": (X,)})
    with pytest.raises(TypeError, match="by the names of methods"):
        fxhlo.export_methods(Buffered(), {"../read": (X,)})
    with pytest.raises(ValueError, match="dynamic_shapes is a dict by the names"):
        fxhlo.export_methods(Buffered(), {"read": (X,)}, dynamic_shapes={"x": {0: "n"}})
