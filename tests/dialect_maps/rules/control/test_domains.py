"""A call raises for just the data that eager raises for."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, ones, tensor, zeros
from torch.fx.experimental.proxy_tensor import make_fx

import fxhlo
from support import assert_matches_eager

aten = torch.ops.aten
NAN, INF = math.nan, math.inf
X, TABLE = torch.arange(3.0), ones(4, 2)


def bags(**options):
    return lambda ids: F.embedding_bag(ids[:3], TABLE, ids[3:], **options)


def filled(n, number):
    return torch.eye(n).masked_fill(torch.eye(n).flip(0).bool(), number).tolist()


# A function of one tensor, the data that eager takes, and the data that it refuses.
CASES = {
    "index": (lambda i: X[i], [[-3], [2]], [[-4], [3]]),
    "index_select": (lambda i: X.index_select(0, i), [[2]], [[-1], [3]]),
    "gather": (lambda i: X.gather(0, i), [[2]], [[-1], [3]]),
    "scatter": (lambda i: X.scatter(0, i, 1), [[2]], [[-1], [3]]),
    "index_add": (lambda i: X.index_add(0, i, X[:1]), [[2]], [[-1], [3]]),
    "index_fill": (lambda i: X.index_fill(0, i, 1), [[-3]], [[-4], [3]]),
    "no_element_indexed": (lambda i: (zeros(3, 0)[i], zeros(3, 0).index_copy(0, i, zeros(1, 0))), [[0], [7]], []),
    "index_beside_a_mask": (lambda i: TABLE.index_put((i[:4] > 0, i[4:]), X[0]), [[0, 0, 0, 0, 7]], [[1, 0, 0, 0, 7]]),
    "masked_index": (lambda i: aten._unsafe_masked_index(X, i < 3, [i], 0), [[1], [7]], []),
    "one_hot": (lambda i: F.one_hot(i, 3), [[2]], [[-1], [3]]),
    "labels": (lambda i: F.cross_entropy(TABLE, i, label_smoothing=0.1), [[0, 1, -100, 1]], [[0, 1, -1, 1]]),
    "bce_input": (lambda p: F.binary_cross_entropy(p, ones(2)), [[0.0, 1.0]], [[0.0, 1.1], [NAN, 0.0]]),
    "bce_target": (lambda p: F.binary_cross_entropy(ones(1) / 2, p), [[1.0]], [[-0.1]]),
    "bernoulli": (torch.bernoulli, [[0.0, 1.0]], [[0.0, 1.1], [NAN, 0.0]]),
    "normal": (lambda deviation: torch.normal(0.0, deviation), [[0.0]], [[-1.0], [NAN]]),
    "randint": (lambda high: torch.randint_like(X, high), [1], [0]),
    "multinomial": (lambda p: p.multinomial(2), [[1.0, 0.0], [3e38, 3e38]], [[0.0, 0.0], [2.0, -1.0], [INF, 1.0]]),
    "bincount": (torch.bincount, [[0, 2]], [[-1, 2]]),
    "sorter": (lambda order: torch.searchsorted(X, X, sorter=order), [[0, 1, 2]], [[0, 1, -1]]),
    "unpool": (lambda i: F.max_unpool1d(ones(1, 2), i, 2), [[[0, 3]]], [[[0, 4]], [[-1, 3]]]),
    "power": (lambda n: (n**n, 2**n), [[2], [-1]], []),
    "power_to_a_number": (lambda n: n ** n.item(), [2], [-1]),
    "no_dividend": (lambda n: zeros(0).long() // n, [[1], [0]], []),
    "bags": (bags(), [[0, 1, 2, 0, 3, 3]], [[0, 1, 4, 0, 1, 2], [0, 1, 2, 1, 1, 2]]),
    "ids_past_the_last_bag": (bags(include_last_offset=True), [[0, 1, 9, 0, 2]], [[0, 1, 9, 0, 3]]),
    "segments": (lambda n: torch.segment_reduce(X, "sum", lengths=n), [[3, 0]], [[1, 1], [4, -1]]),
    "zero_points": (lambda z: torch.fake_quantize_per_channel_affine(X[:1], ones(1), z.int(), 0, 0, 9), [[9]], [[10]]),
    "fill": (lambda fill: X.half().masked_fill(X > 0, fill), [-INF, 65504.0], [-1e9]),
    "fill_of_bytes": (lambda fill: torch.full([2], fill.item(), dtype=torch.uint8), [255, -1], [256]),
    "istft": (lambda w: torch.istft(ones(3, 2).cfloat(), 4, 2, window=w, center=False), [[1.0] * 4], [[0.0, 1, 1, 1]]),
    "eigh_by_formula": (linalg.eigvalsh, [filled(2, 0.5), filled(2, NAN)], []),
    "eigh_by_iteration": (linalg.eigvalsh, [filled(3, 0.5)], [filled(3, NAN)]),
}


def assert_raises_as_eager(program, function, taken, refused):
    for data in taken:
        function(tensor(data))
        program(tensor(data))
    for data in refused:
        with pytest.raises((IndexError, RuntimeError)):
            function(tensor(data))
        with pytest.raises(fxhlo.InputError):
            program(tensor(data))


@pytest.mark.parametrize("name", CASES)
def test_a_call_raises_where_eager_does(name):
    function, taken, refused = CASES[name]
    assert_raises_as_eager(fxhlo.export(lambda x: function(x), (tensor(taken[0]),)), function, taken, refused)


def test_nothing_is_checked_for_a_batch_that_turns_out_empty():
    def model(x, index, divisor):
        return x[:, index], x // divisor

    calls = [(ones(n, 2).long(), tensor([index]), tensor(divisor)) for n, index, divisor in [(3, 1, 2), (0, 5, 0)]]
    program = assert_matches_eager(model, *calls, dynamic_shapes=({0: "batch"}, None, None))
    with pytest.raises(fxhlo.InputError, match="out of range"):
        program(calls[0][0], tensor([5]), tensor(1))


@pytest.mark.parametrize("driver", ["gels", "gelsd"])
def test_only_the_driver_that_needs_full_rank_raises_without_it(driver):
    def solve(a):
        return linalg.lstsq(a, ones(3, 1), driver=driver).solution

    full, deficient = [[1.0, 0], [2, 1], [3, 0]], [[1.0, 0], [2, 0], [3, 0]]
    program = fxhlo.import_graph(make_fx(solve)(tensor(full)), (tensor(full),))
    assert_raises_as_eager(program, solve, *(([full], [deficient]) if driver == "gels" else ([full, deficient], [])))


def test_numbers_that_are_known_to_be_valid_are_not_checked():
    def model(n, x):
        return n // 3, n % 2, F.dropout(x), torch.normal(x, 2.0), x.masked_fill(x > 0, 1), torch.randint(4, [2])

    assert "fxhlo.checks = []" in fxhlo.export(model, (tensor([1]), X), checks=True).text()
