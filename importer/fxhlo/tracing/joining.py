"""Makes one Python state of those that two sides of a decision have left."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxhlo.adapters import storage
from fxhlo.adapters import torch_internals as internals
from fxhlo.capture.graphs import type_of
from fxhlo.python_state.carrying import NUMBERS
from fxhlo.python_state.holders import Contents, Elements, Fixed, Holder, Items
from fxhlo.python_state.snapshot import Snapshot, is_dense
from fxhlo.python_state.unknown import Unknown
from fxhlo.tracing.plan import Site
from fxhlo.tracing.tape import TapeRecorder

Outcome = dict[Holder, Contents]  # of the holders that a path has changed

# Keys among a region's variables, which no variable of the model can have.
RESULT, GOES_ON = "<result>", "<goes on>"

_VALUES = (str, bytes, complex, torch.device, range, slice, frozenset, *NUMBERS)


class Unjoinable(Exception):
    pass


class Numbers:
    """Python numbers cross the edge of a branch or a loop as tensors."""

    def __init__(self) -> None:
        self._tensors: dict[Any, torch.Tensor] = {}
        self.sites: dict[Any, Site] = {}  # where each symbol was made

    def to_tensor(self, number: Any) -> torch.Tensor:
        if isinstance(number, internals.SYMBOLIC) and (tensor := self._tensors.get(type_of(number))) is not None:
            return tensor
        return torch.scalar_tensor(number, dtype=NUMBERS[type(number)], device="cpu")

    def from_tensor(self, tensor: torch.Tensor, site: Site) -> Any:
        number = tensor.item()
        if isinstance(number, internals.SYMBOLIC):
            self.remember(number, tensor)
            self.sites |= dict.fromkeys(type_of(number).free_symbols, site)
        return number

    def remember(self, number: Any, tensor: torch.Tensor) -> None:
        self._tensors[type_of(number)] = tensor


class Join:
    """Objects that were made on the first side are changed in place. `start` holds those that are older."""

    def __init__(
        self,
        recorder: TapeRecorder,
        numbers: Numbers,
        condition: torch.Tensor,
        site: Site,
        start: Snapshot,
        has_one_name: Callable[[Any], bool],
    ) -> None:
        self._recorder, self._numbers, self._condition, self._site = recorder, numbers, condition, site
        self._old, self._has_one_name = start.objects, has_one_name
        self._parts: dict[int, list[Holder]] = {}
        self._done: dict[tuple[int, int], Any] = {}
        self._partners: dict[int, int] = {}

    def outcomes(self, a: Outcome, b: Outcome, lenient: Callable[[Holder, Any], Any]) -> Outcome:
        """`lenient(holder, key)` gives what stands where two values cannot be joined, or raises."""
        self._parts = Snapshot([[*side.values()] for side in (a, b)]).parts
        joined: Outcome = {}
        for holder in a | b:
            ours, theirs = (side.get(holder, holder.contents) for side in (a, b))
            if ours.keys() != theirs.keys() or (not holder.has_fields and [*ours] != [*theirs]):
                raise Unjoinable
            joined[holder] = {}
            for key in ours:
                try:
                    joined[holder][key] = self._values(ours[key], theirs[key], key == GOES_ON)
                except Unjoinable:
                    joined[holder][key] = lenient(holder, key)
        return joined

    def _values(self, a: Any, b: Any, is_ours: bool = False) -> Any:
        if a is b or type(a) is Unknown:
            return a
        if type(b) is Unknown:
            return b
        if (key := (id(a), id(b))) not in self._done:
            if is_dense(a) and is_dense(b):
                self._done[key] = self._tensors(a, b), a, b
            elif isinstance(a, _VALUES) and type(a) is type(b) and repr(type_of(a)) == repr(type_of(b)):
                return a
            elif type(a) in NUMBERS and NUMBERS[type(a)] == NUMBERS.get(type(b)):
                if NUMBERS[type(a)] == torch.bool and not (is_ours or self._recorder.plan.has_symbolic_flags):
                    raise Unjoinable
                self._recorder.plan.with_numbers.add(self._site)
                tensor = self._tensors(*map(self._numbers.to_tensor, (a, b)))
                self._done[key] = self._numbers.from_tensor(tensor, self._site), a, b
            else:
                return self._objects(a, b)
        return self._done[key][0]

    def _tensors(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        recorder = self._recorder
        node, other = (recorder.nodes.get(storage.identity(each)) for each in (a, b))
        if node and node is other and a.grad_fn is b.grad_fn:  # a write gives one node two histories
            return a
        # Where there is code around to take over, it does better to go on with each shape apart.
        may_differ = self._site.kind in ("op", "call") and a.dim() == b.dim()
        if (a.dtype, a.device) != (b.dtype, b.device) or not (may_differ or type_of(a) == type_of(b)):
            raise Unjoinable
        # What a later write or `view` does can depend on the strides.
        is_laid_out_alike = all(map(internals.is_same_size, _steps(a), _steps(b))) or self._site.kind in ("op", "call")
        if not (
            is_laid_out_alike
            and (self._site.kind == "call" or recorder.changed.isdisjoint(map(storage.identity, (a, b))))
        ):
            raise Unjoinable
        joined = torch.where(self._condition, a, b) if type_of(a) == type_of(b) else self._of_two_shapes(a, b)
        if a.requires_grad != b.requires_grad:
            recorder.partly_differentiated[storage.identity(joined)] = self._site
        made = [each for each in (a, b) if isinstance(each, internals.FakeTensor)]
        recorder.sharing.link(joined, made, functools.partial(recorder.plan.drop, self._site))
        return joined

    def _of_two_shapes(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Padded to hold either, and then cut to a size that comes from data."""
        whole = [m if internals.is_same_size(m, n) else torch.sym_max(m, n) for m, n in zip(a.shape, b.shape)]
        gaps = ([gap for size, most in zip(x.shape, whole) for gap in (most - size, 0)][::-1] for x in (a, b))
        joined = torch.where(self._condition, *map(torch.constant_pad_nd, (a, b), gaps))
        for axis, pair in enumerate(zip(a.shape, b.shape)):
            if not internals.is_same_size(*pair):
                size = torch.where(self._condition, *map(self._numbers.to_tensor, pair)).item()
                torch._check(size >= 0)
                torch._check(size <= whole[axis])
                joined = joined.narrow(axis, 0, size)
        return joined

    def _objects(self, a: Any, b: Any) -> Any:
        if type(a) is not type(b):
            raise Unjoinable
        if isinstance(a, tuple) and len(a) == len(b):
            items = [*map(self._values, a, b)]
            return type(a)(items) if type(a) is torch.Size or hasattr(a, "n_fields") else tuple.__new__(type(a), items)
        if type(a) in (list, dict) and (id(a) in self._old) != (id(b) in self._old):
            old = a if id(a) in self._old else b
            if self._has_one_name(old):  # then a copy of it will do
                a, b = (type(each)(each) if each is old else each for each in (a, b))
                self._parts |= {id(each): [(Items if type(a) is dict else Elements)(each)] for each in (a, b)}
        ours, theirs = (self._parts.get(id(each), []) for each in (a, b))
        is_new = id(a) not in self._old and id(b) not in self._old
        # Two names for one list on one side must not be names for two lists on the other.
        is_paired = self._partners.setdefault(id(a), id(b)) == id(b) and self._partners.setdefault(id(b), id(a)) == id(
            a
        )
        if not (is_new and is_paired and ours and len(ours) == len(theirs)):
            raise Unjoinable
        self._done[id(a), id(b)] = a, a, b
        try:
            for mine, other in zip(ours, theirs):
                if isinstance(mine, Fixed) or [*mine.contents] != [*other.contents]:
                    raise Unjoinable
                mine.write({key: self._values(value, other.contents[key]) for key, value in mine.contents.items()})
        except Unjoinable:
            del self._done[id(a), id(b)]
            raise
        return a


def _steps(x: torch.Tensor) -> list[Any]:
    return [0 if internals.is_same_size(size, 1) else step for size, step in zip(x.shape, x.stride())]
