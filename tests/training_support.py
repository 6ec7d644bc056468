"""Helpers for the tests of gradients and training steps."""

import copy

import torch
from torch import nn

import fxhlo
from support import assert_same


class Loss(nn.Module):
    """`function(x, *parameters)`, where x may be left out."""

    def __init__(self, function, **parameters):
        super().__init__()
        self.function, self.names = function, list(parameters)
        for name, tensor in parameters.items():
            self.register_parameter(name, nn.Parameter(tensor))

    def forward(self, x=None):
        return self.function(*([] if x is None else [x]), *(getattr(self, name) for name in self.names))


def eager_gradients(model, args, kwargs=None):
    model.zero_grad()
    output = model(*args, **(kwargs or {}))
    loss = getattr(output, "loss", output)
    loss.backward()
    return loss.detach(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_gradients_match(model, *calls, tolerances=None, **options):
    """Import with the first call, and compare every call with eager. A call is `args` or `(args, kwargs)`."""
    calls = [call if call and isinstance(call[-1], dict) else (call, {}) for call in calls]
    program, reference = fxhlo.export_gradients(model, *calls[0], **options), copy.deepcopy(model)
    for args, kwargs in calls:
        assert_same(program(*args, **kwargs), eager_gradients(reference, args, kwargs), **(tolerances or {}))
    return program


def eager_step(model, optimizer, *args, **kwargs):
    loss, _ = eager_gradients(model, args, kwargs)
    optimizer.step()
    return loss


def assert_same_weights(program, model, **tolerances):
    torch.testing.assert_close(dict(program.weights), dict(model.state_dict()), **tolerances)
