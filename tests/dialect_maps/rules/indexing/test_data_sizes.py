"""Ops whose results have as many elements as the data says."""

import math

import pytest
import torch

import fxhlo
from support import assert_matches_eager

ROWS = {0: "rows"}


def with_positives(count, rows=4):
    """A matrix with this many positive elements."""
    x = -1 - torch.rand(rows * 3)
    x[torch.randperm(rows * 3)[:count]] *= -1
    return (x.view(rows, 3),)


def measured(program):
    return [slot.name for slot in program.signature.results if slot.role == "size"]


def test_selections_of_some_one_and_no_elements():
    def function(x):
        mask = x > 0
        return mask.nonzero(), x.masked_select(mask), x[mask], x[:, mask[0]], x[mask[:, 0], -1:], torch.where(mask)

    calls = with_positives(5), with_positives(0), with_positives(1, rows=2)
    assert_matches_eager(function, *calls, dynamic_shapes=(ROWS,))


def test_ops_after_a_selection():
    def function(x, weight):
        kept = x[x.amax(1) > 0]
        flat = kept.flatten()
        return (
            x[x > 0].mean(),
            (kept @ weight).softmax(0),
            torch.cat([kept, x]),
            kept[kept[:, 0].argsort()],
            flat.cumsum(0) + flat.cumprod(0) + flat.flip(0),
            flat[::2],
            flat[1:],
            flat.median(),
            torch.arange(kept.shape[0]),
            kept.shape[0] * 2,
        )

    weight = torch.randn(3, 2)
    assert_matches_eager(function, *[(*with_positives(count), weight) for count in (6, 0, 1)])


def test_chained_selections():
    def function(x):
        positive = x[x > 0]
        large = positive[positive > 1.5]
        y = x.clone()
        y[x > 0] = positive * 2
        return large, large.round().unique(), y

    assert_matches_eager(function, *[with_positives(count) for count in (9, 0, 1)])


def test_masks_beside_other_indices():
    def function(x, rows):
        return x[rows, torch.tensor([[0], [-1]])], x[rows, torch.tensor([2, 0])]

    rows = torch.tensor([False, True, False, True])
    assert_matches_eager(function, (torch.randn(4, 3), rows))


def test_unique_in_every_form():
    def function(x):
        extras = {"return_inverse": True, "return_counts": True}
        return (
            torch.unique(x, **extras),
            torch.unique(x.nan_to_num(), dim=0, **extras),
            torch.unique_consecutive(x, **extras),
            torch.unique_consecutive(x, dim=1, return_counts=True),
        )

    x = torch.tensor([[2.0, 2, 1], [0, 0, 5], [2, 2, 1], [0, 0, math.nan]])
    assert_matches_eager(function, (x,), (torch.ones(2, 3),), dynamic_shapes=(ROWS,))


def test_repeats_and_counts():
    def function(x, counts):
        return (
            x.repeat_interleave(counts, 0),
            x.repeat_interleave(counts[:1]),
            counts.bincount(),
            counts.bincount(x[:, 0], minlength=2),
        )

    calls = [(torch.randn(len(counts), 2), torch.tensor(counts)) for counts in ([2, 0, 0, 3, 0], [0, 0])]
    assert_matches_eager(function, *calls, dynamic_shapes=(ROWS, ROWS))


def test_a_size_that_the_program_states_is_not_measured():
    def function(x, counts):
        return x.repeat_interleave(counts, 0, output_size=5), x.repeat_interleave(2, 1)

    program = assert_matches_eager(function, *[(torch.randn(3, 2), torch.tensor(n)) for n in ([1, 0, 4], [0, 5, 0])])
    assert measured(program) == []


def test_a_number_read_from_a_tensor_as_a_size():
    def function(x, length):
        n = length.item()
        torch._check(n >= 0)
        return x[:n], x.new_ones(n, 2), x.split([n, 4 - n]), x.topk(n, 0)[0]

    assert_matches_eager(function, *[(torch.randn(4, 3), torch.tensor(n)) for n in (2, 0, 4)])


def test_an_index_past_the_end_of_a_selection_is_refused():
    program = assert_matches_eager(lambda x: x[x > 0][1], with_positives(3))
    with pytest.raises(fxhlo.InputError, match="count0 = 1"):
        program(*with_positives(1))


def test_measuring_leaves_state_alone():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(()))

        def forward(self, x):
            self.level += 1
            return x[x > self.level]

    assert_matches_eager(Counting(), *[(torch.arange(4.0),)] * 3)
