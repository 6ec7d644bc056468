import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_eager


def bags(table, ids, offsets):
    every = [{}, {"padding_idx": 1}, {"padding_idx": -1}, {"include_last_offset": True}]
    weighted = F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=ids / 2)
    return weighted, [
        F.embedding_bag(ids, table, offsets, mode=m, **each) for m in ("sum", "mean", "max") for each in every
    ]


def test_empty_bags_padding_nan_and_ids_past_the_last_offset():
    table = -torch.rand(5, 3)
    table[4, 0], table[2, 1] = torch.nan, -torch.inf
    calls = [([1, 4, 0, 0, 4, 1, 2], [0, 1, 1, 3, 5]), ([2, 1, 3, 3], [0, 2, 4])]
    calls = [(table, torch.tensor(ids), torch.tensor(offsets)) for ids, offsets in calls]
    assert_matches_eager(bags, *calls, dynamic_shapes=(None, {0: "ids"}, {0: "bags"}))


@pytest.mark.parametrize("order", [1.0, 2.0, torch.inf])
def test_max_norm_rewrites_the_rows_that_are_read(order):
    def model(table, ids):
        return F.embedding(ids, table, max_norm=1.0, norm_type=order)

    assert_matches_eager(model, (torch.randn(5, 3), torch.tensor([[0, 3], [3, 1]])))


@pytest.mark.parametrize("kernel", [torch.embedding_bag, torch._embedding_bag])
@pytest.mark.parametrize(("mode", "sizes"), [(0, [0, 0]), (1, [2, 3]), (2, [2, 3])])
def test_the_sizes_of_bags_are_reported_except_for_sums(kernel, mode, sizes):
    call = torch.randn(5, 3), torch.tensor([1, 4, 0, 0, 2]), torch.tensor([0, 2])
    program = assert_matches_eager(lambda *inputs: kernel(*inputs, False, mode)[2:], call)
    assert program(*call)[0].tolist() == sizes
