"""Tracing takes a dynamic size to be at least 2. A call with 0 or 1 gives eager's result, or is refused."""

import inspect

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxhlo
from support import assert_matches_eager, assert_same, first_trace
from training_support import Loss, assert_gradients_match

ROWS = ({0: "n"},)


def rows(*counts):
    return [(torch.randn(count, 3),) for count in counts]


def line_of(function, offset=0):
    return rf"test_small_sizes\.py:{inspect.getsourcelines(function)[1] + offset}\b"


def centred(x):
    return x - x.mean(0) if x.shape[0] > 1 else x


def in_a_body(x):
    return torch.cond(x.sum() > -100, lambda x: centred(x) * 2, torch.neg, (x,))


def asked_later(x):
    is_single = x.size(0) == 1
    return x * 2 if is_single else x


DECISIONS = {
    "branch": (centred, {0, 1}),
    "asked later": (asked_later, {1}),
    "empty": (lambda x: x.new_zeros(3) if x.shape[0] == 0 else x.mean(0), {0}),
    "truth": (lambda x: x.sum(0) / x.shape[0] if x.numel() else x.new_ones(3), {0}),
    "max": (lambda x: x.sum(0) / max(x.shape[0], 1), {0}),
    "max of one less": (lambda x: x.sum(0) / max(x.shape[0] - 1, 1), set()),
    "min": (lambda x: x.sum(0) * torch.sym_min(x.shape[0], 1), {0}),
    "abs": (lambda x: x.sum(0) * abs(x.shape[0] - 1), {0}),
    "shape": (lambda x: x * 2 if x.shape == (1, 3) else x, {1}),
    "member": (lambda x: x * 2 if x.shape[0] in (0, 1) else x, {0, 1}),
    "number": (lambda x: x + int(x.shape[0] > 1), {0, 1}),
    "filled": (lambda x: torch.full((2,), x.shape[0] > 0), {0}),
    "predicate": (lambda x: torch.cond(x.shape[0] > 1, torch.sin, torch.cos, (x,)), set()),
    "overruled": (lambda x, mask=None: -x if x.shape[0] > 1 and mask is not None else x, set()),
    "not overruled": (lambda x, mask=None: -x if x.shape[0] > 1 and mask is None else x, {0, 1}),
    "strides": (lambda x: x.T.contiguous().T.reshape(x.numel()).sum() + x[:, None].expand(-1, 2, -1), set()),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_decision_is_guarded_where_it_is_false(name):
    function, refused = DECISIONS[name]
    program = assert_matches_eager(function, *rows(4, 2, *{0, 1} - refused), dynamic_shapes=ROWS)
    for size in refused:
        with pytest.raises(fxhlo.InputError, match=rf"n = {size} .*test_small_sizes\.py:\d+"):
            first_trace(program)(torch.ones(size, 3))
        assert_same(program(x := torch.randn(size, 3)), function(x))


def test_a_decision_inside_a_body():
    for _ in range(2):  # Dynamo, which traces bodies, has a cache
        program = fxhlo.export(in_a_body, *rows(4), dynamic_shapes=ROWS)
        with pytest.raises(fxhlo.InputError, match=f"n > 1 .*{line_of(centred, 1)}"):
            first_trace(program)(torch.ones(1, 3))


def test_broadcasting_on_demand_decides_nothing():
    def model(x):
        positions = torch.arange(3.0)[None]
        if positions.shape[0] != x.shape[0]:
            positions = positions.expand(x.shape[0], -1)
        return torch.cat([x, positions])

    assert not assert_matches_eager(model, *rows(4, 1, 0), dynamic_shapes=ROWS).signature.guards


def test_sizes_that_the_trace_finds_equal():
    def model(x, y):
        return (2 if y.shape[0] > 0 else 1) * x.sum() + (x + y).sum()

    program = fxhlo.export(model, (torch.ones(3), torch.ones(3)), dynamic_shapes=[{0: Dim.AUTO}] * 2)
    with pytest.raises(fxhlo.InputError, match="> 0"):
        first_trace(program)(torch.ones(0), torch.ones(0))


def test_every_route_keeps_the_guard(tmp_path):
    program, (x,) = fxhlo.export(centred, *rows(4), dynamic_shapes=({0: Dim("n")},)), *rows(1)
    program.save(tmp_path / "saved")
    weights, function = program.to_jax()
    sharded = program.shard(jax.make_mesh((1,), ("all",)), {})
    for call in (
        lambda: fxhlo.load(tmp_path / "saved")(x),
        lambda: program.specialize(n=1),
        lambda: function(weights, x.numpy()),
        lambda: sharded(x),
    ):
        with pytest.raises(fxhlo.InputError, match=line_of(centred, 1)):
            call()


def test_a_decision_in_training():
    model = Loss(lambda x, w: centred(x * w).square().sum(), w=torch.randn(3))
    program = assert_gradients_match(model, *rows(4, 2), dynamic_shapes=ROWS)
    with pytest.raises(fxhlo.InputError, match=line_of(centred, 1)):
        first_trace(program)(torch.ones(1, 3))


def test_training_takes_a_batch_of_one_and_an_empty_one():
    def loss(x, kernel, w, scale):
        features = F.max_pool2d(F.conv2d(x, kernel, padding=1).relu(), 2).flatten(1)
        return F.layer_norm(features @ w, [3], scale).softmax(-1).square().sum()

    model = Loss(loss, kernel=torch.randn(2, 1, 3, 3), w=torch.randn(8, 3), scale=torch.randn(3))
    assert_gradients_match(model, *((torch.randn(n, 1, 4, 4),) for n in (3, 1, 0)), dynamic_shapes=ROWS)


def test_batch_norm_refuses_one_value_for_each_channel_as_eager_does():
    program = fxhlo.export(nn.BatchNorm1d(3), *rows(4), dynamic_shapes=ROWS)
    with pytest.raises(fxhlo.InputError, match="n != 1"):
        program(torch.ones(1, 3))


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function):
    return torch.export.export(Applies(function), *rows(4), dynamic_shapes=({0: Dim.AUTO},))


def test_a_decision_of_a_decomposition():
    program = fxhlo.import_program(exported(torch.sin), decompositions={torch.ops.aten.sin: centred})
    with pytest.raises(fxhlo.InputError, match=f"decomposition of aten.sin.*{line_of(centred, 1)}"):
        program(torch.ones(1, 3))


def test_a_program_that_was_exported_without_the_assumption():
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = fxhlo.import_program(exported(centred))
    with pytest.raises(fxhlo.InputError, match="x_dim0 = 1"):
        program(torch.ones(1, 3))


WITHOUT_AN_ANSWER = {
    "last": lambda x: x[:, -1],
    "first": lambda x: x[:, 0],
    "amax": lambda x: x.amax(1),
    "argmin": lambda x: x.argmin(1),
    "masked": lambda x: x[x > 0].max(),
    "number": lambda x: x.sum() * (1 / x.shape[1]),
    "item": lambda x: x.sum() * (10 // x.ne(0).sum().item()),
}


@pytest.mark.parametrize("name", WITHOUT_AN_ANSWER)
def test_an_empty_axis_raises_where_eager_does(name):
    function = WITHOUT_AN_ANSWER[name]
    program = assert_matches_eager(function, (torch.rand(2, 6),), (torch.rand(2, 1),), dynamic_shapes=[{1: "n"}])
    with pytest.raises((IndexError, RuntimeError, ZeroDivisionError)):
        function(torch.rand(2, 0))
    with pytest.raises(fxhlo.InputError, match="test_small_sizes.py"):
        program(torch.rand(2, 0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[1:] - x[:-1]).softmax(0),
        lambda x: torch.nn.functional.max_pool2d(
            torch.conv2d(x[None, None], torch.ones(2, 1, 1, 1), stride=2), 1
        ).flatten(1),
        lambda x: x[1::2] * 2,
    ],
)
def test_a_size_that_follows_from_another_may_be_1(function):
    program = first_trace(fxhlo.export(function, (torch.randn(7, 3),), dynamic_shapes=({0: "n"},)))
    torch.testing.assert_close(program(x := torch.randn(2, 3)), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: y * 2 if (y := x[1:] + 1).shape[0] != 1 else y,
        lambda x: y * 2 if (y := x[1:] + 1).shape[0] > 1 else y,
        lambda x: (x[1:] + 1).squeeze(),
        lambda x: (x[1:] + 1).squeeze(0),
        lambda x: (x[1:] + 1)[:2],
        lambda x: (y := x[1:] * 2, y.t().contiguous().add_(1))[0],
    ],
)
def test_what_depends_on_such_a_size_being_1_is_guarded(function):
    program = fxhlo.export(function, (torch.randn(7, 3),), dynamic_shapes=({0: "n"},))
    torch.testing.assert_close(program(x := torch.randn(2, 3)), function(x))
