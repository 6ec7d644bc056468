"""Reductions over ties, NaN, infinities, and empty and 0-d tensors."""

import math
import re

import pytest
import torch

import fxhlo
from edges import assert_all_match, awkward, pairs
from support import assert_matches_eager

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

NAMES = "sum nansum prod mean nanmean amax amin max min argmax argmin any all var std logsumexp count_nonzero"
REDUCTIONS = {name: getattr(torch, name) for name in NAMES.split()} | {
    "aminmax": torch.aminmax,
    **{f"norm {p}": lambda x, p=p, **axes: torch.linalg.vector_norm(x, p, **axes) for p in (0, 1, 2, -1.5, math.inf)},
}


def over(**axes):
    return {f"{name} {axes}": lambda x, f=f: f(x, **axes) for name, f in REDUCTIONS.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex64], ids=str)
def test_awkward_values(dtype):
    values = awkward(dtype)
    first, second = pairs(values[values.abs() != 1e20] if dtype.is_floating_point else values)
    assert_all_match(over(dim=1), torch.stack([first, second, second, first], 1), signed_zeros=False)


@pytest.mark.parametrize("shape", [(), (0, 3)], ids=str)
def test_few_elements(shape):
    functions = over() | over(dim=0, keepdim=True)
    assert_all_match({name: f for name, f in functions.items() if "-1.5" not in name}, torch.randn(shape))


def test_an_empty_list_of_axes():
    """It means all of them, except to `any` and `all`."""
    functions = {name: lambda x, f=REDUCTIONS[name]: f(x, dim=()) for name in "sum mean amax var any all".split()}
    assert_all_match(functions, torch.randn(2, 3))


def test_arguments():
    functions = {
        "correction": lambda x: [torch.var_mean(x, (0, 2), correction=c, keepdim=True) for c in (0, 1.5, 8, 20, -1)],
        "biased": lambda x: (torch.std_mean(x, False), x.var(1, False, True)),
        "to integer": lambda x: [f(x, 1, dtype=torch.int32) for f in (torch.sum, torch.prod, torch.nansum)],
        "to double": lambda x: [f(x, dtype=torch.float64) for f in (torch.mean, torch.linalg.vector_norm)],
        "to bool": lambda x: x.sum(0, dtype=torch.bool),
        "flat index": lambda x: x.argmax(keepdim=True),
        "far from zero": lambda x: (x + 1000).var(),
    }
    assert_all_match(functions, torch.randn(2, 3, 4) * 3)


def test_dynamic_sizes():
    def reduce(x):
        return x.var(0), x.std(correction=4.5), x.argmin(), x.max(1), x.prod(0), x.logsumexp(1), x.norm(dim=0)

    calls = [(torch.randn(shape),) for shape in [(3, 4), (5, 2), (2, 2)]]
    assert_matches_eager(reduce, *calls, dynamic_shapes=[{0: "rows", 1: "columns"}])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_accumulates_in_float32(dtype):
    """XLA on the CPU widens by itself, so only the module shows it."""
    functions = [torch.sum, torch.nansum, torch.mean, torch.prod, torch.var, torch.logsumexp, torch.linalg.vector_norm]
    for function in functions:
        text = fxhlo.export(lambda x, f=function: f(x, dim=0), (torch.ones(5, 2, dtype=dtype),)).text()
        assert set(re.findall(r"stablehlo\.reduce.*-> tensor<2x(\w+)>", text)) == {"f32"}


def test_a_mean_in_half_precision_takes_terms_that_would_overflow_it():
    program = assert_matches_eager(lambda x: x.mean(dtype=torch.float16), (torch.tensor([1e5, -7e4]),))
    assert program(torch.tensor([1e5, -7e4])).item() == 15000
