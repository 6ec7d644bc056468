import pytest
import torch
from torch import nn

import fxhlo
from support import assert_matches_eager


@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:The tensor attributes")
@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(3, 5, num_layers=2, bidirectional=True),
        nn.LSTM(3, 5, proj_size=2, bias=False),
        nn.GRU(3, 4, num_layers=2, bidirectional=True),
        nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
        nn.RNN(3, 4, num_layers=2, dropout=0.5).eval(),
    ],
    ids=repr,
)
def test_matches_eager_at_any_batch(layer):
    assert_matches_eager(layer, *((torch.randn(4, n, 3),) for n in (2, 5)), dynamic_shapes=({1: "batch"},))


def test_initial_state_and_batch_first():
    assert_matches_eager(nn.GRU(3, 4, batch_first=True), (torch.randn(2, 5, 3), torch.randn(1, 2, 4)))
    assert_matches_eager(nn.LSTM(3, 4), (torch.randn(5, 3), (torch.randn(1, 4), torch.randn(1, 4))))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_module_does_not_grow_with_the_sequence(kind):
    short, long = (fxhlo.export(kind(3, 4), (torch.randn(length, 2, 3),)).op_counts() for length in (5, 20))
    assert short == long
    assert short["stablehlo.while"] == 1
