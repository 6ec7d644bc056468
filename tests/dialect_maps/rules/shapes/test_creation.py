"""Factories: their ends, roundings and dtypes."""

import pytest
import torch

from edges import assert_all_match
from support import assert_matches_eager


@pytest.mark.parametrize("dtype", [None, torch.int64, torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_ranges(dtype):
    functions = {
        f"arange{ends}": lambda ends=ends: torch.arange(*ends, dtype=dtype)
        for ends in [(0,), (5.5,), (1, 9, 1.1), (9, 0, -2), (0.5, 7.5, 2.5)]
    }
    for ends in [(0, 1, 0), (2, 9, 1), (0, 41, 42), (100, 3, 8), (0.7, 4.3, 5)]:
        functions[f"linspace{ends}"] = lambda ends=ends: torch.linspace(*ends, dtype=dtype)
    functions["logspace"] = lambda: (torch.logspace(0, 2, 3, dtype=dtype), torch.logspace(0.5, 7, 4, 2, dtype=dtype))
    functions["eye"] = lambda: (torch.eye(2, 3, dtype=dtype), torch.eye(0, dtype=dtype))
    assert_all_match(functions)


def test_fills_keep_their_digits():
    functions = {
        "large": lambda x: (torch.full((2,), 2**53 + 1), x.long().fill_(-(2**63))),
        "large range": lambda x: torch.arange(2**53 + 1, 2**53 + 4),
        "negative zero": lambda x: torch.full_like(x, -0.0),
        "truncated": lambda x: x.new_full((1,), -2.7, dtype=torch.int32),
        "complex": lambda x: torch.full((), 1 + 2j),
        "from a tensor": lambda x: x.int().fill_(x[0]),
        "whole steps": lambda x: torch.linspace(0, 41, 42),
    }
    assert_all_match(functions, torch.tensor([2.5, 1.0]), exact=True)


def test_dynamic_sizes():
    def make(x):
        n = x.shape[0]
        return torch.eye(n, 2 * n), torch.arange(n, 0, -1), torch.full((n,), n), x**n

    assert_matches_eager(make, (torch.rand(4),), (torch.rand(7),), dynamic_shapes=[{0: "n"}])
