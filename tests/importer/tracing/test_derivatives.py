"""Derivatives that a model takes by torch's functional interfaces."""

import pytest
import torch
from torch import func
from torch.autograd import functional

import fxhlo
from support import assert_same


def energy(x):
    return (x.sin() * x.sum()).sum()


def slope_if_tracked(x):
    y = energy(leaf := x.detach().requires_grad_())
    return x * 0 if y.grad_fn is None else torch.autograd.grad(y, leaf)[0]


def tangent_of_a_layer(x):
    return func.jvp(lambda y: torch.layer_norm(y, [3], torch.ones(3), torch.ones(3)).tanh(), (x,), (x.cos(),))


DERIVATIVES = {
    "jacobian": lambda x: functional.jacobian(torch.sin, x),
    "hessian": lambda x: functional.hessian(energy, x),
    "vjp and jvp": lambda x: (functional.vjp(torch.tanh, x, x), functional.jvp(torch.tanh, x, x)),
    "a test of grad_fn": slope_if_tracked,
    "a hessian for each row": lambda x: func.vmap(func.hessian(energy))(x),
    "a tangent through weights that have none": tangent_of_a_layer,
    "a tangent of zero times an infinity": lambda x: func.jvp(lambda y: (y + torch.inf) * x, (x,), (x,)),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_as_in_eager(name):
    function, (x, y) = DERIVATIVES[name], torch.randn(2, 2, 3)
    assert_same(fxhlo.export(function, (x,))(y), function(y), rtol=1e-4, atol=1e-4)
