"""Tells rounding from a wrong result. Every limit here bounds a `Difference.error`, and follows from eager alone."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxhlo.checking import alternatives
from fxhlo.checking.compare import Difference, compare, distance, is_inexact, type_text, typical, wide_dtype
from fxhlo.checking.replay import Eager, Exactly, Replay, Sizes, Step

# Errors that need no explaining, in epsilons: at first sight, in a few ops, and in a model whose ops are all right.
FEW, SEVERAL, MANY = 8, 32, 100
# Two right computations seldom differ in their own rounding errors by more than this factor.
LEEWAY = 4
_SHAKES = 3
_SHORTEST_ROW = 4  # of which the noise can be told
# An error that is this many times another is not of its kind.
FAR = 32


class Allowance(NamedTuple):
    """A few noisy elements must not excuse all the others, so the mean error has a limit of its own."""

    worst: float
    mean: float

    def of(self, difference: Difference) -> float:
        """The error that is allowed. Where the mean's limit is the nearer, it shrinks in proportion."""
        return min(self.worst, self.mean * (difference.error / difference.mean)) if difference.mean else self.worst

    def covers(self, difference: Difference) -> bool:
        return difference.error <= self.of(difference)


def allowance(tolerance: float, *noises: Difference) -> Allowance:
    largest = _largest(noises)
    return Allowance(tolerance + LEEWAY * largest.error, tolerance + LEEWAY * largest.mean)


def _largest(noises: Sequence[Difference]) -> Difference:
    return Difference(max((x.error for x in noises), default=0), mean=max((x.mean for x in noises), default=0))


def dtype_of(value: Any) -> torch.dtype:
    return torch.float32 if isinstance(value, float) else getattr(value, "dtype", torch.int64)


def tolerance(dtype: torch.dtype, epsilons: int) -> float:
    """That many of float32's, or one of a narrower float's."""
    if not is_inexact(dtype):
        return 0.0
    info = torch.finfo(dtype)
    # Nothing wider can vouch for float64, so it gets room instead.
    return info.eps if info.bits < 32 else epsilons * info.eps * (1 if info.bits == 32 else 2**10)


def noise(a: Any, b: Any, expected: Any) -> Difference:
    """How far two computations of the expected value are apart where both are finite, measured as its errors are."""
    a, b, expected = (torch.tensor(x, dtype=torch.float64) if isinstance(x, float) else x for x in (a, b, expected))
    if not all(isinstance(x, torch.Tensor) and x.shape == getattr(expected, "shape", None) for x in (a, b, expected)):
        return Difference()
    if b is not expected and is_inexact(expected.dtype):
        wide = wide_dtype(expected.dtype)
        a, b = expected.to(wide) + (a.to(wide) - b.to(wide)), expected
    return distance(a, b, finite_only=True)


class Expectation:
    """What eager computes from some given values, and how far from that a right back end may come out."""

    def __init__(
        self, eager: Eager, given: Mapping[Node, Any], wanted: Sequence[Any], sizes: Sizes, values: Any = None
    ) -> None:
        self._replay = functools.partial(Replay, eager, given, wanted, sizes)
        self._eager = eager
        self.values: list[Any] = self._replay().finish() if values is None else values

    @functools.cached_property
    def exact(self) -> list[Any]:
        return self._exactly(Exactly())

    def tolerance(self, index: int, epsilons: int) -> float:
        return tolerance(self._eager.stored(dtype_of(self.values[index])), epsilons)

    def tight(self, index: int, epsilons: int) -> Allowance:
        """From eager's own distance to a float64 run. Integers get none."""
        least = self.tolerance(index, epsilons)
        return allowance(least, *[self._eagers[index]] * bool(least))

    def loose(self, index: int, epsilons: int) -> Allowance:
        """Eager may be close by luck where terms cancel. So this also covers what other rounding errors would do."""
        return allowance(self.tolerance(index, epsilons), self._eagers[index], self._shaken[index])

    @functools.cached_property
    def _eagers(self) -> list[Difference]:
        return list(map(noise, self.exact, self.values, self.values))

    def judged_loosely(self, index: int, epsilons: int, actual: Any, difference: Difference) -> "Verdict":
        """By `loose`. An ill-conditioned row excuses no other, so those with little noise are also judged apart."""
        verdict = Verdict(difference, self.loose(index, epsilons).of(difference))
        expected, least = self.values[index], self.tolerance(index, epsilons)
        pairs = [(self.exact[index], expected), *((a[index], b[index]) for a, b in self._shakes)]
        if verdict.is_fault or not least or (rows := _quiet_rows(pairs, expected, least)) is None:
            return verdict
        allowed = allowance(least, *(noise(a[rows], b[rows], expected[rows]) for a, b in pairs))
        quiet = compare(torch.where(rows[..., None], actual, expected), expected)
        return Verdict(quiet, allowed.worst) if compare(actual[rows], expected[rows]).error > allowed.worst else verdict

    def has_unsettled_shape(self, index: int) -> bool:
        """Whether rounding errors change it, as they do for the distinct values of floats."""
        return any(getattr(a[index], "shape", None) not in (None, self.values[index].shape) for a, _ in self._shakes)

    @functools.cached_property
    def _shakes(self) -> list[tuple[list[Any], list[Any]]]:
        """Comparing two shakes of one direction leaves out the jump of an op such as `floor` at a whole number."""
        return [(self._exactly(Exactly(1, seed)), self._exactly(Exactly(2, seed))) for seed in range(_SHAKES)]

    @functools.cached_property
    def _shaken(self) -> list[Difference]:
        return list(map(_largest, zip(*(list(map(noise, a, b, self.values)) for a, b in self._shakes))))

    def _exactly(self, how: Exactly) -> list[Any]:
        """A run that fails excuses nothing: some op has no float64 kernel, or refuses shaken inputs."""
        replay = self._replay(how)
        try:
            for step in replay.steps():
                alternatives.fix_signs(step)
        except (RuntimeError, IndexError):
            return list(itertools.repeat(None, len(self.values)))
        return replay.outputs()


def _quiet_rows(pairs: Sequence[tuple[Any, Any]], expected: Any, tolerance: float) -> torch.Tensor | None:
    """Along the last axis, if there are others on which these pairs of runs are much further apart."""
    runs = [x for pair in pairs for x in pair]
    if not all(isinstance(x, torch.Tensor) and x.shape == expected.shape for x in runs):
        return None
    if expected.dim() < 2 or expected.shape[-1] < _SHORTEST_ROW or not expected.numel():
        return None
    gaps = torch.stack([(a - b).abs().double().nan_to_num(math.inf).amax(-1) for a, b in pairs]).amax(0)
    quartile = gaps.flatten().kthvalue(gaps.numel() // 4 + 1).values.item()
    rows = gaps <= max(FAR * quartile, tolerance * typical(expected.flatten()))
    return None if rows.all() else rows


def is_dropped(before: Any, actual: Any, expected: Any) -> bool:
    """An update that has left every bit as it was, where eager's changes more elements than ties could explain."""
    if not (type_text(before) == type_text(actual) == type_text(expected) and actual.equal(before)):
        return False
    return int((expected != before).sum()) >= max(8, expected.numel() // 10)


class Verdict(NamedTuple):
    difference: Difference  # from eager's result
    allowed: float | None  # None where only the type could be compared
    is_alternative: bool = False  # not eager's result, but as right
    eager_is_off: bool = False

    @property
    def is_fault(self) -> bool:
        return self.difference.error > (self.allowed or 0)


def without_values(actual: Any, expected: Any) -> Difference:
    """All that can be said of values that may rightly differ: their type, and that NaN does not come from nowhere."""
    is_wrong = type_text(actual) != type_text(expected) or (_has_nan(actual) and not _has_nan(expected))
    return compare(actual, expected) if is_wrong else Difference()


def _has_nan(value: Any) -> bool:
    return isinstance(value, torch.Tensor | float) and bool(torch.as_tensor(value).isnan().any())


def judge(eager: Eager, sizes: Sizes, step: Step, ours: Mapping[Node, torch.Tensor]) -> dict[Node, Verdict]:
    """Each result of one op, computed from the step's inputs. Dearer tests follow only where cheaper ones fail."""
    expectation = Expectation(eager, step.inputs, list(step.tensors), sizes, list(step.tensors.values()))

    def verdict(index: int, result: Node, expected: torch.Tensor) -> Verdict:
        difference, limit = compare(ours[result], expected), expectation.tolerance(index, SEVERAL)
        if difference.error <= limit or difference.mismatch:
            return Verdict(difference, limit)
        if alternatives.is_as_right(step, result, ours, limit):
            return Verdict(Difference(), limit, is_alternative=True)
        if not limit or alternatives.is_a_basis(step, result):
            return Verdict(difference, limit)
        allowed, exact = expectation.tight(index, SEVERAL), expectation.exact[index]
        if exact is not None and exact.shape == expected.shape and distance(ours[result], exact).error <= limit:
            is_off = difference.error > FAR * limit and not eager.precision
            return Verdict(difference, max(allowed.of(difference), difference.error), eager_is_off=is_off)
        if not allowed.covers(difference):
            return expectation.judged_loosely(index, SEVERAL, ours[result], difference)
        return Verdict(difference, allowed.of(difference))

    return {result: verdict(index, result, x) for index, (result, x) in enumerate(step.tensors.items())}
