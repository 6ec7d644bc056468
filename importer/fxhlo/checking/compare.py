"""How far one tensor is from another."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from fxhlo_maps.hlo import TensorType

_CHUNK = 2**16  # elements that are widened at a time: few enough to stay in the processor's cache
_SAMPLE = 2**12  # elements that the typical magnitude is taken from
# Attention masks hold huge numbers that stand for minus infinity. They say nothing of the size of the others.
_MASK = 1e9


@dataclass(frozen=True)
class Difference:
    """`error` is the largest `|actual - expected| / (|expected| + typical)`, where `typical` is the median magnitude of
    the expected elements that are not 0. For integers and truth values it is the share of elements that differ.
    """

    error: float = 0.0
    largest: float = 0.0  # the largest absolute difference
    # The worst element, and both its values.
    index: tuple[int, ...] | None = None
    actual: Any = None
    expected: Any = None
    # What no tolerance can excuse: another shape, dtype or NaN. The error is then infinite.
    mismatch: str = ""
    mean: float = 0.0  # of the elements' errors, where there is no mismatch

    def __str__(self) -> str:
        if self.index is None:
            return self.mismatch or "equal"
        worst = f"at {list(self.index)}: got {_number(self.actual)}, expected {_number(self.expected)}"
        return f"{self.mismatch}; first {worst}" if self.mismatch else worst


def _number(number: Any) -> str:
    return f"{number:.9g}" if isinstance(number, float | complex) else str(number)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def type_text(value: Any) -> str:
    return str(TensorType(tuple(value.shape), value.dtype)) if isinstance(value, torch.Tensor) else type(value).__name__


def compare(actual: Any, expected: Any) -> Difference:
    """For tensors and Python values. Their types must be the same."""
    if type_text(actual) != type_text(expected):
        return Difference(math.inf, math.inf, mismatch=f"got {type_text(actual)}, expected {type_text(expected)}")
    if isinstance(expected, torch.Tensor):
        return distance(actual, expected)
    if isinstance(expected, float):
        return distance(*(torch.tensor(number, dtype=torch.float64) for number in (actual, expected)))
    if actual == expected:
        return Difference()
    return Difference(math.inf, math.inf, mismatch=f"got {actual!r}, expected {expected!r}")


def distance(actual: torch.Tensor, expected: torch.Tensor, finite_only: bool = False) -> Difference:
    """For tensors of one shape, of which one may have been computed in a wider dtype."""
    shape = expected.shape
    actual, expected = (tensor.detach().cpu().reshape(-1) for tensor in (actual, expected))
    if not len(expected) or (actual.dtype == expected.dtype and torch.equal(actual, expected)):
        return Difference()
    inexact = is_inexact(expected.dtype)
    scale, floor = (typical(expected), max(_floor(actual.dtype), _floor(expected.dtype))) if inexact else (0, 0)
    error, largest, total, worst, not_finite = 0.0, 0.0, 0.0, 0, 0
    for start in range(0, len(expected), _CHUNK):
        ours, theirs = (tensor[start : start + _CHUNK].to(wide_dtype(tensor.dtype)) for tensor in (actual, expected))
        if inexact:
            gaps = (ours - theirs).abs()
            errors = (gaps - floor).div_(theirs.abs().add_(scale or floor)).clamp_(0, 1e200)
            if not gaps.max().isfinite():
                special = ~(ours.isfinite() & theirs.isfinite())
                same = (ours == theirs) | (ours.isnan() & theirs.isnan())
                wild = special & ~same & (not finite_only)
                gaps, errors = (each.masked_fill(special, 0).masked_fill(wild, math.inf) for each in (gaps, errors))
                not_finite += int(wild.sum())
            total += errors.sum().item()
        else:
            same = ours == theirs
            gaps = errors = (ours.double() - theirs.double()).abs().clamp(min=1).masked_fill(same, 0)
            total += int((~same).sum())
        largest = max(largest, gaps.max().item())
        if errors.max() > error:
            error, worst = errors.max().item(), start + int(errors.argmax())
    if not error:
        return Difference(0.0, largest)
    index = tuple(worst // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
    mismatch = f"NaN or infinity on one side only, in {not_finite} of {len(expected)} elements" if not_finite else ""
    mean = 0.0 if mismatch else total / len(expected)
    values = actual[worst].item(), expected[worst].item()
    return Difference(error if inexact else mean, largest, index, *values, mismatch, mean)


def typical(flat: torch.Tensor) -> float:
    for step in (len(flat) // _SAMPLE | 1, 1):  # the sample of a sparse tensor may hold only zeros
        magnitudes = flat[::step].to(wide_dtype(flat.dtype)).abs()
        ordinary = magnitudes[(magnitudes > 0) & (magnitudes < min(_MASK, torch.finfo(flat.dtype).max / 2))]
        if len(ordinary):
            return ordinary.median().item()
    return 0.0


def _floor(dtype: torch.dtype) -> float:
    """Differences this small do not count: XLA flushes subnormal numbers to 0, except those of the narrow floats."""
    info = torch.finfo(dtype)
    return info.tiny if info.tiny < 1e-30 else info.tiny * info.eps


def subnormals(value: Any) -> torch.Tensor:
    """Where it holds one that a processor may flush. Those of float16 are ordinary numbers in float32."""
    if not (isinstance(value, torch.Tensor) and is_inexact(value.dtype) and torch.finfo(value.dtype).tiny < 1e-30):
        return torch.tensor(False)
    return (value != 0) & (value.abs() < torch.finfo(value.dtype).tiny)
