"""A region is code that runs once for each path through it. Then what the paths have left is joined."""

import dis
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch

from fxhlo.adapters.tracing import Saved
from fxhlo.capture import locations, predicates
from fxhlo.capture.predicates import Side, When
from fxhlo.python_state.holders import Holder
from fxhlo.python_state.snapshot import Snapshot
from fxhlo.python_state.unknown import Dependence, Unknown
from fxhlo.tracing import syntax
from fxhlo.tracing.joining import GOES_ON, RESULT, Join, Outcome, Unjoinable
from fxhlo.tracing.paths import Paths
from fxhlo.tracing.plan import Site
from fxhlo.tracing.tape import Scope, Tape

UNBOUND: Any = object()

_SPEAK_FOR_THE_MODEL = ("torch.ao.", "fxhlo.tracing.sequences")
_FEW_PATHS = 8
_MOST_SIDES = 32  # inside one another


class Leave(BaseException):
    """A `return`, a `continue` or a `break` that ends one path through a region."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self.changes = changes


class Failure(NamedTuple):
    message: str
    error: BaseException
    is_raised: bool  # by the model itself. Otherwise the path could not be traced.


@dataclass
class _Fork:
    number: int
    condition: torch.Tensor
    position: int  # on the tape
    facts: Saved
    taken: bool = True


class _Path(NamedTuple):
    forks: tuple[tuple[_Fork, bool], ...]
    end: Outcome | Failure


class Region:
    """`while region.again(): with region: ...`. What the code can change must be reachable from its `surroundings`."""

    def __init__(self, paths: Paths, site: Site, variables: dict[str, Any], surroundings: Any, frame: FrameType):
        self.paths, self.recorder, self.plan = paths, paths.recorder, paths.plan
        self.site, self.variables, self.frame = site, variables, frame
        self.root = [variables, surroundings]
        self.start = Snapshot(self.root)
        self.allowance = _FEW_PATHS
        self._outer: When = self.recorder.when
        self._modes = _modes()
        self._size = self.recorder.once("region", lambda: len(self.recorder.graph.nodes))
        self._tape, self._forks, self._depth = Tape(site), list[_Fork](), 0
        self._paths: list[_Path] = []
        self._has_run, self._events, self._longest = False, 0, 0

    def again(self) -> bool:
        """Sets the variables for the next path, or after the last, to what follows the region."""
        if not self._has_run:
            return True
        while self._forks and not self._forks[-1].taken:
            self._forks.pop()
        if not self._forks:
            if self._paths:
                self._finish()
            return False
        if len(self._paths) >= self.allowance and self._events > 3 * self._longest:
            self.plan.pin(self.site)
        fork = self._forks[-1]
        fork.taken, self._events = False, self._events - fork.position
        del self._tape.events[fork.position :]
        self.recorder.facts.restore(fork.facts)
        return True

    def __enter__(self) -> None:
        self._has_run, self._depth, self._tape.position = True, 0, 0
        self.recorder.tapes.append(self._tape)
        self.paths.regions.append(self)

    def fork(self, condition: torch.Tensor) -> bool:
        """The side that this path takes."""
        recorder = self.recorder
        if len(recorder.when) >= _MOST_SIDES:
            self.plan.pin(self.site)
        if not self._forks and self._holds_an_iterator():
            self.plan.drop(self.site)

        def decide() -> tuple[int, torch.Tensor]:
            recorder.scopes.append(Scope(self.site, self._size))
            number = len(recorder.scopes) - 1
            return number, recorder.emit(predicates.decision, condition, number, like=condition)

        number, decided = recorder.once("decision", decide)
        if self._depth == len(self._forks):
            self._forks.append(_Fork(number, decided, self._tape.position, recorder.facts.save()))
        fork, self._depth = self._forks[self._depth], self._depth + 1
        if self._depth == len(self._forks) and not fork.taken:
            recorder.facts.restore(fork.facts)
        recorder.when += (Side(number, fork.taken),)
        return fork.taken

    def _holds_an_iterator(self) -> bool:
        """It cannot be put back for another path."""
        return any(issubclass(kind, Iterator) for kind in {*map(type, self.start.objects.values())} - {Unknown})

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        try:
            return self._end_path(error)
        finally:
            self.recorder.tapes.pop()
            self.paths.regions.pop()
            self.recorder.when = self._outer

    def _end_path(self, error: BaseException | None) -> bool:
        if isinstance(error, NameError):
            self.paths.notice_unbound(error)
        is_failure = error is not None and not isinstance(error, Leave)
        ends_path = isinstance(error, Exception | SystemExit) and not isinstance(error, Dependence)
        if is_failure and not (self._forks and ends_path):
            return False
        if not is_failure:
            self.collect()
            self.variables |= error.changes if isinstance(error, Leave) else {}
        if self._forks and not is_failure and _modes() != self._modes:
            torch.set_default_dtype(self._modes[0])
            self.plan.drop(self.site)
        if self._forks:
            end = self._failure(error) if is_failure and error else None
            if end is None:
                self.recorder.once("end", lambda: None)  # which adds the path's last assertions
            changed = self.start.changed_holders()
            forks = tuple((fork, fork.taken) for fork in self._forks)
            self._paths.append(_Path(forks, end or {holder: holder.read() for holder in changed}))
            for holder in changed:
                holder.write(holder.contents)
            self._events += len(self._tape.events)
            self._longest = max(self._longest, len(self._tape.events))
        return True

    def collect(self) -> None:
        """Bring `variables` up to date at the end of a path."""

    def _failure(self, error: BaseException) -> Failure:
        trace: Any = error.__traceback__
        while trace.tb_next:
            trace = trace.tb_next
        frame, line = trace.tb_frame, trace.tb_lineno
        is_statement = dis.opname[frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
        is_models = locations.is_models(frame) or frame.f_globals.get("__name__", "").startswith(_SPEAK_FOR_THE_MODEL)
        if not ((is_statement and is_models) or isinstance(error, SystemExit)):
            if self.recorder.once("is the example's", self.paths.is_examples_path):
                raise error
            return Failure(self.paths.untraced_message(locations.line_of(error)), error, is_raised=False)
        if any(map(syntax.catches, locations.traced_frames(self.frame))):
            self.plan.drop(self.site)
        said = next(iter(str(error).strip().splitlines()), "")
        where = locations.line_of(error) or f"{frame.f_code.co_filename}:{line}"
        said = f": {said}" if said and not re.search(r"FakeTensor|\bu\d+\b", said) else ""
        return Failure(f"the model raises {type(error).__name__}{said}\n  at {os.path.basename(where)}", error, True)

    def _finish(self) -> None:
        recorder, crossed = self.recorder, self.recorder.crosses_sides
        recorder.facts.restore(self._paths[0].forks[0][0].facts)
        recorder.crosses_sides = True
        try:
            end = self._joined(self._paths, 0)
        except Unjoinable:
            self.plan.drop(self.site)
        finally:
            recorder.when, recorder.crosses_sides = self._outer, crossed
            self._paths = []
        if isinstance(end, Failure):
            raise end.error
        for holder, contents in end.items():
            holder.write(contents)

    def _joined(self, paths: Sequence[_Path], depth: int) -> Outcome | Failure:
        if len(paths[0].forks) == depth:
            return paths[0].end
        fork = paths[0].forks[depth][0]
        sides = itertools.groupby(paths, key=lambda path: path.forks[depth][1])
        ends = {taken: self._joined([*group], depth + 1) for taken, group in sides}
        self.recorder.when = (*self._outer, *(Side(each.number, taken) for each, taken in paths[0].forks[:depth]))
        failed = {taken: end for taken, end in ends.items() if isinstance(end, Failure)}
        if failed:
            taken, failure = min(failed.items(), key=lambda pair: pair[1].is_raised)
            self.recorder.once("settle", functools.partial(self.paths.settle, fork.number, not taken, failure.message))
            return failure if len(failed) == 2 else ends[not taken]
        join = Join(self.recorder, self.paths.numbers, fork.condition, self.site, self.start, self._has_one_name)
        return join.outcomes(ends[True], ends[False], self._unjoinable)  # type: ignore[arg-type]

    def _has_one_name(self, container: Any) -> bool:
        """Among all that the model's running code can reach, as it was when this region began."""
        frames = [frame for frame in locations.traced_frames() if locations.is_models(frame)]
        scopes = [frame.f_locals | (self.variables if frame is self.frame else {}) for frame in frames]
        parts = Snapshot(scopes if self.frame in frames else [*scopes, self.variables]).parts
        held = (value for holders in parts.values() for holder in holders for value in holder.contents.values())
        is_changed = any(holder.owner is container for path in self._paths for holder in _changed_on(path))
        return not is_changed and sum(value is container for value in held) <= 1

    def _unjoinable(self, holder: Holder, key: Any) -> Any:
        """Most variables are not read again. This one is unbound, so that Python tells if it is."""
        if holder.owner is not self.variables or key in (RESULT, GOES_ON):
            raise Unjoinable
        self.paths.unbound[key] = self.site
        return UNBOUND


def _modes() -> tuple[Any, ...]:
    """The settings of torch that a path may have changed for the code after it."""
    return torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


def _changed_on(path: _Path) -> Iterable[Holder]:
    return () if isinstance(path.end, Failure) else path.end
