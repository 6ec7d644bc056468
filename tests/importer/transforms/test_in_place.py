"""A cache that is written by slice assignment is not copied."""

import re

import pytest
import torch
from torch.testing import assert_close

import fxhlo


def at_a_counter(model, x, at):
    model.cache[:, :, model.position : model.position + 2] = x
    model.position += 1


def at_an_input(model, x, at):
    model.cache[:, :, at : at + 2] = x


def in_each_layer(model, x, at):
    model.cache[1, :, at : at + 2] = x[0]
    model.cache[0, :, at] = x[1, :, 0]


def on_two_axes(model, x, at):
    model.cache[:, 1:3, 5:7] = x[:, :2]


class Cached(torch.nn.Module):
    def __init__(self, write):
        super().__init__()
        self.register_buffer("cache", torch.randn(2, 4, 64, 8).round())
        self.position, self.write = 0, write

    def forward(self, x, at):
        self.write(self, x, at)
        return x @ self.cache.transpose(2, 3)


@pytest.mark.parametrize("write", [at_a_counter, at_an_input, in_each_layer, on_two_axes])
def test_only_the_slice_is_written(write):
    model, x = Cached(write), torch.randn(2, 4, 2, 8).round()
    program = fxhlo.export(model, (x, torch.tensor(3)))
    for at in map(torch.tensor, (3, 62, 0)):
        assert_close(program(x * at, at), model(x * at, at))
        assert program.weights["cache"].equal(model.cache)
    large = re.findall(r"= f32\[[\d,]*64,8\]\S* ([\w-]+)\(", program.compiled_text(x, at))
    assert set(large) - {"parameter", "bitcast", "fusion"} in ({"scatter"}, {"scatter", "dynamic-update-slice"})


def test_a_failed_check_leaves_the_cache_as_it_was():
    class Checked(Cached):
        def forward(self, x, at):
            scores = super().forward(x, at)
            torch._assert_async(x.sum() > 0, "not positive")
            return scores

    model, x = Checked(in_each_layer), torch.ones(2, 4, 2, 8)
    program = fxhlo.export(model, (x, torch.tensor(3)), checks=True)
    with pytest.raises(fxhlo.InputError, match="not positive"):
        program(-x, torch.tensor(3))
    assert program.weights["cache"].equal(model.cache)


@pytest.mark.slow
def test_iree_reads_a_counter_before_it_is_advanced():
    pytest.importorskip("iree")
    model, given = Cached(at_a_counter), (torch.ones(2, 4, 2, 8), torch.tensor(3))
    program = fxhlo.export(model, given, backend="iree")
    assert_close(program(*given), model(*given))
    assert program.weights["cache"].equal(model.cache)
