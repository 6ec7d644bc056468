"""A large matrix that is only folded is computed in blocks. The limits are lowered here, so that small ones are too."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import fxhlo
from fxhlo.backends.forms import block_plans, blocks
from support import assert_same, with_hostile_padding

LENGTH = 70


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(block_plans, "_FEWEST_ELEMENTS", 2**10)
    for name, value in dict(_ELEMENTS=1, _FEWEST_ROWS=16, _WIDTHS=2).items():
        monkeypatch.setattr(blocks, name, value)


def heads(key_heads=2):
    return torch.randn(1, 2, LENGTH, 4), torch.randn(1, key_heads, LENGTH, 4), torch.randn(1, key_heads, LENGTH, 4)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def masked(q, k, v):
    rows, columns = torch.arange(q.shape[2])[:, None], torch.arange(q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, (columns <= rows - 20) | (columns == 3) & (rows > 5))


def spelled_out(q, k, v):
    scores = (q @ k.mT / 2).masked_fill(torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v


def with_gradients(function):
    def gradients(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = function(*leaves)
        return [x.detach() for x in (result, *torch.autograd.grad((result - result.mean()).square().sum(), leaves))]

    return gradients


def holds_the_whole(program, inputs, length=LENGTH):
    return bool(re.search(rf"f32\[[\d,]*({length}|{2 * length}),{length}\]", program.compiled_text(*inputs)))


@pytest.mark.parametrize(
    ("function", "key_heads", "skips"),
    [
        (causal, 1, True),
        (masked, 2, True),
        (spelled_out, 2, True),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v), 2, False),
        (lambda q, k, v: (q @ k.mT).masked_fill(torch.arange(LENGTH) > 9, -math.inf).sigmoid().cos() @ v, 2, False),
        (lambda q, k, v: ((q @ k.mT).exp().sum(2), (q @ k.mT).amax(3)), 2, False),
        (with_gradients(causal), 1, True),
        (with_gradients(spelled_out), 2, True),
    ],
    ids=[
        "causal",
        "masked",
        "spelled out",
        "unmasked",
        "a mask that counts",
        "folds",
        "gradients",
        "spelled gradients",
    ],
)
def test_blocks_give_eagers_result(function, key_heads, skips):
    inputs = heads(key_heads)
    program = fxhlo.export(function, inputs)
    assert_same(program(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)
    assert not holds_the_whole(program, inputs)
    assert (" conditional(" in program.compiled_text(*inputs)) == skips


def test_a_nan_in_a_hidden_column_still_shows():
    q, k, v = heads()
    v[0, 0, -1, 0] = math.nan
    assert_same(fxhlo.export(spelled_out, (q, k, v))(q, k, v), spelled_out(q, k, v))


@pytest.mark.parametrize("fold", [lambda x: x.amax(1), lambda x: x.softmax(-1).sum(-2)], ids=["maximum", "NaN"])
def test_the_columns_left_out_hold_what_they_would(fold):
    def folded(q, k, _):
        return fold((q @ k.mT).masked_fill(torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(), -math.inf))

    assert_same(fxhlo.export(folded, inputs := heads())(*inputs), folded(*inputs))


def test_a_matrix_that_is_returned_stays_whole():
    def attention(q, k, v):
        return (weights := (q @ k.mT).softmax(-1)), weights @ v

    program = fxhlo.export(attention, inputs := heads())
    assert_same(program(*inputs), attention(*inputs))
    assert " while(" not in program.compiled_text(*inputs)


def test_a_bounded_module():
    program = fxhlo.export(causal, heads(), dynamic_shapes=[{2: "n"}] * 3).bounded(n=96)
    assert_same(with_hostile_padding(program)(*(inputs := heads())), causal(*inputs))
    assert not holds_the_whole(program, inputs, 96)
