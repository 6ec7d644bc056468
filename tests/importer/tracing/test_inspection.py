"""A model that asks about a value's type, identity, text or layout gets eager's answer on every path."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import fxhlo
from support import assert_matches_eager, assert_same

ROWS = [(torch.tensor(row),) for row in ([[1.0, 2], [3, 4]], [[-1.0, -2], [-3, -4]], [[0.1, math.nan], [0.2, 0.3]])]


def flag_by_identity(x):
    flag = False
    if x.sum() > 0:
        flag = True
    return x + 1 if flag is True else x - 1


def item_by_identity(x):
    return x + 1 if (x > 0).all().item() is True else x - 1


def kind_of_number(x):
    scale = 1.0
    if x.sum() > 0:
        scale = 0.5
    return x * scale if isinstance(scale, float) and isinstance(x.max().item(), int | float) else x + 100


def kind_of_array(x):
    return x + isinstance(x.numpy(), np.ndarray)


def number_in_a_key(x):
    count = (x > 0).sum().item()
    return x * {"n4": 2.0, "0": 3.0}.get(f"n{count}", 5.0) * {"0": 3.0}.get(str(count), 1.0)


def same_tensor(x):
    y = x
    if x.sum() > 0:
        y = x * 2
    return y + 1 if y is not x else y


def strides(x):
    y = x * 1
    if x.sum() > 0:
        y = y.t()
    y.contiguous().add_(1)
    return y


def view_changed_in_place(x):
    y = x * 1
    if x.sum() > 0:
        y.t_()
    return y


def attribute(x):
    y = x * 1
    y.scale = 1.0
    if x.sum() > 0:
        y.scale = 2.0
    return y * y.scale


def order_of_keys(x):
    parts = {"a": x, "b": x * 2}
    if x.sum() > 0:
        parts["a"] = parts.pop("a") + 1
    return torch.cat([*parts.values()])


def bound_on_one_side(x):
    if x.sum() > 0:
        extra = x * 2
    return locals().get("extra", x)


def not_a_number(x):
    total = x.sum().item()
    if total != total:
        return x.nan_to_num()
    return x * 2 if total > 0 else x * 3 if total <= 0 and math.isfinite(total) else x * 4


def numpys_dtypes(x):
    mask = x.numpy() > 0
    results = np.cumsum(mask), mask.sum(0) / 3, np.where(mask, 1, 0.5), x.numpy() / np.sqrt(2)
    return [*map(torch.from_numpy, results)]


FUNCTIONS = [
    *(flag_by_identity, item_by_identity, kind_of_number, kind_of_array, number_in_a_key, same_tensor, strides),
    *(view_changed_in_place, attribute, order_of_keys, bound_on_one_side, not_a_number, numpys_dtypes),
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_results(function):
    assert_matches_eager(function, *ROWS)
    assert "isinstance" not in globals()


def test_a_flag_that_is_state_is_tested_by_identity():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.is_ready = False
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, x):
            if self.is_ready is False:
                self.mean.copy_(x.mean(0))
                self.is_ready = True
            return x - self.mean

    assert_matches_eager(Centred(), *ROWS[:2])


def summed_in_place(y, x):
    loss, mask = y.mean(), x > 0
    if mask.sum() > 0:
        loss += y[mask].mean()
    if (~mask).sum() > 0:
        loss += y[~mask].pow(2).mean()
    return loss


def exits(y, x):
    if x.sum() > 0:
        return y.mean()
    y = y.tanh()
    if x[0, 0] < 0:
        return y.pow(2).mean()
    return y.sin().mean()


def hooked(y, x):
    if x.sum() > 0:
        y.register_hook(torch.neg)
    return y.sin().sum()


def detached(y, x):
    z = y
    if x.sum() > 0:
        z = y.detach()
    return (y * z).sum() if z.requires_grad else y.sum()


def penalised(y, x):
    (slope,) = torch.autograd.grad(y.tanh().sum(), y, create_graph=True)
    if x.sum() > 0:
        return slope.pow(2).mean()
    return y.mean()


@pytest.mark.parametrize("function", [summed_in_place, exits, hooked, detached, penalised], ids=lambda f: f.__name__)
def test_gradients(function):
    class Net(nn.Linear):
        def forward(self, x):
            return function(super().forward(x), x)

    model = Net(2, 2)
    program = fxhlo.export_gradients(model, ROWS[0])
    for (x,) in ROWS[:2]:
        assert_same(program(x)[1]["weight"], torch.autograd.grad(model(x), model.weight)[0])
