"""When a result counts as eager's.

1. Structure, shapes and dtypes are equal, and values agree at `torch.testing.assert_close`'s default tolerances.
2. Failing that, both sides are measured against the same call in float64, because two correct sums in different
   orders can differ by more than those tolerances. Ours must be within the tolerances of the float64 result, or no more
   than `ERROR_RATIO` times as far from it as eager is. Eager's distance is taken element by element for a pointwise op,
   and as the largest in the tensor for the others. Where eager gives NaN or an infinity, so must we.
"""

import torch
from torch.testing._comparison import default_tolerances
from torch.utils import _pytree as pytree

ERROR_RATIO = 4


def leaves(result):
    """The tensors in a result, with Python numbers as tensors of their widest dtype."""
    widest = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    return [torch.tensor(x, dtype=widest[type(x)]) if type(x) in widest else x for x in pytree.tree_leaves(result)]


def widen(x):
    return x.to(wide_dtype(x.dtype))


def wide_dtype(dtype):
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def type_difference(ours, eager):
    """What differs in number, shape or dtype, or None."""

    def types(result):
        return [f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else repr(x) for x in leaves(result)]

    return None if types(ours) == types(eager) else f"got {types(ours)}, eager gives {types(eager)}"


def value_difference(ours, eager, exact=None, pointwise=False):
    """The first value that differs, or None. `exact` is the float64 result, for the second test."""
    ours, eager = leaves(ours), leaves(eager)
    exact = leaves(exact) if exact is not None else [None] * len(eager)
    for position, (got, expected, truth) in enumerate(zip(ours, eager, exact, strict=True)):
        if not isinstance(expected, torch.Tensor):
            continue
        good = _close(got, expected, expected.dtype)
        inexact = expected.is_floating_point() or expected.is_complex()
        if inexact and truth is not None and truth.shape == expected.shape and not good.all():
            good |= _as_accurate(got, expected, truth, pointwise)
        if not good.all():
            index = tuple((~good).nonzero()[0].tolist())
            return (
                f"{int((~good).sum())} of {good.numel()} values of result {position} differ; "
                f"at {list(index)} got {got[index].item()}, eager gives {expected[index].item()}"
            )
    return None


def _close(x, y, dtype):
    if not (dtype.is_floating_point or dtype.is_complex):
        return x == y
    rtol, atol = default_tolerances(dtype)
    return torch.isclose(widen(x), widen(y), rtol=rtol, atol=atol, equal_nan=True)


def _as_accurate(got, expected, truth, pointwise):
    truth = truth.to(wide_dtype(expected.dtype))
    eager_error = (widen(expected) - truth).abs().nan_to_num(nan=0.0, posinf=0.0)
    allowed = ERROR_RATIO * (eager_error if pointwise else eager_error.max())
    accurate = _close(got, truth, expected.dtype) | ((widen(got) - truth).abs() <= allowed)
    return accurate & widen(expected).isfinite()
