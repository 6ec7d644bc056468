"""Slots are known by position, so an input may have a weight's name."""

import copy

import jax
import pytest
import torch
from torch import nn

import fxhlo
from support import assert_same


class Namesakes(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, weight, total):
        self.total += total
        total.mul_(2)
        return super().forward(weight) + self.total - total


def loaded(program, folder):
    program.save(folder, (torch.ones(4, 3), torch.ones(3)))
    return fxhlo.load(folder)


ROUTES = {
    "call": lambda program, _: program,
    "load": loaded,
    "specialize": lambda program, _: program.specialize(batch=4),
    "with_weights": lambda program, _: program.with_weights(dict(program.weights)),
    "shard": lambda program, _: program.shard(jax.make_mesh((4,), ("all",), devices=jax.devices("cpu")), {}),
}


@pytest.mark.parametrize("route", ROUTES)
def test_inputs_named_like_a_parameter_and_like_state(route, tmp_path):
    model = Namesakes()
    program = fxhlo.export(model, (torch.ones(2, 3), torch.ones(3)), dynamic_shapes=[{0: "batch"}, None])
    program, eager = ROUTES[route](program, tmp_path), copy.deepcopy(model)
    for _ in range(2):
        x, ours = torch.randn(4, 3), torch.randn(3)
        theirs = ours.clone()
        assert_same((program(x, ours), ours), (eager(x, theirs), theirs))
    assert_same(program.weights["total"], eager.total)


def test_the_checker_tells_them_apart():
    report = fxhlo.check(Namesakes(), (torch.randn(2, 3), torch.randn(3)))
    assert report.ok
    assert {row.label for row in report.outputs} == {"output", "total (state)", "total (written input)"}


def test_jax_tells_them_apart():
    class Scale(nn.Linear):
        def forward(self, weight):
            return super().forward(weight)

    model, x = Scale(3, 3), torch.randn(3, 3)
    weights, function = fxhlo.export(model, (x,)).to_jax()
    assert_same(torch.from_dlpack(function(weights, x.numpy())), model(x))
