"""Tells rounding from a wrong result. Every limit here bounds a `Difference.error`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxhlo.checking import alternatives
from fxhlo.checking.compare import Difference, compare, distance, is_inexact, type_text, wide_dtype
from fxhlo.checking.replay import Replay, Step, is_uninitialized
from fxhlo_maps import hlo
from fxhlo_maps.hlo.dtypes import NARROWER

# Two right computations seldom differ in their own rounding errors by more than this factor.
_LEEWAY = 4
# Eager is worth a remark where it is this many times the tolerance from a result that float64 vouches for.
_FAR = 32


def _tolerance(dtype: torch.dtype, steps: int) -> float:
    """The error that needs no explaining: this many times float32's epsilon, or one epsilon of a narrower float."""
    if not is_inexact(dtype):
        return 0.0
    info = torch.finfo(dtype)
    # Nothing wider can vouch for float64, so it gets room instead.
    return info.eps if info.bits < 32 else steps * info.eps * (1 if info.bits == 32 else 2**10)


def output_tolerance(value: Any) -> float:
    return _tolerance(torch.float32 if isinstance(value, float) else getattr(value, "dtype", torch.int64), 100)


def noise(value: Any, reference: Any) -> Difference:
    """How far a value is from a reference of any dtype, where both are finite."""
    if isinstance(value, float) and isinstance(reference, float):
        value, reference = (torch.tensor(each, dtype=torch.float64) for each in (value, reference))
    if not (isinstance(value, torch.Tensor) and isinstance(reference, torch.Tensor) and value.shape == reference.shape):
        return Difference()
    return distance(value, reference, finite_only=True)


def with_noise(limit: float, difference: Difference, *noises: Difference) -> float:
    """The error that these noises excuse in this difference.

    A few noisy elements must not excuse all the others, so the mean error has its own limit. Where that one is the
    nearer, the result shrinks in proportion.
    """
    worst = limit + _LEEWAY * sum(each.error for each in noises)
    mean = limit + _LEEWAY * sum(each.mean for each in noises)
    return min(worst, mean * (difference.error / difference.mean)) if difference.mean else worst


class Verdict(NamedTuple):
    difference: Difference  # from eager's result
    allowed: float | None  # None where only the type could be compared
    is_alternative: bool = False  # not eager's result, but as right
    eager_is_off: bool = False

    @property
    def is_fault(self) -> bool:
        return self.difference.error > (self.allowed or 0)


def is_determined(step: Step) -> bool:
    """Whether the op's inputs decide its results."""
    return not (step.draws or is_uninitialized(step.node))


def without_values(actual: Any, expected: Any) -> Difference:
    """All that can be said of values that may rightly differ: their type, and that NaN does not come from nowhere."""
    is_wrong = type_text(actual) != type_text(expected) or (_has_nan(actual) and not _has_nan(expected))
    return compare(actual, expected) if is_wrong else Difference()


def _has_nan(value: Any) -> bool:
    return isinstance(value, torch.Tensor | float) and bool(torch.as_tensor(value).isnan().any())


def judge(replay: Replay, step: Step, result: Node, ours: Mapping[Node, torch.Tensor]) -> Verdict:
    """One of a node's results, computed from eager's inputs. Dearer tests follow only where cheaper ones fail."""
    expected = step.results[result]
    if not is_determined(step):
        is_junk = is_uninitialized(step.node) and type_text(ours[result]) == type_text(expected)
        return Verdict(Difference() if is_junk else without_values(ours[result], expected), None)
    dtype = NARROWER.get(expected.dtype, expected.dtype) if replay.lowerings.options.bundle.narrow else expected.dtype
    difference, limit = compare(ours[result], expected), _tolerance(dtype, 32)
    if difference.error <= limit or difference.mismatch:
        return Verdict(difference, limit)
    if alternatives.is_as_right(step, result, ours, limit):
        return Verdict(Difference(), limit, is_alternative=True)
    if not is_inexact(dtype) or alternatives.is_a_basis(step, result):
        return Verdict(difference, limit)

    def exact(change: Callable[[Any], Any] = lambda value: value) -> torch.Tensor:
        inputs = {source: change(value) for source, value in step.inputs.items()}
        return replay.items(step.node, replay.run(step.node, inputs, wide=True))[result]

    allowed = limit
    with contextlib.suppress(RuntimeError):  # the op has no float64 kernel, or refuses shaken inputs
        reference = exact()
        eagers = noise(expected, reference)
        allowed = with_noise(limit, difference, eagers)
        if reference.shape == expected.shape and distance(ours[result], reference).error <= limit:
            return Verdict(difference, max(allowed, difference.error), eager_is_off=difference.error > _FAR * limit)
        if difference.error > allowed:
            # Eager may be close by luck where terms cancel. So see what a rounding error in each input would do.
            # Comparing two shakes of one direction leaves out the jump of an op such as floor.
            epsilon = torch.finfo(hlo.widened(dtype)).eps
            shaken = noise(exact(_shaker(epsilon)), exact(_shaker(2 * epsilon)))
            allowed = with_noise(limit, difference, eagers, shaken)
    return Verdict(difference, allowed)


def _shaker(amount: float) -> Callable[[Any], Any]:
    generator = torch.Generator().manual_seed(0)

    def shake(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and is_inexact(value.dtype)):
            return value
        factors = torch.empty(value.shape, dtype=torch.float64).uniform_(1 - amount, 1 + amount, generator=generator)
        return value.to(wide_dtype(value.dtype)) * factors.to(value.device)

    return shake
