"""A weight that the module never reads is no argument of `@main`, and is still the program's."""

import pytest
import torch
from torch import nn

import fxhlo
from support import assert_same


class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.spare, self.used = nn.Linear(2, 2, dtype=torch.float64), nn.Embedding(3, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        return self.used(ids) + self.calls


IDS = torch.tensor([2, 0])


@pytest.mark.parametrize("target", [None, "narrow"])
def test_it_is_followed_like_any_other(target):
    program = fxhlo.export(model := Spare(), (IDS,), target=target)
    assert [slot.name for slot in program.signature.arguments] == ["used.weight", "calls", "ids"]
    assert "spare" not in program.text() and program.weights.keys() == model.state_dict().keys()
    model.spare.bias = nn.Parameter(torch.ones(2, dtype=torch.float64))
    assert_same([program(IDS), program(IDS)], [model(IDS).detach(), model(IDS).detach()])
    torch.testing.assert_close(dict(program.weights), dict(model.state_dict()))
    with pytest.raises(fxhlo.InputError):
        program(IDS + 1)


def test_it_takes_other_values_and_is_saved(tmp_path):
    fxhlo.export(Spare(), (IDS,)).with_weights((other := Spare()).state_dict()).save(tmp_path)
    torch.testing.assert_close(dict(fxhlo.load(tmp_path).weights), dict(other.state_dict()))
    loaded = fxhlo.load(tmp_path).with_weights((third := Spare()).state_dict())
    torch.testing.assert_close(dict(loaded.weights), dict(third.state_dict()))
    assert_same(loaded(IDS), third(IDS).detach())


def test_another_entry_point_may_write_it():
    class Two(Spare):
        def read(self, ids):
            return self.used(ids)

    bundle = fxhlo.export_methods(model := Two(), {"read": (IDS,), "forward": (IDS,)})
    assert [slot.name for slot in bundle["read"].signature.arguments] == ["used.weight", "ids"]
    for name in ("forward", "read", "forward"):
        assert_same(bundle[name](IDS), getattr(model, name)(IDS).detach())
