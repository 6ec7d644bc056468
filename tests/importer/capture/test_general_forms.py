"""Ops that torch's own code ties to the example's sizes. One module holds for all."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import fxhlo
from support import assert_matches_eager, assert_same, first_trace
from training_support import Loss, eager_gradients

WINDOW = torch.hann_window(16)


def resynthesised(x, length):
    return torch.istft(torch.stft(x, 16, 4, window=WINDOW, return_complex=True), 16, 4, window=WINDOW, length=length)


def losses(x):
    x = x if x.sum() > 0 else -x
    return functional.cross_entropy(x, x.argmin(1), reduction="none")


def distances(x):
    few, many = 9 + torch.eye(2), 9 + torch.eye(30, 2)
    return torch.cdist(x, few), torch.cdist(x, many), torch.cdist(x[x[:, 0] > -1][None] + 9, x)


def in_windows(x):
    padded = functional.pad(x.T, (0, -x.shape[0] % 4))
    cropped = padded.view(2, -1, 4).softmax(2).flatten(1)[:, : x.shape[0]]
    return cropped.contiguous(), cropped.reshape(-1), cropped + 1


def top_third(x):
    return x.topk(max(1, int(x.shape[0] * 0.3)), 0).values


def windows(x):
    return torch.hann_window(x.shape[0]), torch.hamming_window(x.shape[0], periodic=False, dtype=torch.float64)


# Each has the sizes of the first axis that it is called with.
FORMS = {
    "istft to the input's length": (lambda x: resynthesised(x.T, x.shape[0]), (64, 41)),
    "istft to a length that may be beyond the frames": (lambda x: resynthesised(x.T, 52), (64, 41)),
    "kron": (lambda x: (torch.kron(x, x[0]), x.kron(x)), (3, 2, 1)),
    "roll": (lambda x: (x.roll(1, 0), x.roll(-7), x[x > 0.5].roll(2, 0)), (3, 1, 0)),
    "unique": (lambda x: x.round().unique(return_inverse=True, return_counts=True), (3, 1, 0)),
    "gather": (lambda x: (x.gather(0, x.argsort(0)), x.gather(1, x.argsort(1))), (3, 1, 0)),
    "pad_sequence": (lambda x: torch.nn.utils.rnn.pad_sequence([x, x[x[:, 0] > 0], x[:1]], True, 7, "left"), (3, 5)),
    "cdist": (distances, (30, 3, 60, 1)),
    "a view whose axes the example's sizes line up with": (lambda x: x.view(2, -1).sum(0), (2, 3, 4)),
    "padding to whole windows, and cropping": (in_windows, (8, 9, 3, 1)),
    "the same from an example that needs padding": (in_windows, (9, 8, 4)),
    "a share of a size": (top_third, (9, 4, 20, 2)),
    "tensor_split": (lambda x: (x.tensor_split(3), torch.tensor_split(x, 2, dim=0)), (6, 7, 11, 2)),
    "linspace": (lambda x: torch.linspace(-1, 2.5, x.shape[0]) * x.T, (6, 7, 1)),
    "windows": (windows, (6, 7, 1)),
    "frequencies": (lambda x: (torch.fft.fftfreq(x.shape[0]), torch.fft.rfftfreq(x.shape[0], d=0.1)), (6, 7, 1)),
    "cross_entropy": (losses, (3, 5)),
}


@pytest.mark.filterwarnings("ignore:The length of signal")
@pytest.mark.parametrize("name", FORMS)
def test_every_size(name):
    function, sizes = FORMS[name]
    program = first_trace(fxhlo.export(function, (torch.randn(sizes[0], 2),), dynamic_shapes=({0: "n"},)))
    for x in (torch.randn(size, 2) for size in sizes):
        assert_same(program(x), function(x), rtol=1e-4, atol=1e-4)


def test_three_rows_for_one_item():
    def rows(x):
        return x.view(-1, 3).sum(1) / (2 if x.shape[0] > 3 and x.dim() > 1 else 1)

    shapes = ({0: 3 * Dim("n", min=1)},)
    program = first_trace(fxhlo.export(lambda x: x.view(-1, 3).sum(1), (torch.ones(6),), dynamic_shapes=shapes))
    assert program(torch.ones(3)).tolist() == [3]
    assert fxhlo.export(rows, (torch.ones(6, 1),), dynamic_shapes=shapes)(torch.ones(3, 1)).tolist() == [3]


def test_a_mask_larger_than_its_input():
    class Select(torch.nn.Module):
        def forward(self, x, mask):
            return torch.masked_select(x, mask)

    args = torch.randn(4, 1, 4), torch.rand(4, 4) > 0.1
    for program in (fxhlo.export(Select(), args), fxhlo.import_program(torch.export.export(Select(), args))):
        assert_same(first_trace(program)(*args), Select()(*args))


def statistics(x):
    weights, counts = x[:, 0].abs(), torch.arange(x.shape[0])
    weighted = x.T.cov(aweights=weights), torch.cov(x.T, fweights=counts, aweights=weights, correction=2)
    return *weighted, x[:, 0].cov(correction=0), x.T.corrcoef(), torch.corrcoef(torch.complex(x, x.sin()).T)


def test_covariances():
    program = first_trace(fxhlo.export(statistics, (torch.randn(8, 3),), dynamic_shapes=[{0: "n"}]))
    assert_same(program(x := torch.randn(11, 3)), statistics(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("driver", "a", "b"), [(None, (5, 3), (5,)), ("gels", (2, 5, 3), (2, 5)), ("gelsd", (2, 5, 3), (1, 5, 2))]
)
def test_least_squares(driver, a, b):
    def solved(a, b):
        return tuple(torch.linalg.lstsq(a, b, driver=driver))

    args = torch.randn(a), torch.randn(b)
    assert_same(fxhlo.export(solved, args)(*args), solved(*args), rtol=1e-3, atol=1e-4)


def test_a_write_that_padding_decides_the_reach_of():
    def written(x):
        padded = functional.pad(x.T + 1, (0, -x.shape[0] % 4)).contiguous()
        padded[:, : x.shape[0]].reshape(-1).zero_()  # a view only where nothing was padded
        return padded

    for sizes in ((8, 9), (9, 8)):
        assert_matches_eager(written, *((torch.randn(n, 2),) for n in sizes), dynamic_shapes=({0: "n"},))


def test_a_guard_of_torchs_own_names_the_line():
    program = first_trace(fxhlo.export(lambda x: x[8:] + 1, (torch.randn(12),), dynamic_shapes=({0: "n"},)))
    with pytest.raises(fxhlo.InputError, match=r"at least 8 .* at test_general_forms.py:\d+"):
        program(torch.randn(7))


def test_the_gradient_of_max_pool1d_at_any_length():
    model = Loss(lambda x, w: functional.max_pool1d(x * w, 2).square().sum(), w=torch.randn(2, 1))
    program = first_trace(fxhlo.export_gradients(model, (torch.randn(2, 8),), dynamic_shapes=({1: "n"},)))
    assert_same(program(x := torch.randn(2, 11)), eager_gradients(model, (x,)))
