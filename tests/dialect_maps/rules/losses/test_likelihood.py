import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import fxhlo
from training_support import Loss, assert_gradients_match


@pytest.mark.parametrize("shape", [(4,), (5, 4), (2, 4, 3, 2), (0, 4)])
def test_every_reduction_and_its_gradient(shape):
    def losses(target, x):
        cases = itertools.product((None, weights), ("none", "mean", "sum"))
        each = [F.nll_loss(x, target, weight, ignore_index=1, reduction=reduction) for weight, reduction in cases]
        return sum((index + loss).sin().sum() for index, loss in enumerate(each))

    weights, target = torch.rand(4), torch.randint(0, 4, shape[:1] + shape[2:] if len(shape) > 1 else ())
    calls = [(each,) for each in (target, (target + 1) % 4, torch.ones_like(target))]
    program = assert_gradients_match(Loss(losses, x=torch.randn(shape)), *calls)
    assert not program.op_counts()["stablehlo.scatter"]


def test_only_the_target_s_score_is_read():
    x, target = torch.tensor([[-math.inf, -2.0, math.nan], [math.nan] * 3]), torch.tensor([1, -100])
    assert fxhlo.export(F.nll_loss, (x, target))(x, target) == 2


@pytest.mark.parametrize("wrong", [-1, 3])
def test_a_target_that_is_no_class(wrong):
    x, target = torch.randn(2, 3), torch.tensor([0, wrong])
    assert fxhlo.export(F.cross_entropy, (x, target), checks=False)(x, target).isnan()
    with pytest.raises(fxhlo.InputError, match="out of range"):
        fxhlo.export(F.cross_entropy, (x, target))(x, target)
