"""Random ops: their state, their independence, and their distributions. The seed is fixed, so none of this is flaky."""

import collections

import jax
import numpy as np
import pytest
import torch
from jax.extend.random import threefry_2x32
from scipy import stats
from torch import nn
from torch._higher_order_ops import map as map_rows

import fxhlo
from fxhlo_maps import hlo

N = 20_000
UNLIKELY = 1e-4
WEIGHTS = torch.tensor([0.0, 1.0, 2.0, 0.0, 5.0])


@pytest.fixture(scope="module")
def drawn():
    def model(x, weights):
        return dict(
            rand=torch.rand(N),
            rand_again=torch.rand_like(x),
            rand64=torch.rand(N, dtype=torch.float64),
            rand16=torch.rand(N, dtype=torch.bfloat16),
            uniform=torch.empty(N).uniform_(-2, 3),
            randn=torch.randn(N),
            normal=torch.normal(x + 1, 3.0),
            exponential=torch.empty(N).exponential_(2),
            randint=torch.randint(-3, 4, (N,)),
            huge=torch.randint(2**62, (N,)),
            bernoulli=torch.bernoulli(x + 0.2),
            dropout=nn.functional.dropout(x + 1, 0.25),
            permutation=torch.randperm(N),
            replaced=torch.multinomial(weights, N, replacement=True),
            gamma=torch._standard_gamma(x + 2.5),
            small_gamma=torch._standard_gamma(x + 0.3),
            dirichlet=torch._sample_dirichlet(torch.stack([x + 0.5, x + 3], 1))[:, 0],
            rrelu=nn.functional.rrelu(x - 2, 0.25, 0.75, training=True),
            poisson=torch.poisson(torch.stack([x + 0.7, x + 40, x])),
            binomial=torch.binomial(torch.stack([x + 3, x + 500]), torch.stack([x + 0.3, x + 0.9])),
            unreplaced=torch.multinomial(weights.expand(N, -1), 2),
        )

    torch.manual_seed(0)
    args = torch.zeros(N), WEIGHTS
    return fxhlo.export(model, args)(*args)


@pytest.mark.parametrize(
    ("name", "law"),
    [
        ("rand", stats.uniform()),
        ("rand64", stats.uniform()),
        ("uniform", stats.uniform(-2, 5)),
        ("huge", stats.uniform(0, 2.0**62)),
        ("randn", stats.norm()),
        ("normal", stats.norm(1, 3)),
        ("exponential", stats.expon(scale=0.5)),
        ("gamma", stats.gamma(2.5)),
        ("small_gamma", stats.gamma(0.3)),
        ("dirichlet", stats.beta(0.5, 3)),
        ("rrelu", stats.uniform(-1.5, 1)),
    ],
)
def test_continuous_distributions(drawn, name, law):
    assert stats.kstest(drawn[name].double().numpy(), law.cdf).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("name", "chances"),
    [
        ("randint", dict.fromkeys(range(-3, 4), 1 / 7)),
        ("rand16", {step / 256: 1 / 256 for step in range(256)}),
        ("bernoulli", {0: 0.8, 1: 0.2}),
        ("dropout", {0: 0.25, float(np.float32(4 / 3)): 0.75}),
        ("replaced", {1: 1 / 8, 2: 2 / 8, 4: 5 / 8}),
        (
            "unreplaced",
            {
                (a, b): a_w / 8 * b_w / (8 - a_w)
                for a, a_w in ((1, 1), (2, 2), (4, 5))
                for b, b_w in ((1, 1), (2, 2), (4, 5))
                if a != b
            },
        ),
    ],
)
def test_discrete_distributions(drawn, name, chances):
    counts = collections.Counter(tuple(each) if isinstance(each, list) else each for each in drawn[name].tolist())
    assert counts.keys() == chances.keys()
    assert stats.chisquare([counts[key] for key in chances], [N * p for p in chances.values()]).pvalue > UNLIKELY


def test_counts(drawn):
    *poisson, without_rate = drawn["poisson"]
    assert not without_rate.any()
    laws = stats.poisson(0.7), stats.poisson(40), stats.binom(3, 0.3), stats.binom(500, 0.9)
    for counts, law in zip([*poisson, *drawn["binomial"]], laws, strict=True):
        # Spread evenly over its own step of the distribution function, a count is uniform.
        spread = law.cdf(counts.numpy()) - torch.rand(N).numpy() * law.pmf(counts.numpy())
        assert stats.kstest(spread, "uniform").pvalue > UNLIKELY


def test_draws_are_independent(drawn):
    assert drawn["permutation"].sort().values.equal(torch.arange(N))
    pairs = (
        (drawn["rand"], drawn["rand_again"]),
        (drawn["rand"][1:], drawn["rand"][:-1]),
        (drawn["permutation"], torch.arange(N)),
    )
    assert all(stats.pearsonr(a.double().numpy(), b.double().numpy()).pvalue > UNLIKELY for a, b in pairs)


def test_seed_and_state():
    def build(seed):
        torch.manual_seed(seed)
        return fxhlo.export(lambda x: torch.rand_like(x), (x,), dynamic_shapes=({0: "n"},))

    x = torch.zeros(8)
    program = build(5)
    first, second = program(x), program(x)
    assert not first.equal(second)
    assert build(5)(x).equal(first)
    assert [slot.role for slot in program.signature.arguments] == ["random_state", "input"]
    assert program.signature.results[1].replaces == "random_state"
    program.reset()
    assert program(torch.zeros(11))[:8].equal(first)
    program.reset(seed=6)
    assert not program(x).equal(first)


def test_each_iteration_of_a_loop_draws_afresh():
    x = torch.zeros(3, 4)
    program = fxhlo.export(lambda x: map_rows(lambda row: row + torch.rand(4), x), (x,))
    assert torch.cat([program(x), program(x)]).unique().numel() == 24


def test_the_generator_is_threefry():
    def rule(words):
        key_low, key_high, left, right = (hlo.select_index(words, 0, index) for index in range(4))
        return hlo.stack([key_low, key_high, *hlo.threefry((key_low, key_high), left, right)], 0)

    words = np.array([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3], "u4")
    program = fxhlo.export(torch.clone, (torch.from_numpy(words),), rules={torch.ops.aten.clone: rule})
    assert program(torch.from_numpy(words))[2:].tolist() == jax.device_get(threefry_2x32(words[:2], words[2:])).tolist()


@pytest.mark.parametrize(("train", "kept"), [(None, {0, 2}), (True, {0, 2}), (False, {1})])
def test_native_dropout_trains_unless_told_not_to(train, kept):
    x = torch.ones(100)
    result, mask = fxhlo.export(lambda x: torch.native_dropout(x, 0.5, train), (x,))(x)
    assert set(result.tolist()) == kept
    assert torch.equal(mask, result != 0)


def test_dropout_outside_training_has_no_random_state():
    assert len(fxhlo.export(nn.Dropout(0.5).eval(), (torch.ones(2),)).signature.arguments) == 1
