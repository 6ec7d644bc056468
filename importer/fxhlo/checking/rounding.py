"""Tells rounding from a wrong result. Every limit here bounds a `Difference.error`."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxhlo.checking.compare import Difference, compare, distance, is_inexact, wide_dtype
from fxhlo.checking.replay import Replay, Step, is_uninitialized, packet_of
from fxhlo_maps import hlo, schemas

aten = torch.ops.aten

# Among equal elements, these may give the position of any.
_ORDERINGS = {aten.topk, aten.sort, aten.argsort, aten.kthvalue, aten.median, aten.nanmedian, aten.mode}
# The results that are right in any sign, phase or order.
_NOT_UNIQUE = {aten.linalg_svd: (0, 2), aten._linalg_svd: (0, 2), aten.svd: (0, 2), aten.linalg_eig: (0, 1)}
_NOT_UNIQUE |= {aten.linalg_eigh: (1,), aten._linalg_eigh: (1,), aten.linalg_eigvals: (None,)}


def tolerance(value: Any, steps: int) -> float:
    """The error that needs no explaining: this many times float32's epsilon, or one epsilon of a narrower float."""
    dtype = torch.float32 if isinstance(value, float) else getattr(value, "dtype", torch.int64)
    if not is_inexact(dtype):
        return 0.0
    info = torch.finfo(dtype)
    # Nothing wider can vouch for float64, so it gets room instead.
    return info.eps if info.bits < 32 else steps * info.eps * (1 if info.bits == 32 else 2**10)


def output_tolerance(value: Any) -> float:
    return tolerance(value, 100)


def with_noise(limit: float, noise: float) -> float:
    """Two right computations seldom differ in their own rounding errors by more than this factor."""
    return limit + 4 * noise


def noise(value: Any, reference: Any) -> float:
    """How far a value is from a reference of any dtype, where both are finite."""
    if isinstance(value, float) and isinstance(reference, float):
        value, reference = (torch.tensor(each, dtype=torch.float64) for each in (value, reference))
    if not (isinstance(value, torch.Tensor) and isinstance(reference, torch.Tensor) and value.shape == reference.shape):
        return 0.0
    return distance(value, reference, finite_only=True).error


class Verdict(NamedTuple):
    difference: Difference  # from eager's result
    allowed: float | None  # None where only the type could be compared

    @property
    def is_fault(self) -> bool:
        return self.difference.error > (self.allowed or 0)


def is_unique(step: Step, result: Node) -> bool:
    """Whether there is one right value."""
    position = None if result is step.node else result.args[1]
    return not (step.draws or is_uninitialized(step.node) or position in _NOT_UNIQUE.get(packet_of(step.node), ()))


def judge(replay: Replay, step: Step, result: Node, ours: torch.Tensor) -> Verdict:
    """One result of a node, computed from eager's inputs. Dearer tests follow only where cheaper ones fail."""
    expected = step.results[result]
    difference, limit = compare(ours, expected), tolerance(expected, 32)
    if ours.shape != expected.shape or ours.dtype != expected.dtype:
        return Verdict(difference, limit)
    if not is_unique(step, result):
        is_wild = difference.mismatch and not is_uninitialized(step.node) and expected.isfinite().all()
        return Verdict(difference if is_wild else Difference(), None)
    if difference.error <= limit or difference.mismatch:
        return Verdict(difference, limit)
    if not is_inexact(expected.dtype):
        is_positions = packet_of(step.node) is aten.argsort or (result is not step.node and result.args[1] == 1)
        is_tie = packet_of(step.node) in _ORDERINGS and is_positions and _picks_equal_elements(step, ours, expected)
        return Verdict(Difference() if is_tie else difference, limit)

    def exact(change: Callable[[Any], Any] = lambda value: value) -> torch.Tensor:
        inputs = {source: change(value) for source, value in step.inputs.items()}
        return replay.items(step.node, replay.run(step.node, inputs, wide=True))[result]

    allowed = limit
    with contextlib.suppress(RuntimeError):  # the op has no float64 kernel, or refuses shaken inputs
        allowed = with_noise(limit, noise(expected, exact()))
        if difference.error > allowed:
            # Eager may be close by luck where terms cancel. So see what a rounding error in each input would do.
            # Comparing two shakes of one direction leaves out the jump of an op such as floor.
            epsilon = torch.finfo(hlo.widened(expected.dtype)).eps
            allowed = with_noise(allowed, noise(exact(_shaker(epsilon)), exact(_shaker(2 * epsilon))))
    return Verdict(difference, allowed)


def _shaker(amount: float) -> Callable[[Any], Any]:
    generator = torch.Generator().manual_seed(0)

    def shake(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and is_inexact(value.dtype)):
            return value
        factors = torch.empty(value.shape, dtype=torch.float64).uniform_(1 - amount, 1 + amount, generator=generator)
        return value.to(wide_dtype(value.dtype)) * factors.to(value.device)

    return shake


def _picks_equal_elements(step: Step, ours: torch.Tensor, expected: torch.Tensor) -> bool:
    arguments = schemas.bind(step.node.target, step.node.args, step.node.kwargs)
    x, axis = step.inputs[arguments["self"]], arguments.get("dim", -1)
    if arguments.get("stable") or not x.dim():
        return False
    ours, expected = (each.to(x.device) if each.dim() == x.dim() else each.unsqueeze(axis) for each in (ours, expected))
    is_valid = ((ours >= 0) & (ours < x.shape[axis])).all() and ours.sort(axis).values.diff(dim=axis).all()
    return bool(is_valid) and not compare(x.gather(axis, ours), x.gather(axis, expected)).error
