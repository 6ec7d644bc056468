"""Many small functions on awkward values, compared with eager through one program."""

import math

import pytest
import torch
from torch.utils import _pytree as pytree

import fxhlo


def dtypes(quick, slow):
    """Runs a test for each dtype that is named, and marks the second lot as slow."""
    names = [*quick.split(), *slow.split()]
    marks = {name: [pytest.mark.slow] if name in slow.split() else [] for name in names}
    return pytest.mark.parametrize("dtype", [pytest.param(getattr(torch, n), id=n, marks=marks[n]) for n in names])


def named(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}


def awkward(dtype):
    """Subnormal numbers are left out: XLA on the CPU flushes them to zero."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        parts = torch.tensor([0.0, 0.5, -1.0, 1.0, -2.5, 3.0], dtype=dtype.to_real())
        return torch.complex(*pairs(parts))
    if dtype.is_floating_point:
        sizes = [0.0, 1e-3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 41.0, 100.0, 1000.0, 1e20, math.inf]
        return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=dtype)
    info = torch.iinfo(dtype)
    numbers = [0, 1, -1, 2, -2, 3, -3, 7, -7, 12, 64, 65, 200]
    numbers += [2**24 + 1, 2**53 + 1, -(2**53) - 3, info.max, info.min + 1]
    return torch.tensor(sorted({n for n in numbers if info.min <= n <= info.max}), dtype=dtype)


def pairs(first, second=None):
    """Two vectors that hold every pair of values between them."""
    return tuple(axis.flatten() for axis in torch.meshgrid(first, first if second is None else second, indexing="ij"))


def assert_all_match(functions, *args, exact=False, signed_zeros=True, or_float64=False):
    """`functions` maps names to functions of `args`. Those that eager refuses for these arguments are passed over.

    With `or_float64`, for functions whose float32 kernels lose digits, a finite value may be float64's instead.
    """
    expected = {}
    for name, function in functions.items():
        try:
            expected[name] = function(*(x.clone() for x in args))
        except (RuntimeError, TypeError, IndexError):
            continue
    assert expected, "eager refuses every function"
    program = fxhlo.export(lambda *xs: {name: functions[name](*(x.clone() for x in xs)) for name in expected}, args)
    results = program(*args)
    if or_float64:
        for name, eager in expected.items():
            truth = functions[name](*(x.double() for x in args)).to(eager.dtype)
            nearer = (results[name] - truth).abs() < (results[name] - eager).abs()
            expected[name] = torch.where(nearer & eager.isfinite(), truth, eager)
    problems = [
        f"{name}: {problem}"
        for name, result in results.items()
        for ours, theirs in zip(pytree.tree_leaves(result), pytree.tree_leaves(expected[name]), strict=True)
        if (problem := _difference(ours, theirs, args, exact, signed_zeros))
    ]
    assert not problems, "\n" + "\n".join(problems)


def _difference(ours, theirs, args, exact, signed_zeros):
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype}{list(ours.shape)} for {theirs.dtype}{list(theirs.shape)}"
    if theirs.is_floating_point() or theirs.is_complex():
        rtol, atol = (0, 0) if exact else torch.testing._comparison.default_tolerances(theirs.dtype)
        ours, theirs = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (ours, theirs))
        good = torch.isclose(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
        if signed_zeros and not theirs.is_complex():
            good &= (ours != 0) | (theirs != 0) | (ours.signbit() == theirs.signbit())
    else:
        good = ours == theirs
    places = [tuple(place) for place in (~good).nonzero().tolist()]
    shown = [
        f"{[x[at].item() for x in args if x.shape == good.shape] or at} gives {ours[at].item()} for {theirs[at].item()}"
        for at in places[:: len(places) // 3 + 1]
    ]
    return places and f"{len(places)} differ: {'; '.join(shown)}"
