import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fxhlo
from support import assert_matches_eager, assert_same

REDUCTIONS = ("none", "mean", "sum")


def test_cross_entropy_at_every_size_and_with_every_target_ignored():
    def model(x, target, weight):
        return [
            F.cross_entropy(x, target, weight, ignore_index=1, reduction="none"),
            F.cross_entropy(x, target, weight, ignore_index=1, label_smoothing=0.2),
            F.cross_entropy(x[:, :, 0], target[:, 0], ignore_index=1),
            F.cross_entropy(x, x.softmax(1), weight, label_smoothing=0.1),
        ]

    calls = [(torch.randn(n, 4, k), torch.randint(0, 4, (n, k)), torch.rand(4)) for n, k in [(2, 5), (3, 7), (1, 2)]]
    calls[2][1].fill_(1)
    assert_matches_eager(model, *calls, dynamic_shapes=({0: "batch", 2: "length"}, {0: "batch", 1: "length"}, None))


def margins(x, targets, weight):
    single = [
        F.multi_margin_loss(x, targets[:, 0].abs(), p, 0.7, weight, reduction=r) for p, r in zip((1, 2, 2), REDUCTIONS)
    ]
    return single + [F.multilabel_margin_loss(x, targets, reduction=reduction) for reduction in REDUCTIONS]


TARGETS = torch.tensor([[3, 1, -1, 2], [-1, 0, 1, 2], [2, 2, 1, -1]])


def test_margin_losses_stop_at_the_end_of_a_list_and_skip_nan():
    x = torch.randn(3, 4)
    assert_matches_eager(margins, (x, TARGETS, torch.rand(4)), (x.where(x > -0.5, torch.nan), TARGETS, torch.rand(4)))


def assert_values_and_gradients_match(model, *calls):
    def both(x, *rest):
        x = x.detach().requires_grad_()
        return [(y.detach(), *torch.autograd.grad(y, x, torch.full_like(y, 0.7))) for y in model(x, *rest)]

    program = fxhlo.import_graph(make_fx(both)(*calls[0]), calls[0])
    for args in calls:
        assert_same(program(*args), both(*args))


def test_gradients_of_losses():
    def model(x, targets, weight):
        yield from margins(x, targets, weight)
        yield F.cross_entropy(x, targets[:, 0], weight, ignore_index=-1, label_smoothing=0.1)
        yield F.nll_loss(x[:, :, None, None], targets[:, :1, None], ignore_index=-1)
        for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss, F.binary_cross_entropy):
            yield loss(x.sigmoid(), weight.expand(3, 4))

    assert_values_and_gradients_match(model, (torch.randn(3, 4), TARGETS, torch.rand(4)))


@pytest.mark.parametrize("packed", [False, True])
def test_ctc_with_repeats_empty_and_impossible_transcripts(packed):
    def model(scores, targets, frames, lengths):
        yield F.ctc_loss(scores, targets, frames, lengths, blank=2, reduction="none")
        yield F.ctc_loss(scores, targets, frames, lengths, blank=2, zero_infinity=True)

    targets = torch.tensor([[1, 1, 3], [0, 3, 0], [3, 3, 3]])
    targets = targets.flatten()[:6] if packed else targets
    scores = torch.randn(6, 3, 4, dtype=torch.float64).log_softmax(2)
    lengths = [([6, 4, 5], [2, 2, 2]), ([5, 6, 3], [3, 0, 3])]
    assert_values_and_gradients_match(model, *[(scores, targets, *map(torch.tensor, each)) for each in lengths])
