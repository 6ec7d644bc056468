"""Order, search, histograms and running results."""

import math

import pytest
import torch

from support import assert_matches_eager

NAN, INF = math.nan, math.inf
AWKWARD = torch.tensor([[0.0, NAN, -0.0, INF, -NAN, 0.0, -INF, 2.0], [3.0, 1.0, 3.0, -0.0, 1.0, 0.0, 1.0, 3.0]])
LENGTH = {1: "length"}


def test_sort_is_stable_with_nan_last_and_zeros_equal():
    def function(x):
        ascending, descending = x.sort(), x.sort(stable=True, descending=True)
        return *ascending, *descending, ascending[0].signbit(), x.argsort(0), (x > 0).sort()[1], x.topk(3)[0]

    program = assert_matches_eager(function, (AWKWARD,), (AWKWARD[:, :5],), dynamic_shapes=(LENGTH,))
    assert program(AWKWARD)[1][0].tolist() == [6, 0, 2, 5, 7, 3, 1, 4]


def test_order_statistics():
    def function(x):
        return (
            *x.median(1),
            *x.nanmedian(1, keepdim=True),
            x.median(),
            x.nanmedian(),
            x[:0].median(),
            x.kthvalue(2)[0],
            *x.nan_to_num().mode(),
            *x[0, 0].median(0),
        )

    assert_matches_eager(function, (AWKWARD,), (AWKWARD[:, 2:7],), dynamic_shapes=(LENGTH,))


def test_quantiles():
    def function(x, q):
        modes = ("linear", "lower", "higher", "midpoint", "nearest")
        return [x.nanquantile(q, 1, interpolation=mode) for mode in modes], x.quantile(q, 1, True), x.nanquantile(0.3)

    x, q = torch.randn(3, 8), torch.tensor([0, 0.125, 0.5, 0.9, 1])
    x[0, 2], x[1] = NAN, NAN
    assert_matches_eager(function, (x, q), (x[:, :5], q), dynamic_shapes=(LENGTH, None))


def test_search_agrees_on_ties_nan_and_disorder():
    def function(x, ordered):
        return (
            torch.searchsorted(ordered, x),
            torch.searchsorted(ordered, x, side="right", out_int32=True),
            torch.searchsorted(x, x),
            torch.searchsorted(x, ordered, sorter=x.argsort()),
            torch.bucketize(x, ordered[1], right=True),
            torch.bucketize(0.5, ordered[1].long()),
            torch.isin(x, ordered[0]),
            torch.isin(x, x[1, :2], invert=True),
        )

    calls = [(x, x.sort()[0]) for x in (AWKWARD, AWKWARD[:, :5])]
    assert_matches_eager(function, *calls, dynamic_shapes=(LENGTH, LENGTH))


def test_values_on_the_edge_of_a_bin():
    def function(x):
        return (
            [x.histc(bins, 0, bins) for bins in (41, 47, 55, 61)],
            x.histc(60, 0, 59),
            x.histc(7),
            x[:1].histc(4),
        )

    assert_matches_eager(function, (torch.arange(64.0),), (torch.arange(-3.0, 30),), dynamic_shapes=({0: "n"},))


@pytest.mark.parametrize("shapes", [None, (LENGTH,)])
def test_running_results(shapes):
    def function(x):
        return *x.cummax(1), *x.cummin(1), x.cumprod(1), x.logcumsumexp(1), x.cumsum(1), (x > 0).cumprod(1)

    extreme = torch.tensor([[0, 1e30, 1e30, 1e30, 2, 2, 2, 2], [-INF, -INF, -300, 400, 400, INF, INF, 1]])
    calls = [(AWKWARD,), (extreme,)] + [(AWKWARD[:, :3],)] * bool(shapes)
    assert_matches_eager(function, *calls, dynamic_shapes=shapes)


@pytest.mark.parametrize("k", [0, 1])
def test_topk_of_a_single_number_is_that_number(k):
    assert_matches_eager(lambda x: tuple(x.topk(k)), (torch.tensor(3.0),))
