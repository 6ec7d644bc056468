"""`no_grad`, autocast and `vmap` regions."""

import torch
from torch import nn

import fxhlo
from support import assert_matches_eager


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.conv = nn.Linear(4, 4), nn.Conv1d(2, 2, 3)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            low = self.dense(x).relu_()
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                exact = x @ x.mT
            inner = torch.einsum("bij,bkj->bik", x, x)
            return low, exact, inner, self.conv(x), low + x, torch.cat([low, x]), nn.functional.mse_loss(low, x)


def test_autocast_casts_what_eager_casts():
    calls = [(torch.randn(n, 2, 4),) for n in (2, 3)]
    assert_matches_eager(Mixed(), *calls, dynamic_shapes=({0: "batch"},))


def test_autocast_around_the_import_changes_nothing():
    exported = torch.export.export(nn.Conv1d(2, 2, 3), (torch.randn(1, 2, 4),))
    with torch.autocast("cpu", torch.bfloat16):
        inside = fxhlo.import_program(exported)
    assert inside.text() == fxhlo.import_program(exported).text()


def test_vmap():
    def model(x, y):
        return torch.vmap(torch.vmap(lambda a, b: (a * b).sum() + a[0], (0, None)), (None, 0))(x, y).sin()

    calls = [(torch.randn(n, 3), torch.randn(4, 3)) for n in (2, 5)]
    assert_matches_eager(model, *calls, dynamic_shapes=({0: "n"}, None))


def test_a_constant_that_is_made_under_vmap():
    def scaled(x):
        return torch.vmap(lambda row: row * torch.tensor([1.0, 2.0]))(x)

    assert_matches_eager(scaled, (torch.rand(3, 2),))
