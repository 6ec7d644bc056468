"""Gradients that `autograd.grad` alone would miss, or that a decomposition would get wrong."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxhlo
from support import assert_same
from training_support import Loss, assert_gradients_match, eager_gradients


class Recomputing(torch.autograd.Function):
    """As a reversible block does."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            ctx.layer(x).backward(gradient)
        return None, x.grad


class Twice(nn.Linear):
    def __init__(self, call):
        super().__init__(3, 3)
        self.call, self.first = call, nn.Linear(3, 3)

    def forward(self, x):
        x = self.call(self.first, x.detach().requires_grad_()).sin()
        return super().forward(self.call(super().forward, x).sin()).square().sum()


@pytest.mark.parametrize("call", [Recomputing.apply, lambda *call: checkpoint(*call, use_reentrant=True)])
def test_a_backward_pass_that_calls_backward(call):
    model, x = Twice(call), torch.randn(2, 3)
    assert_gradients_match(model, (x,))
    report = fxhlo.check(model, (x,), gradients=True)
    assert report.ok and len(report.outputs) == 5 and model.weight.grad is None


@pytest.mark.parametrize("call", [Recomputing.apply, lambda *call: checkpoint(*call, use_reentrant=True)])
def test_a_hook_sees_the_gradient_of_each_backward_pass_apart(call):
    model, args = Twice(call), (torch.randn(2, 3),)
    model.weight.register_hook(torch.sign)
    assert_same(fxhlo.export_gradients(model, args)(*args), eager_gradients(model, args))


def test_a_branch_on_data_in_a_reentrant_checkpoint():
    def loss(x, w):
        def block(y):
            if y.sum() > 0:
                y = (y * w).sin()
            return y * w

        return checkpoint(block, x * w, use_reentrant=True).square().sum()

    assert_gradients_match(Loss(loss, w=torch.rand(3)), (torch.rand(3),), (-torch.rand(3),))


class Peephole(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.gate = None

    def forward(self, x):
        if self.gate is None:
            self.gate = nn.Parameter(torch.ones(x.shape[1:]))
        return (super().forward(x) * self.gate).sin().sum()


def test_a_parameter_that_the_first_call_makes():
    assert_gradients_match(Peephole(), (torch.randn(2, 3),), (torch.randn(2, 3),))


def test_a_multilabel_margin_loss_with_padded_targets():
    model = Loss(lambda targets, x: nn.functional.multilabel_margin_loss(x, targets), scores=torch.randn(2, 4))
    assert_gradients_match(model, (torch.tensor([[3, -1, -1, -1], [0, 2, -1, 1]]),))


class Clipped(nn.Linear):
    def forward(self, x):
        self.bias = nn.Parameter(self.bias.clamp(-0.1, 0.1))
        return super().forward(x).sin().sum()


def test_a_parameter_that_each_call_replaces():
    assert_gradients_match(Clipped(3, 3), (torch.randn(2, 3),))
