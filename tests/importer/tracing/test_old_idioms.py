"""Habits of older code: the constructors of typed tensors, NumPy's scalars, and `math`."""

import math
import pdb
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fxhlo
from support import assert_matches_eager, assert_one_module_serves
from training_support import Loss, assert_gradients_match

CALLS = [(torch.randn(4, 3, generator=torch.Generator().manual_seed(seed)),) for seed in range(3)]


def typed_tensors(x):
    best = [row.argmax().item() for row in x]
    return torch.LongTensor([best, best[::-1]]), torch.FloatTensor(x.numpy() * 2), torch.Tensor([x[0, 0], 1])


def lists_of_numbers(x):
    numbers = (x > 0).sum(1).tolist()
    return torch.tensor(numbers), torch.as_tensor([numbers[0], 0.5]), x.new_tensor(numbers)


def numpys_scalars(x):
    share, x = np.sum(x.numpy() > 0) / 12, x.clone()
    x[x < 0] = share
    return share * x / (1 + share) + np.percentile(x.numpy(), 30), x[np.argsort(x[:, 0].numpy(), kind="stable")]


def functions_of_numbers(x):
    total = x.abs().sum().item()
    return x * np.exp(-total) + math.log(total, 2) + math.pow(total, 0.3) + round(total, 2) + np.isnan(total)


def in_a_comprehension(x):
    return torch.stack([row[: int(count)].sum() for row, count in zip(x, (x > 0).sum(1))])


def squeezed_in_place(x):
    best, where = x.max(0, keepdim=True)
    best.squeeze_(0)
    return best if x.sum() > 0 else where.float()[0]


def masks_of_bytes(x):
    y = x.clone()
    y[(x < 0).byte()] = x[x < 0] * 2
    return y[(x.sum(1) > 0).byte(), :]


def an_array_filled_from_data(x):
    weights = np.zeros(x.shape, np.float32)
    weights[x.numpy() > 0] = 3
    weights[0] += x.numpy()[1]
    return x * torch.from_numpy(weights)


def sparse_matrices(x):
    fixed = torch.sparse.FloatTensor(torch.LongTensor([[0, 1], [1, 3]]), x[0, :2], torch.Size([4, 4]))
    return torch.spmm(fixed, x) + torch.spmm((x @ x.T).relu().to_sparse(), x)


IDIOMS = [typed_tensors, lists_of_numbers, numpys_scalars, functions_of_numbers, in_a_comprehension, squeezed_in_place]
IDIOMS += [masks_of_bytes, an_array_filled_from_data, sparse_matrices]


@pytest.mark.filterwarnings("ignore:indexing with dtype", "ignore:.*[Ss]parse")
@pytest.mark.parametrize("function", [*IDIOMS, lambda x: torch.tensor(np.array(x) * 2)])
def test_one_module_serves(function, tmp_path):
    assert_one_module_serves(function, CALLS, tmp_path)


def test_an_error_of_math_is_a_check():
    def logarithm(x):
        return x * math.log(x.sum().item())

    with pytest.raises(fxhlo.InputError, match=r"math\.log"):
        fxhlo.export(logarithm, (torch.ones(2),))(-torch.ones(2))


@pytest.mark.parametrize("stop", [lambda: sys.exit(1), lambda: exit(), lambda: pdb.set_trace()])
def test_a_path_that_stops_the_process_is_a_check(stop):
    def guarded(x):
        if x.isnan().any():
            stop()
        return x + 1

    program = fxhlo.export(guarded, (torch.ones(2),))
    assert program(torch.zeros(2)).tolist() == [1, 1]
    with pytest.raises(fxhlo.InputError, match="SystemExit"):
        program(torch.full((2,), torch.nan))


def test_squeezing_a_count_of_one():
    calls = [(torch.tensor(values),) for values in ([1.0, 2, 0], [0.0, 2, 0])]
    assert_matches_eager(lambda x: x[x.nonzero().squeeze()], *calls)


def test_a_loop_over_a_batch_that_two_inputs_share():
    def rows(x, y):
        return torch.stack([(x + y)[i] * i for i in range(x.shape[0])])

    with pytest.warns(UserWarning, match="as a Python number"):
        assert_matches_eager(
            rows, (torch.rand(3), torch.rand(3)), (torch.rand(2), torch.rand(2)), dynamic_shapes=({0: "n"},) * 2
        )


def test_gradients_trace_again():
    def halvings(x, w):
        steps = [x * w]
        while steps[-1].abs().max() > 1:
            steps.append(steps[-1] / 2)
        return torch.stack(steps).sum()

    assert_gradients_match(Loss(halvings, w=torch.ones(3)), *((CALLS[0][0] * scale,) for scale in (1, 9)))


def test_reentrant_checkpoints():
    class Checkpointed(nn.BatchNorm1d):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x * self.weight, use_reentrant=True).sin().sum()

    assert_gradients_match(Checkpointed(3), *CALLS, tolerances={"rtol": 1e-4, "atol": 1e-4})


def test_a_traced_numpy_scalar_makes_a_float64_tensor():
    def model(x):
        root = np.sqrt(x.abs().sum().item())
        return torch.tensor(root), torch.tensor([1 / root + 1]), torch.tensor(float(root)), x * root

    assert_matches_eager(model, (torch.randn(3),), (torch.randn(3),), rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore:__array")
def test_numpy_takes_tensors():
    def ranked(x):
        joined = torch.from_numpy(np.concatenate([x, x]))
        return x[np.argsort(x[:, 0])], np.float64(2) * np.exp(x), np.isnan(x), joined

    assert_matches_eager(ranked, (torch.randn(5, 3),), (torch.randn(5, 3),))


class DelayLine(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = self.before_last = None

    def forward(self, x):
        echo = 0 if self.before_last is None else self.before_last
        self.before_last, self.last = self.last, x * 2
        return x + echo


def test_state_that_only_the_second_call_sets(tmp_path):
    assert_one_module_serves(DelayLine(), [(torch.randn(3),) for _ in range(5)], tmp_path)
