"""Gradient clipping, and what else an optimiser's step pre-hook may do."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import fxhlo
from training_support import Loss, assert_same_weights, eager_step


def by_norm(model):
    def clip(optimizer, args, kwargs):
        clip_grad_norm_(model.parameters(), 2.0)

    return clip


def from_a_list(model):
    kept = list(model.parameters())

    def clip(optimizer, args, kwargs):
        clip_grad_norm_(kept, 0.5, norm_type="inf", error_if_nonfinite=True)

    return clip


def by_value(model):
    return lambda optimizer, *_: clip_grad_value_(optimizer.param_groups[0]["params"], 0.3)


def by_hand(model):
    def clip(optimizer, args, kwargs):
        norm = sum(each.grad.data.norm() ** 2 for each in model.parameters()) ** 0.5
        if norm > 4:
            for each in model.parameters():
                each.grad.data.mul_(4 / norm)

    return clip


def by_assignment(model):
    def clip(optimizer, args, kwargs):
        model.a.grad, model.b.grad = model.a.grad.tanh(), None

    return clip


def prepared(model, hook):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    return optimizer, optimizer.register_step_pre_hook(hook(model))


def regression():
    return Loss(lambda x, a, b: (x * (a + b)).pow(2).sum(), a=torch.randn(3), b=torch.randn(3))


@pytest.mark.parametrize("hook", [by_norm, from_a_list, by_value, by_hand, by_assignment])
def test_clipping(hook):
    model = regression()
    reference = copy.deepcopy(model)
    step, optimizer = (
        fxhlo.export_training_step(model, prepared(model, hook)[0], (torch.ones(3),)),
        prepared(reference, hook)[0],
    )
    for scale in (5, 0.01, 9):
        x = torch.randn(3) * scale
        torch.testing.assert_close(step(x), eager_step(reference, optimizer, x))
    assert_same_weights(step, reference)
    assert model.a.grad is None and "grad" not in vars(nn.Parameter)


def test_what_a_hook_may_not_do():
    norms = []
    refused = {
        "changes norms": lambda optimizer, *_: norms.append(1),
        "state or rates": lambda optimizer, *_: clip_grad_value_([], optimizer.param_groups[0]["lr"]),
    }
    for message, hook in refused.items():
        optimizer, _ = prepared(model := regression(), lambda model, hook=hook: hook)
        with pytest.raises(fxhlo.UnsupportedError, match=message):
            fxhlo.export_training_step(model, optimizer, (torch.ones(3),))
        assert not norms and optimizer.param_groups[0]["lr"] == 0.1


def test_a_hook_that_is_removed():
    optimizer, handle = prepared(model := regression(), by_value)
    step = fxhlo.export_training_step(model, optimizer, (torch.ones(3),))
    handle.remove()
    with pytest.raises(fxhlo.InputError, match="lost a step hook"):
        step(torch.ones(3))
