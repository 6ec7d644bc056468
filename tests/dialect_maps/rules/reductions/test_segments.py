import math

import torch

from edges import assert_all_match

REDUCTIONS = [(reduce, initial) for reduce in ("sum", "mean", "prod", "max", "min") for initial in (None, 2)]


def test_segments_with_ties_zeros_and_no_elements():
    def reduced(x, lengths, reduce, initial):
        result = torch.segment_reduce(x, reduce, lengths=lengths, axis=1, unsafe=True, initial=initial)
        grad = torch.arange(result.numel(), dtype=x.dtype).view_as(result) - 5
        backward = torch.ops.aten._segment_reduce_backward
        return result, backward(grad, result, x, reduce, lengths=lengths, axis=1, initial=initial)

    x = torch.randint(-1, 3, (2, 7, 3)).float()
    x[1, 4, 0] = math.nan
    functions = {f"{how}": lambda x, lengths, how=how: reduced(x, lengths, *how) for how in REDUCTIONS}
    assert_all_match(functions, x, torch.tensor([[3, 0, 4], [0, 6, 1]]), signed_zeros=False)


def test_offsets_may_leave_elements_out():
    functions = {"sum": lambda x, offsets: torch.segment_reduce(x, "sum", offsets=offsets)}
    assert_all_match(functions, torch.arange(8.0), torch.tensor([2, 3, 3, 6]))
