"""What rewritten code calls: regions over a frame's variables, and loops of them."""

import collections.abc
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FrameType, FunctionType
from typing import Any

import torch

from fxhlo.adapters import storage
from fxhlo.capture import predicates
from fxhlo.capture.graphs import type_of
from fxhlo.capture.predicates import Side
from fxhlo.python_state import changes
from fxhlo.python_state.carrying import NUMBERS
from fxhlo.python_state.snapshot import Snapshot, is_dense
from fxhlo.tracing.joining import GOES_ON, RESULT
from fxhlo.tracing.paths import MOST_STEPS
from fxhlo.tracing.plan import Again, Site
from fxhlo.tracing.questions import Questions
from fxhlo.tracing.regions import UNBOUND, Leave, Region
from fxhlo.tracing.tape import Scope

_END: Any = object()


class Items(collections.abc.Sequence[Any]):
    """A sequence whose length comes from data. Each step of a loop over it is a decision, up to the bound."""

    def __init__(self, length: torch.SymInt, bound: int, item: Callable[[int], Any]) -> None:
        self.length, self.bound, self.item = length, bound, item

    def __len__(self) -> int:
        return int(self.length)

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and index >= 0 and self.length > index:
            return self.item(index)
        return [*map(self.item, range(len(self)))][index]

    def __iter__(self) -> Iterator[Any]:
        for index in range(self.bound):
            if not self.length > index:
                return
            yield self.item(index)


class Span(collections.abc.Sequence[Any]):
    """A `range` of dynamic sizes. A loop over it fixes only how many steps it has, and as an index it fixes nothing."""

    def __init__(self, *bounds: Any) -> None:
        self.bounds = start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
        self.start, self.stop, self.step = start, stop, step

    def __len__(self) -> int:
        return max(0, int((self.stop - self.start + self.step + (-1 if self.step > 0 else 1)) // self.step))

    def __iter__(self) -> Iterator[int]:
        return (int(self.start + self.step * at) for at in range(len(self)))

    def _range(self) -> range:
        return range(*map(int, self.bounds))

    def __getitem__(self, index: Any) -> Any:
        return self._range()[index]

    def __eq__(self, other: object) -> bool:
        return self._range() == (other._range() if isinstance(other, Span) else other)

    def __hash__(self) -> int:
        return hash(self._range())


class _Variables:
    """The side of a region or a loop that rewritten code sees."""

    variables: dict[str, Any]

    def get(self, name: str) -> Any:
        """Itself, for a variable that is unbound."""
        return self if (value := self.variables[name]) is UNBOUND else value

    @property
    def result(self) -> Any:
        return self.variables[RESULT]

    @staticmethod
    def returning(value: Any) -> Leave:
        return Leave({RESULT: value})

    @staticmethod
    def leaving(goes_on: bool) -> Leave:
        return Leave({GOES_ON: goes_on})


class Block(Region, _Variables):
    def collect(self) -> None:
        self.variables |= _read(self.frame, self.variables.keys() - {RESULT, GOES_ON})


class Loop(_Variables):
    """Each step is a region. After one that may have been the last, a `for` loop goes on with steps that are guarded.

    A `while` loop goes on with one more step, which becomes the body of a loop in the module.
    """

    def __init__(self, paths: Questions, site: Site, variables: dict[str, Any], surroundings: Any, frame: FrameType):
        self.paths, self.recorder, self.plan, self.site = paths, paths.recorder, paths.plan, site
        self.variables, self._surroundings, self._frame = variables | {GOES_ON: True}, surroundings, frame
        self._items: Iterator[Any] | None = None
        self._current: Any = None
        self._step: Any = None
        self._is_shared, self._guarded_steps, self._has_ended = False, 0, False
        self._body: _Body | None = None

    def over(self, items: Any, is_new: bool) -> None:
        if isinstance(items, torch.Tensor) and items.dim() and (bound := self.paths.bound(items.shape[0])):
            items = Items(items.shape[0], bound, items.__getitem__)
        if isinstance(items, Items):
            self._items = (functools.partial(self._take, items, index) for index in range(items.bound))
        else:
            self._is_shared = (iterator := iter(items)) is items and not is_new
            self._items = ((lambda item=item: item) for item in iterator)

    def _take(self, items: Items, index: int) -> Any:
        if not items.length > index:
            raise self.leaving(True)
        return items.item(index)

    def item(self) -> Any:
        return self._current()

    def begin(self) -> None:
        if (goes_on := self.variables[GOES_ON]) is not True:
            if not self.paths.decide(self.paths.numbers.to_tensor(goes_on), self._step):
                raise self.leaving(False)
            self.variables[GOES_ON] = True

    def again(self) -> bool:
        if self._step and self._step.again():
            return True
        if self._body:
            self._body.close(self._step.start, self._step.root)
            return False
        if (goes_on := self.variables[GOES_ON]) is False:
            return False
        if self._items is not None:
            self._guarded_steps += goes_on is not True
            if goes_on is not True and self._is_shared:
                self.plan.drop(self.site)
            if self._guarded_steps > MOST_STEPS:
                self.plan.pin(self.site)
            if (step := next(self._items, _END)) is _END:
                return False
            self._current = step
        elif goes_on is not True:
            self._body = _Body(self.paths, self.site, self._step.start, self._step.root)
        self._step = Block(self.paths, self.site, self.variables, self._surroundings, self._frame)
        return True

    def __enter__(self) -> None:
        self._step.__enter__()

    def __exit__(self, *error: Any) -> bool:
        is_handled = self._step.__exit__(*error)
        if self._body and not is_handled and isinstance(error[1], Exception):
            self.plan.drop(self.site)
        return is_handled


class _Body:
    """Of a loop in the module. It carries what the step before has changed."""

    def __init__(self, paths: Questions, site: Site, before: Snapshot, root: Any) -> None:
        self._paths, self._site, recorder = paths, site, paths.recorder
        slots = Snapshot(root).slots
        changed = {change.name for change in changes.since(before, root)} | paths.plan.carried[site]
        self._names = sorted(
            (name for name in changed & slots.keys() if _can_carry(slots[name].value)),
            key=lambda name: (slots[name].key != GOES_ON, name),
        )
        self._firsts = [self._tensor(slots[name].value) for name in self._names]
        self._are_numbers = [not is_dense(slots[name].value) for name in self._names]
        if any(each.requires_grad for each in self._firsts) and paths.plan.has_autograd:
            paths.plan.drop(site)  # autograd needs each step's values

        def open_loop() -> tuple[int, list[torch.Tensor]]:
            firsts = [*map(recorder.reference, self._firsts)]
            recorder.scopes.append(Scope(site, len(recorder.graph.nodes)))
            recorder.when += (Side(number := len(recorder.scopes) - 1, None),)
            return number, [recorder.emit(predicates.loop_start, node, like=x) for node, x in zip(firsts, self._firsts)]

        self._outer, self._facts = recorder.when, recorder.facts.save()
        number, self._carried = recorder.once("loop", open_loop)
        recorder.when = (*self._outer, Side(number, None))
        self._written, recorder.written = recorder.written, set()
        self._put(self._carried, root)
        root[0][GOES_ON] = True

    def _tensor(self, value: Any) -> torch.Tensor:
        return value if is_dense(value) else self._paths.numbers.to_tensor(value)

    def _put(self, tensors: Sequence[torch.Tensor], root: Any) -> None:
        slots = Snapshot(root).slots
        for name, tensor, is_number in zip(self._names, tensors, self._are_numbers):
            if is_number and slots[name].key != GOES_ON:
                if tensor.dtype == torch.bool and not self._paths.plan.has_symbolic_flags:
                    self._paths.plan.drop(self._site)
                self._paths.plan.with_numbers.add(self._site)
            slots[name].put(self._paths.numbers.from_tensor(tensor, self._site) if is_number else tensor)

    def close(self, start: Snapshot, root: Any) -> None:
        recorder, plan = self._paths.recorder, self._paths.plan
        if others := [change for change in changes.since(start, root) if change.name not in self._names]:
            if any(not _can_carry(change.old) or change.name in plan.carried[self._site] for change in others):
                plan.drop(self._site)
            plan.carried[self._site] |= {change.name for change in others}
            raise Again
        slots = Snapshot(root).slots
        values = [slots[name].value if name in slots else None for name in self._names]
        if [not is_dense(each) for each in values] != self._are_numbers or not all(map(_can_carry, values)):
            plan.drop(self._site)
        following = [*map(self._tensor, values)]
        # In eager, the next step's write to what it carries would reach whatever else lies in that memory.
        is_written = not recorder.written.isdisjoint(map(storage.storage_identity, [*self._carried, *self._firsts]))
        is_differentiated = plan.has_autograd and any(each.requires_grad for each in following)
        if is_written or is_differentiated or type_of(following) != type_of(self._carried):
            plan.drop(self._site)
        recorder.written |= self._written

        def close_loop() -> list[torch.Tensor]:
            pairs = [[*map(recorder.reference, pair)] for pair in zip(self._carried, following)]
            recorder.when = self._outer
            return [recorder.emit(predicates.loop_end, *pair, like=x) for pair, x in zip(pairs, self._carried)]

        results = recorder.once("end of loop", close_loop)
        recorder.when = self._outer
        recorder.facts.restore(self._facts)
        for result, *others in zip(results, self._firsts, following):
            recorder.sharing.link(result, others, functools.partial(plan.drop, self._site))
        self._put(results, root)


def _can_carry(value: Any) -> bool:
    return is_dense(value) or type(value) in NUMBERS


class _Once(_Variables):
    """A region or a loop as another thread runs it, which is not being traced."""

    def __init__(self, variables: dict[str, Any], frame: FrameType, is_loop: bool) -> None:
        self.variables, self._frame, self._is_loop = variables | {GOES_ON: True}, frame, is_loop
        self._items: Iterator[Any] | None = None

    def over(self, items: Any, is_new: bool) -> None:
        self._items = iter(items)

    def again(self) -> bool:
        if self.variables[GOES_ON] and self._items is not None:
            self._item = next(self._items, _END)
            return self._item is not _END
        return self.variables[GOES_ON]

    def item(self) -> Any:
        return self._item

    def begin(self) -> None:
        pass

    __enter__ = begin

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        self.variables |= _read(self._frame, self.variables.keys() - {RESULT, GOES_ON}) | {GOES_ON: self._is_loop}
        self.variables |= error.changes if isinstance(error, Leave) else {}
        return isinstance(error, Leave)


class Helper:
    """`symbolic` gives what stands for `int`, `len` and their kin, and `identical` stands for `is`."""

    def __init__(self, symbolic: Callable[..., Any], identical: Callable[..., bool]) -> None:
        self._identical = identical
        self.paths: Questions | None = None
        self._symbolic, self._thread = symbolic, threading.get_ident()

    def _tracing(self) -> Questions | None:
        return self.paths if threading.get_ident() == self._thread else None

    def symbolic(self, function: Any) -> Any:
        return self._symbolic(paths, function) if (paths := self._tracing()) else function

    def identical(self, a: Any, b: Any) -> bool:
        return self._identical(paths, a, b) if (paths := self._tracing()) else a is b

    def block(self, site: tuple[Any, ...], stored: list[str], loaded: list[str]) -> Any:
        return self._open(Block, Site(*site), stored, loaded, sys._getframe(1))

    def loop(self, site: tuple[Any, ...], stored: list[str], loaded: list[str]) -> Any:
        return self._open(Loop, Site(*site), stored, loaded, sys._getframe(1))

    def _open(self, kind: type, site: Site, stored: list[str], loaded: list[str], frame: FrameType) -> Any:
        variables = _read(frame, stored) | {RESULT: None}
        if not (paths := self._tracing()):
            return _Once(variables, frame, kind is Loop)
        # A function of the frame's code leads a snapshot to the globals and the methods that it names.
        code = frame.f_code
        namer = FunctionType(code, frame.f_globals, closure=tuple(CellType() for _ in code.co_freevars))
        return kind(paths, site, variables, (_read(frame, sorted({*loaded} - {*stored})), namer), frame)


def _read(frame: FrameType, names: Any) -> dict[str, Any]:
    found = frame.f_locals
    return {name: found.get(name, UNBOUND) for name in names}
