"""How a module enters the corpus."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Case(NamedTuple):
    build: Callable
    inputs: Callable  # of the batch size


CASES = {}


def case(*inputs):
    """Each input is a function of the batch size, or the sizes that follow the batch in a tensor of normal values."""

    def made(n):
        return tuple(each(n) if callable(each) else torch.randn(n, *each) for each in inputs)

    def register(kind):
        assert kind.__name__ not in CASES
        CASES[kind.__name__] = Case(kind, made)
        return kind

    return register


def ints(top, *shape, low=0):
    return lambda n: torch.randint(low, top, (n, *shape))


def unit(*shape):
    return lambda n: torch.rand(n, *shape)


def flags(*shape):
    return lambda n: (torch.rand(n, *shape) > 0.5).float()


def fixed(*shape):
    return lambda n: torch.randn(shape)


def boxes(n):
    corners = torch.rand(n, 2) * 8
    return torch.cat([corners, corners + 2 + torch.rand(n, 2) * 6], 1)


def edges(n):
    return torch.randint(0, n, (2, 10))
