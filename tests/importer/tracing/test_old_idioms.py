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
        return x[np.argsort(x[:, 0])], np.float64(2) * np.exp(x), np.add(np.float64(2), x), np.isnan(x), joined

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


def test_bytes_as_the_condition_of_where():
    def chosen(x):
        mask = (x > 0).byte()
        return torch.where(mask, x, 2.0), x.where(mask, -x)

    with pytest.warns(UserWarning, match="uint8"):
        assert_matches_eager(chosen, (torch.randn(5),), (torch.randn(5),))


def test_numpys_casts_histograms_and_means_of_lists():
    def scores(x):
        pixels = np.uint8(x.numpy() * 255)
        counts = np.histogram(pixels.flatten(), range(0, 257, 64), density=True)[0]
        return torch.from_numpy(counts), torch.tensor(np.mean([np.corrcoef(a, a * a)[0, 1] for a in x.numpy()]))

    assert_matches_eager(scores, (torch.rand(2, 9),), (torch.rand(2, 9),))


def test_ranges_of_a_dynamic_size(tmp_path):
    def picked(x):
        x = torch.cat([x[at : at + 8] * 2 for at in range(0, len(x), 8)])
        x[range(len(x)), 0] = 1
        return x[np.arange(x.shape[0]), x.argmax(1)], x[range(len(x) - 1, 0, -2)]

    assert_one_module_serves(picked, [(torch.randn(n, 3),) for n in (5, 7, 4)], tmp_path, dynamic_shapes=[{0: "n"}])


def test_the_data_of_packed_sequences_alone():
    def packed(x, lengths):
        return nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False).data.sum(1)

    assert_matches_eager(packed, *[(torch.randn(4, 2, 3), torch.tensor(each)) for each in ([2, 4], [3, 1])])


def test_sums_of_a_sparse_matrix():
    def degrees(edges, weights):
        matrix = torch.sparse_coo_tensor(edges, weights, (3, 4))
        return *(torch.sparse.sum(matrix, axis).to_dense() for axis in (0, -1)), torch.sparse.sum(matrix)

    assert_matches_eager(degrees, (torch.randint(3, (2, 7)), torch.randn(7)))


def test_lazy_layers_get_their_weights_and_nothing_else():
    model, x = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2)), torch.randn(4, 5)
    program = fxhlo.export(model, (x,))
    assert model[1].num_batches_tracked == 0
    torch.testing.assert_close(program(x), model(x))


class Carried(nn.LSTM):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        return super().forward(x.view(len(x), 1, 3))[0]


def test_our_own_tracer_keeps_the_length_of_a_recurrent_layer(tmp_path):
    assert_one_module_serves(Carried(), [(torch.randn(n, 3),) for n in (5, 7)], tmp_path, dynamic_shapes=[{0: "n"}])


def test_an_element_of_an_array_is_a_copy():
    def swapped(x):
        a = x.clone().numpy()
        a[0], a[1] = a[1], a[0]
        total = a[2]
        total += 5
        return torch.from_numpy(a * total)

    assert_matches_eager(swapped, (torch.randn(3),))


def test_a_view_that_fails_is_caught():
    def flat(x):
        with torch.profiler.record_function("flat"):
            try:
                return x.T.view(-1)
            except RuntimeError:
                return x.T.reshape(-1) * 2

    assert_matches_eager(flat, (torch.randn(2, 3),))


def test_a_callback_for_each_element_is_refused():
    with pytest.raises(fxhlo.UnsupportedError, match="apply_ calls Python on each element"):
        fxhlo.export(lambda x: x.clone().apply_(abs), (torch.randn(3),))


def test_a_dynamic_shape_for_each_of_several_starred_inputs(tmp_path):
    calls = [(torch.randn(n, 2), torch.randn(n, 2)) for n in (4, 3)]
    assert_one_module_serves(lambda *inputs: sum(inputs), calls, tmp_path, dynamic_shapes=[{0: "n"}] * 2)


def test_noise_of_a_dynamic_size_with_no_generator():
    program = fxhlo.export(
        lambda x: torch.randn(x.shape, generator=None), (torch.ones(4),), dynamic_shapes=[{0: "n"}]
    ).with_weights({})
    assert program(torch.ones(7)).unique().shape == (7,)
