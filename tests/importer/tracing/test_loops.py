"""Python's loops on data become a `while`, or guarded steps."""

import pytest
import torch
from torch import nn

import fxhlo
from support import assert_matches_eager, assert_one_module_serves, assert_same

ROWS = [(torch.tensor(row),) for row in ([3.0, 2, 1], [40.0, -70, 5], [0.1, -0.2, 0.05], [-1.0, -2, -3])]


def halving(x):
    while x.norm() > 1:
        x = x / 2
    return x


def counted(x):
    steps, error = 0, 1.0
    while error > 1e-2 and steps < 50:
        new = x.cos()
        error = (new - x).abs().max().item()
        x, steps = new, steps + 1
    return x, steps


def until_break(x):
    while True:
        y = x * 0.7
        if y.abs().max() < 0.5:
            break
        x = y if y[0] > 0 else -y
    return y


def in_place(x):
    y = x.clone()
    tail = y[1:]
    while y.abs().sum() > 1:
        y *= 0.5
        tail -= 0.01
    return y, tail + 1


def nested(x):
    total = torch.zeros(())
    while total < 30:
        y = x.abs() + 0.5
        while y.sum() < 8:
            y = y * 2
        total = total + y.max()
    return total


def in_a_list(x):
    state = [x, x.abs() + 1]
    while state[1].sum() > 1:
        state = [state[0] + 1, state[1] / 3]
    return state


@pytest.mark.parametrize(
    "function", [halving, counted, until_break, in_place, nested, in_a_list], ids=lambda f: f.__name__
)
def test_a_while_loop(function, tmp_path):
    assert assert_one_module_serves(function, ROWS, tmp_path).op_counts()["stablehlo.while"]


def converging(x):
    for step in range(40):  # noqa: B007
        new = x.cos()
        if (new - x).abs().max() < 1e-2:
            break
        x = new
    return x + step


def over_nonzero(x):
    out = torch.zeros(3)
    for index in (x > 0).nonzero()[:, 0]:
        out[index] = x[index] * 2
    return out


def over_a_list(x):
    total = x.new_zeros(())
    for at, index in enumerate(torch.where(x > 0)[0].tolist()):
        total = total + x[index] * at
    return total


def over_a_range(x):
    for _ in range(int((x > 0).nonzero().shape[0])):
        x = x * 2
    return x


class Exits(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(12))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            if x.softmax(0).max() > 0.55:
                return x
        return -x


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(1, 1) for _ in range(3))

    def forward(self, x):
        choice, out = (x > 0).long() + (x > 2), torch.zeros(3, 1)
        for expert in torch.bincount(choice, minlength=3)[:3].nonzero():
            (rows,) = torch.where(choice == expert[0])
            out.index_add_(0, rows, self.experts[expert[0]](x[rows, None]))
        return out


@pytest.mark.parametrize(
    "model",
    [converging, over_nonzero, over_a_list, over_a_range, Exits(), Experts()],
    ids=lambda each: getattr(each, "__name__", type(each).__name__),
)
def test_guarded_steps(model, tmp_path):
    assert_one_module_serves(model, ROWS, tmp_path)


def growing(x):
    parts = [x]
    while parts[-1].norm() > 1:
        parts.append(parts[-1] / 2)
    return torch.stack(parts)


def test_a_loop_that_cannot_be_one_is_traced_again_or_refused_by_line(tmp_path):
    program = assert_matches_eager(growing, *ROWS, *ROWS)
    program.save(tmp_path)
    loaded = fxhlo.load(tmp_path)
    assert_same(loaded(*ROWS[0]), growing(*ROWS[0]))
    with pytest.raises(fxhlo.InputError, match=f"not traced.*test_loops.py:{growing.__code__.co_firstlineno + 2}"):
        loaded(*ROWS[1])
    assert program.signature.results[-1].role == "status", "so that another consumer can tell"


@pytest.mark.parametrize("function", [halving, counted, growing], ids=lambda f: f.__name__)
def test_the_checker_follows(function):
    assert fxhlo.check(function, ROWS[0], more_inputs=[(row, None) for row in ROWS[1:3]], every_node=True).ok


def test_gradients_through_scan_and_while_loop():
    from torch._higher_order_ops import scan, while_loop

    class Net(nn.Linear):
        def forward(self, x):
            total, _ = scan(lambda h, row: ((h @ self.weight + row).tanh(), h.clone()), self.bias * 1, x)
            _, total = while_loop(lambda n, h: n < 3, lambda n, h: (n + 1, h.sin()), (torch.tensor(0), total))
            return total.sum()

    model, x = Net(3, 3), torch.randn(4, 3)
    total = model.bias
    for row in x:
        total = (total @ model.weight + row).tanh()
    expected = torch.autograd.grad(total.sin().sin().sin().sum(), model.weight)[0]
    assert_same(fxhlo.export_gradients(model, (x,))(x)[1]["weight"], expected)
