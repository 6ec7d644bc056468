"""Distributions whose samples are proposed and tested, in a loop that runs until every element has one."""

import math
from collections.abc import Callable

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.numerics.matrices import anywhere
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.random.distributions import randn

aten = torch.ops.aten


def _uniform(like: Value) -> Value:
    """Never 0."""
    return 1 - hlo.random_uniform(like.shape, torch.float64)


def _until_accepted(like: Value, propose: Callable[[], tuple[Value, Value]]) -> Value:
    """`propose` gives candidates, and which of them are rejected."""

    def attempt(_: Value, samples: Value, missing: Value) -> list[Value]:
        candidates, rejected = propose()
        return [hlo.select(missing, candidates, samples), missing & rejected]

    start = [like, hlo.full(like.shape, True, torch.bool)]
    return hlo.counted_loop(lambda _, __, missing: anywhere(missing), attempt, start)[0]


def _gamma(shape: Value) -> Value:
    """For shapes of 1 and more, as in Marsaglia and Tsang, "A simple method for generating gamma variables" (2000)."""
    mode = shape - 1 / 3

    def propose() -> tuple[Value, Value]:
        normal = randn(None, out=TensorType(shape.shape, shape.dtype))
        root = 1 + normal / hlo.sqrt(9 * mode)
        cube = root * root * root
        bound = normal * normal / 2 + mode * (1 - cube + hlo.log(cube))
        return mode * cube, (root <= 0) | (hlo.log(_uniform(shape)) > bound)

    return _until_accepted(shape, propose)


@rule(aten._standard_gamma)
def gamma(x: Value) -> Value:
    shape = x.to(torch.float64)
    small = shape < 1
    sample = _gamma(hlo.select(small, shape + 1, shape)) * hlo.select(small, hlo.power(_uniform(x), 1 / shape), 1)
    return hlo.maximum(sample.to(x.dtype), torch.finfo(x.dtype).tiny)


def _binomial(count: Value, chance: Value) -> Value:
    """The median of the trials' uniform numbers follows a beta distribution, and settles half of them each round."""

    def halve(_: Value, successes: Value, left: Value, chance: Value) -> list[Value]:
        rank = hlo.floor(left / 2) + 1
        below, above = _gamma(rank), _gamma(hlo.maximum(left + 1 - rank, 1))
        median = below / (below + above)
        succeeds = (median < chance) & (left > 0)
        return [
            hlo.select(succeeds, successes + rank, successes),
            hlo.select(succeeds, left - rank, rank - 1),
            hlo.select(succeeds, (chance - median) / (1 - median), chance / median),
        ]

    start = [hlo.full_like(count, 0), hlo.select(count < math.inf, hlo.maximum(hlo.floor(count), 0), 0), chance]
    return hlo.counted_loop(lambda _, __, left, ___: anywhere(left > 0), halve, start)[0]


@rule(aten.binomial)
def binomial(count: Value, chance: Value) -> Value:
    return _binomial(*hlo.broadcast_together(count.to(torch.float64), chance.to(torch.float64))).to(count.dtype)


@rule(aten.poisson)
def poisson(x: Value) -> Value:
    """Counts arrivals, many at a time: the wait for several is a gamma variable. Of the last lot, some are in time."""
    hlo.check(lambda: x >= 0, "a Poisson rate must not be negative")

    def wait(_: Value, arrived: Value, time: Value, late: Value, share: Value) -> list[Value]:
        lot = hlo.maximum(hlo.ceil(time), 1)
        taken = _gamma(lot)
        in_time, ends = taken < time, (taken >= time) & (time > 0)
        return [
            hlo.select(in_time, arrived + lot, arrived),
            hlo.select(in_time, time - taken, 0),
            hlo.select(ends, lot - 1, late),
            hlo.select(ends, time / taken, share),
        ]

    rate = x.to(torch.float64)
    zeros = hlo.full_like(rate, 0)
    start = [zeros, hlo.select(rate < math.inf, rate, 0), zeros, zeros]
    arrived, _, late, share = hlo.counted_loop(lambda _, __, time, *rest: anywhere(time > 0), wait, start)
    return (arrived + _binomial(late, share)).to(x.dtype)
