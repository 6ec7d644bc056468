"""What a model changes in Python as it runs: counters, flags, containers, arrays, and random generators.

A trace sees one call, so a program would repeat that call for ever. Here each change is made state, or shown not to
matter, or refused. Either way the user's objects are left as they were.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fxhlo.adapters import torch_internals as internals
from fxhlo.capture import Captured, locations
from fxhlo.python_state import changes, holders, others
from fxhlo.python_state.calls import Calls, owner_of
from fxhlo.python_state.carrying import fits, number_types
from fxhlo.python_state.changes import Change
from fxhlo.python_state.draws import Draws
from fxhlo.python_state.gists import Gists
from fxhlo.python_state.likeness import draws_numbers
from fxhlo.python_state.probe import Route, later_difference
from fxhlo.python_state.snapshot import Snapshot, is_dense
from fxhlo.python_state.unknown import Dependence, Origin, require_known
from fxhlo.signature import Role
from fxhlo_maps.errors import UnsupportedError

__all__ = ["Route", "StateError", "capture", "owner_of", "require_known", "unchanged", "without_draws"]

_NAMES_SHOWN = 3
_FIRST_CALL = "If only the first call differs, call the model once before importing it."


class StateError(UnsupportedError):
    """A later call depends on these changes, and none of them can be carried here."""

    changes: Sequence[Change] = ()


def capture(model: Any, example: Any, route: Route) -> Captured:
    """A model that changes nothing is traced once. `example` is the args and the kwargs."""
    with internals.one_trace_at_a_time():
        calls = Calls(model)
        calls.carrier.takes_flags = route.carries_flags
        while True:
            captured = _trace(calls, route)
            changed, in_detail = calls.changes, calls.in_detail
            captured.assigns, captured.carried = bool(changed or calls.carrier.tensors), {*calls.carrier.tensors}
            captured.assigned_numbers = number_types(changed)
            if calls.draws.torch_seeded_at and any(map(draws_numbers, captured.graph.nodes)):
                raise UnsupportedError(
                    f"the model seeds torch's generator (at {calls.draws.torch_seeded_at}), so that eager repeats its "
                    "random numbers, and a program would not. Keep them in a buffer, or use program.reset(seed=...)"
                )
            if calls.carrier.add_tensors(changed, captured) | calls.carrier.add_written(captured, calls.seen):
                continue
            if all(_is_overwritten(change, calls, captured) for change in changed) and not calls.draws.entropy:
                captured.left_out = {change.name: (change.slot, None) for change in changed}
                return calls.carrier.named(captured)
            try:
                with _restoring(calls.real):
                    line = later_difference(calls, route, example, captured)
            except UnsupportedError as error:
                if (origin := _dependence_behind(error)) is None:
                    raise _refusal(calls, changed, problem=f"a second call fails: {error.__cause__}") from error
                if not (calls.carrier.add_numbers(origin.name, changed) or calls.carrier.add_flags(changed)):
                    raise _refusal_of(origin, calls, changed) from None
                continue
            if line is not None:
                if any(calls.carrier.add_numbers(change.name, changed) for change in changed):
                    continue
                raise _refusal(calls, changed, line)
            renewed = {change.name for change in calls.changes}  # by the last of the later calls
            captured.left_out = _left_out(changed, in_detail, calls, captured)
            captured.caches = {
                change.name: tuple(map(internals.example_value, change.new.shape))
                for change in changed
                if is_dense(change.new) and change.name not in renewed
            }
            return calls.carrier.named(captured)


def _left_out(changed: Sequence[Change], in_detail: Sequence[Change], calls: Calls, captured: Captured) -> Any:
    gists, slots = Gists(captured), calls.real.slots | {change.name: change.slot for change in changed}
    settled = {change.name: (change.slot, gists.of(change.new)) for change in in_detail}
    return settled | {name: (slots[name], None) for name in calls.renewed & slots.keys()}


def unchanged(model: Any) -> contextlib.AbstractContextManager[None]:
    """Puts back what eager calls of a model change in Python."""
    return _restoring(Snapshot(model))


def without_draws(model: Any) -> contextlib.AbstractContextManager[None]:
    """For an eager call of a model that was captured, and so needs none of Python's random numbers."""
    return Draws().withheld(Snapshot(model))


def _trace(calls: Calls, route: Route) -> Captured:
    try:
        with _restoring(calls.real):
            return _with_own_constants(route.trace(calls.once), calls.real)
    except UnsupportedError as error:
        if origin := _dependence_behind(error):
            raise _refusal_of(origin, calls, ()) from None
        if not calls.carrier.latest:
            raise
        where = locations.line_of(error.__cause__ or error, " (at {file}:{line})")
        problem = f"Python needs its value, as for a branch{where}"
        raise _refusal(calls, calls.carrier.latest, problem=problem) from error


@contextlib.contextmanager
def _restoring(snapshot: Snapshot) -> Iterator[None]:
    try:
        yield
    finally:
        snapshot.restore()


def _with_own_constants(captured: Captured, real: Snapshot) -> Captured:
    """A constant from `torch.from_numpy` may lie in an array that is about to be put back as it was."""
    arrays = (part for parts in real.parts.values() for part in parts if isinstance(part, holders.Array))
    if not any(array.has_changed() for array in arrays):
        return captured
    sources = [
        each._replace(example=each.example.clone())
        if each.role is Role.CONSTANT and id(each.example) not in real.objects
        else each
        for each in captured.sources
    ]
    return replace(captured, sources=sources)


def _is_overwritten(change: Change, calls: Calls, captured: Captured) -> bool:
    """Whether a tensor that the call does not read has given way to one like it, so that the next call goes alike.

    The graph does not show whether Python has read a single number.
    """
    is_like = fits(change.old, change.new) and change.old.numel() > 1
    return is_like and not calls.carrier.is_read(calls.carrier.real_value(change), captured)


def _dependence_behind(error: BaseException | None) -> Origin | None:
    while error is not None and not isinstance(error, Dependence):
        error = error.__cause__
    return error.origin if error else None


def _refusal_of(origin: Origin, calls: Calls, changed: Sequence[Change]) -> UnsupportedError:
    use = f" (used at {origin.use})" if origin.use and origin.use != origin.line else ""
    if origin.line:
        return UnsupportedError(
            f"the results depend on a random number from {origin.name} (at {origin.line}){use}, which a program would "
            "repeat in every call. Draw it with torch, as in torch.rand(()), or pass it as an input"
        )
    if origin.name in others.current().dropped:
        return UnsupportedError(
            f"the results depend on {origin.name}{use}, which calls on another path change, and their module does not "
            "keep. Make it a buffer"
        )
    if changed:  # what only a later call has changed follows from one of these
        return _refusal(calls, [change for change in changed if change.name == origin.name] or changed, origin.use)
    return UnsupportedError(
        f"the results depend on {origin.name}{use}, which moves on with each call and cannot be a program's state; "
        "pass its value as an input"
    )


def _refusal(calls: Calls, changed: Sequence[Change], line: str = "", problem: str = "") -> UnsupportedError:
    if not changed:
        return _refusal_of(calls.draws.entropy[0], calls, ())
    suspects = [change for change in changed if changes.lines_that("LOAD", change.slot, calls.real)] or changed
    names = " or ".join(changes.described(change.slot, calls.real) for change in suspects[:_NAMES_SHOWN])
    if all(is_dense(change.old) and is_dense(change.new) for change in suspects) and not problem:
        first = suspects[0].name
        return StateError(
            f"the model reads {first} and assigns it a tensor that cannot take its place, as state must "
            f"keep its shape and dtype and have its memory to itself{names.removeprefix(first)}. {_FIRST_CALL}"
        )
    problem = problem or "a later call's results depend on that" + f" (at {line})" * bool(line)
    error = StateError(
        f"the model changes {names}, and {problem}. A program's state is a tensor that keeps its shape and dtype, or a "
        f"number that only enters arithmetic and indices. {_FIRST_CALL}"
    )
    error.changes = [change for change in changed if changes.lines_that("LOAD", change.slot, calls.real)]
    return error
