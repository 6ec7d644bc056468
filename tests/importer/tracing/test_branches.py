"""Python's `if` on data becomes a branch of the module, and the paths join again."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxhlo
from support import assert_matches_eager, assert_one_module_serves, assert_same

ROWS = [(torch.tensor(row),) for row in ([1.0, 2, 3], [-1.0, -2, -3], [0.1, -0.2, 0.05], [4.0, -9, 6], [0.0, 0, 0])]


def if_else(x):
    if x.sum() > 0:
        y = x.sin()
    elif x.max() > 0:
        y = x * 2
    else:
        y = -x
    return y + 1


def early_return(x):
    if x.abs().max() > 1:
        return x / x.abs().max(), 1
    y = x.exp()
    if not y.min() < 1:
        return y, 2
    return y.log(), 3


def conditional_expressions(x):
    a, b = x + 1, x * 3
    return (a if x[0] > 0 else b) + (x if x[1] > 0 and x[2] > 0 else a)


def on_a_number(x):
    scale = 0.5 if x.max().item() > 2 else 4.0
    return x * scale / max(float(x.min()), 1.0)


def counting(x):
    count, seen = 0, False
    for element in x:
        if element > 0:
            count += 1
            seen = True
    return x * count if seen and count >= 2 else x - count


def in_place(x):
    y = x.clone()
    head = y[:2]
    if x.sum() > 0:
        head += 10
    else:
        y.mul_(3)
        if x[0] > 0:
            y[2] = 7
    return y * 1, head * 2


def writes_its_input(x):
    if (x < 0).any():
        x.clamp_(min=0)
    return x + 1


def alias_on_one_side(x):
    kept = x * 1
    y = kept if x.sum() > 0 else kept * 2
    y += 1
    return kept, y


def containers(x):
    parts, named = [x], {"a": x}
    if x.sum() > 0:
        parts.append(x * 2)
        named = {"a": x.cos(), "b": 1}
    else:
        parts.append(x * 3)
        named["b"] = 2
    return torch.stack(parts).sum(0) + named["a"] * named["b"]


def lists_of_other_lengths(x):
    parts = [x]
    if x.sum() > 0:
        parts.append(x * 2)
    return torch.stack(parts).mean(0)


def shapes_that_differ(x):
    if x[0] > 0:
        x = torch.cat([x, x])
    return x.cumsum(0)


def selection(x):
    mask = x > 0
    if mask.any():
        return x[mask].max() + x[mask].mean()
    return x.sum()


def selection_by_count(x):
    chosen = x[x > 0]
    if len(chosen) == 0:
        return x.new_zeros(())
    return chosen[0] + chosen.min()


def masked_write(x):
    out, mask = torch.zeros_like(x), x > 0
    if mask.sum() > 0:
        out[mask] = x[mask].sqrt()
    return out


def comparisons(x):
    if torch.equal(x, x.abs()) or torch.allclose(x, -x.abs()):
        return x + 1
    return x - 1


def skipping(x):
    total = torch.zeros(())
    for element in x:
        if element < 0:
            continue
        total = total + element
    return total


def caught(x):
    def checked(x):
        if x.min() < 0:
            raise ValueError
        return x.sqrt()

    try:
        return checked(x)
    except ValueError:
        return x * 0


def constant_flag(x):
    flag = torch.tensor(False)
    if x[0] > 0:
        flag.fill_(True)
    return x + 1 if flag else x * int(torch.arange(4).sum())


def written_literal(x):
    count = torch.tensor(1)
    count += 1
    return x * count if count > 1 and x.sum() > 0 else x


def with_cond(x):
    if x[1] > 0:
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    return x


def guarded_index(x):
    index = (x[0] * 2).long()
    return x[index] if 0 <= index < 3 else x.sum()


FUNCTIONS = [
    *(if_else, early_return, conditional_expressions, on_a_number, counting, in_place, writes_its_input),
    *(alias_on_one_side, containers, lists_of_other_lengths, shapes_that_differ, selection, selection_by_count),
    *(masked_write, comparisons, skipping, caught, constant_flag, written_literal, with_cond, guarded_index),
]


@pytest.mark.parametrize("function", [*FUNCTIONS, lambda x: x * 2 if x.sum() > 0 else x], ids=lambda f: f.__name__)
def test_one_saved_module_takes_every_path(function, tmp_path):
    assert_one_module_serves(function, ROWS, tmp_path)


class Gate(nn.Linear):
    def forward(self, x):
        if x.mean() > 0:
            return super().forward(x) - 1
        return x + 1


def in_a_row(x):
    for step in range(24):
        if x[step % 3] > 0:  # noqa: SIM108
            x = x - 1
        else:
            x = x * -0.5
    return x


@pytest.mark.parametrize("model", [in_a_row, nn.Sequential(*(Gate(3, 3) for _ in range(24)))], ids=["ifs", "modules"])
def test_tests_in_a_row_make_as_many_branches(model, tmp_path):
    assert assert_one_module_serves(model, ROWS, tmp_path).op_counts()["stablehlo.if"] == 24


def test_modules_without_source_join_where_they_return(tmp_path):
    scope = {"nn": nn}
    exec("class Flip(nn.Module):\n def forward(self, x): return x - 2 if x[0] > 0 else x.flip(0) + 1", scope)
    model = nn.Sequential(*(scope["Flip"]() for _ in range(12)))
    assert assert_one_module_serves(model, ROWS, tmp_path).op_counts()["stablehlo.if"] == 12


def test_a_dynamic_size_passes_through_branches(tmp_path):
    calls = [(torch.randn(rows, 3) + shift,) for rows, shift in [(4, 2), (7, -2), (1, 2)]]
    assert_one_module_serves(Gate(3, 3), calls, tmp_path, dynamic_shapes=[{0: "batch"}])


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(3))
        self.register_buffer("initialized", torch.tensor(0, dtype=torch.uint8))

    def forward(self, x):
        if self.initialized.item() == 0:
            self.shift.data = -x.detach()
            self.initialized.fill_(1)
        return x + self.shift


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_first, self.calls, self.mean = True, 0, torch.zeros(3)

    def forward(self, x):
        self.calls += 1
        if self.is_first:
            self.mean, self.is_first = x.clone(), False
        elif self.calls % 2:
            self.mean = 0.9 * self.mean + 0.1 * x
        return x - self.mean


@pytest.mark.parametrize("kind", [ActNorm, Flagged])
def test_state_that_steers_a_branch(kind, tmp_path):
    model = kind()
    before = repr(vars(model))
    assert_one_module_serves(model, ROWS, tmp_path)
    assert repr(vars(model)) == before


def test_a_path_that_raises_is_a_check_with_its_line(tmp_path):
    def root(x):
        assert x.isfinite().all(), "not finite"
        if (x < 0).any():
            raise ValueError("negative")
        return x.sqrt()

    program = assert_one_module_serves(root, ROWS[:1], tmp_path)
    assert "stablehlo.if" not in program.op_counts()
    line = root.__code__.co_firstlineno
    for x, words in [(-1.0, rf"ValueError: negative\s+at test_branches.py:{line + 3}"), (torch.inf, "not finite")]:
        for each in (program, fxhlo.load(tmp_path)):
            with pytest.raises(fxhlo.InputError, match=words):
                each(torch.full((3,), x))


def test_a_branch_on_a_random_number_takes_both_sides():
    def sometimes(x):
        draw = torch.rand(())
        if draw < 0.5:
            x = x + draw
        return x

    program = fxhlo.export(sometimes, (torch.zeros(()),))
    results = torch.stack([program(torch.zeros(())) for _ in range(60)])
    assert results.max() < 0.5 and 15 < results.count_nonzero() < 45


def test_the_model_keeps_its_code():
    code = if_else.__code__
    assert_matches_eager(if_else, *ROWS)
    assert if_else.__code__ is code


@pytest.mark.parametrize("function", [if_else, selection, counting, in_place], ids=lambda f: f.__name__)
def test_the_checker_passes_a_right_back_end(function):
    more = [(row, None) for row in ROWS[1:3]]
    assert fxhlo.check(function, ROWS[0], more_inputs=more, every_node=True).ok


def test_the_checker_finds_a_fault_inside_a_branch():
    report = fxhlo.check(if_else, ROWS[0], decompositions={torch.ops.aten.sin: torch.tanh})
    assert report.first_divergence.code == "y = x.sin()"


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        y = self.first(x)
        if x.min() > 0:
            scale = x.log()  # which makes gradients NaN where it is not taken
            y = (self.second(y) * scale).tanh() * y
        else:
            y = self.second(y * 2)
        return F.softplus(y).sum()


def test_gradients_follow_the_side_that_is_taken():
    model = Routed()
    program = fxhlo.export_gradients(model, ROWS[0])
    for (x,) in ROWS:
        loss = model(x)
        gradients = dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, [*model.parameters()])))
        assert_same(program(x), (loss, gradients))


def test_a_training_step_through_a_branch():
    model = Routed()
    eager = copy.deepcopy(model)
    step = fxhlo.export_training_step(model, torch.optim.Adam(model.parameters()), ROWS[0])
    optimizer = torch.optim.Adam(eager.parameters())
    for (x,) in ROWS:
        optimizer.zero_grad()
        (loss := eager(x)).backward()
        optimizer.step()
        assert_same(step(x), loss)


def test_a_step_is_refused_where_a_parameter_may_get_no_gradient():
    class Sometimes(Routed):
        def forward(self, x):
            y = self.first(x)
            if x.min() > 0:
                y = self.second(y)
            return y.sum()

    model = Sometimes()
    with pytest.raises(fxhlo.UnsupportedError, match="second.* only on some paths"):
        fxhlo.export_training_step(model, torch.optim.Adam(model.parameters()), ROWS[0])
