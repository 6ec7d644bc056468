"""Traces a program's model again for a call that its module does not hold for. All the modules share one store."""

import contextlib
import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxhlo import python_state, strategies
from fxhlo.adapters import torch_internals as internals
from fxhlo.capture import Captured, exporting
from fxhlo.capture.shape_specs import with_general_sizes
from fxhlo.options import Options
from fxhlo.pipeline import import_captured
from fxhlo.python_state.gists import Gists
from fxhlo.python_state.others import Others, beside
from fxhlo.python_state.snapshot import Slot, Snapshot
from fxhlo.runtime import Runtime
from fxhlo.runtime.inputs import Binder
from fxhlo.signature import Role, objects
from fxhlo.signature.structure import as_call
from fxhlo.tracing.late_state import LateState
from fxhlo_maps.errors import Error, InputError, UnsupportedError, UntracedError

_TRACES_KEPT = 32
_CAPTURES = (
    strategies.capture_model,
    strategies.capture_small_sizes,
    strategies.capture_one_path,
    strategies.capture_known_sizes,
)
_numbers = itertools.count(1)  # of all programs, since several may share a store
Call = tuple[Sequence[Any], Mapping[str, Any]]


class Changes:
    """What all the traces so far have changed in Python."""

    def __init__(self) -> None:
        self.left_out: dict[str, set[str | None]] = {}
        self.slots: dict[str, Slot] = {}  # of those
        self.late: LateState | None = None
        self.need_our_tracer = False
        self.outdated: UntracedError | None = None  # what led to the last trace that changed more than those before it
        self._held: dict[str, Any] = {}  # by the model itself, in each of those slots
        self._carried: set[str] = set()
        self._caches: dict[str, tuple[int, ...]] = {}

    def add(self, captured: Captured) -> bool:
        """Whether it changes more."""
        before = self._count()
        for name, (slot, gist) in captured.left_out.items():
            self.slots[name] = slot
            self._held.setdefault(name, _held_in(slot))
            self.left_out.setdefault(name, set()).add(gist)
        self.late, self._caches = captured.late_state, captured.caches | self._caches
        self.need_our_tracer |= captured.is_from_our_tracer
        self._carried |= captured.carried | {each.name for each in captured.sources if each.name in (self.late or ())}
        return self._count() > before

    def is_unset(self, name: str) -> bool:
        """Not once eager has run the model and set it, since then a trace sees it."""
        return _held_in(self.slots[name]) is self._held[name]

    def _count(self) -> int:
        return len(self._carried) + sum(min(len(gists), 2) for gists in self.left_out.values())

    def require_the_same_caches(self, captured: Captured) -> None:
        """A new trace starts without them, where eager might go on with those that an earlier call has made."""
        for name, shape in captured.caches.items():
            if self._caches.get(name, shape) != shape:
                raise UnsupportedError(
                    f"the model keeps {name} from call to call, and its shape depends on which call came first. Make "
                    "it in __init__, or call the model once at its largest size before the import"
                )


class Traces:
    def __init__(
        self,
        first: Runtime,
        model: Any,
        example: Any,
        dynamic_shapes: Any,
        options: Options,
        captures: Sequence[Callable[..., Captured]] = _CAPTURES,
        changes: Changes | None = None,
    ) -> None:
        """`captures` are tried in turn, until one gives a module that holds for the call.

        Programs over one store have the same `changes`.
        """
        self._captures = captures
        self._first, self._model, self._shapes, self._options = first, model, dynamic_shapes, options
        # Only its shapes are needed, and it may be large.
        self._example = internals.pytree.tree_map_only(torch.Tensor, _hollow, objects.boxed(as_call(*example)))
        self._has_gradients = torch.is_grad_enabled()
        self._changes = changes or Changes()
        if first.lowered.traced:
            self._changes.add(first.lowered.traced[0])
        self._runtimes = [first]  # the latest to serve a call comes first
        self._outdated: UntracedError | None = None  # the one of `changes` that these modules came after

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._drop_outdated()
        refusal = self._outdated
        for runtime in self._runtimes:
            try:
                return self._call(runtime, args, kwargs)
            except UntracedError as error:
                refusal = error if runtime is self._first or refusal in (None, self._outdated) else refusal
        assert refusal is not None
        self._declared(args, kwargs, refusal)
        for capture in self._captures:
            with contextlib.suppress(UntracedError):
                return self._call(self._traced(capture, (args, kwargs), refusal), args, kwargs)
        raise refusal

    def _drop_outdated(self) -> None:
        if self._outdated is not self._changes.outdated:
            self._runtimes, self._outdated = [], self._changes.outdated

    def _call(self, runtime: Runtime, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        runtime.signature.structure.require_order(args, kwargs)
        outputs = runtime.call(args, kwargs)
        if not self._runtimes or runtime is not self._runtimes[0]:
            others = [each for each in self._runtimes if each is not runtime]
            self._runtimes = [runtime, *(x for at, x in enumerate(others) if at < _TRACES_KEPT or x is self._first)]
        return outputs

    def _declared(self, args: Sequence[Any], kwargs: Mapping[str, Any], refusal: InputError) -> None:
        """Refuses a call that `dynamic_shapes` does not allow."""
        try:
            self._bind(args, kwargs)
        except Error as error:
            raise error if refusal is self._outdated else refusal from None

    @functools.cached_property
    def _bind(self) -> Binder:
        return declared_calls(self._model, self._example, self._shapes)

    def _traced(self, capture: Callable[..., Captured], call: Call, refusal: UntracedError) -> Runtime:
        first = self._first
        call = first.signature.structure.as_example(*call)
        try:
            with first.lock, self._with_the_programs_state() as names, warnings.catch_warnings(action="ignore"):
                captured = self._beside_the_others(lambda: capture(self._model, *call, self._shapes, self._options))
                lowered = import_captured(self._renamed(captured, names), self._options).lowered
                first.store.admit(lowered.weights, lowered.signature)
                if self._changes.add(captured):  # the others may have taken for a constant what this one changes
                    self._changes.outdated = copy.copy(refusal)  # since one refusal may lead to several traces
                    self._drop_outdated()
        except UnsupportedError as error:
            raise InputError(f"{refusal}\nTracing the model again for this call fails: {error}") from error
        return Runtime(lowered, first.backend, first.store)

    def _beside_the_others(self, capture: Callable[[], Captured]) -> Captured:
        store, changes, owner = self._first.store, self._changes, python_state.owner_of(self._model)
        registered = dict([*owner.named_parameters(), *owner.named_buffers()]) if owner is not None else {}
        known = Others(
            {name: store.slots[name].model_dtype for name in store.state if name not in registered},
            {name: changes.slots[name] for name, gists in changes.left_out.items() if None in gists},
            changes.late and changes.late.holding(store.current),
            changes.need_our_tracer,
        )
        with beside(known):
            captured = capture()
        changes.require_the_same_caches(captured)
        # A trace shows that its results do not depend on what its own first call changes, and on nothing else.
        own = {name: {gist} for name, (_, gist) in captured.left_out.items()}
        doubtful = {
            name: changes.slots[name]
            for name, gists in changes.left_out.items()
            if gists != own.get(name) and changes.is_unset(name)
        }
        if names := doubtful.keys() - known.dropped.keys():
            with beside(known._replace(dropped={**known.dropped, **doubtful})):
                if Gists(capture()).whole != Gists(captured).whole:  # as after a `hasattr`
                    raise UnsupportedError(f"the results depend on whether a call on another path has set {min(names)}")
        return captured

    @contextlib.contextmanager
    def _with_the_programs_state(self) -> Iterator[set[str]]:
        """Gives the names of all that the model holds."""
        store = self._first.store
        with internals.one_trace_at_a_time(), python_state.unchanged(self._model):
            slots = Snapshot(self._model).slots
            for name in store.state:
                if name in slots:
                    slots[name].put(_like(slots[name].value, store.current(name)))
                elif store.slots[name].is_weight and name not in (self._changes.late or ()):
                    raise UnsupportedError(f"{name} is state that the model does not hold itself; set it in __init__")
            with torch.set_grad_enabled(self._has_gradients), torch.random.fork_rng(devices=[]):
                yield set(slots)

    def _renamed(self, captured: Captured, names: set[str]) -> Captured:
        """Each trace numbers its own constants."""
        number, sources = next(_numbers), list(captured.sources)
        for index, source in enumerate(sources):
            if source.name in self._first.store.state and not source.is_input:
                sources[index] = source._replace(role=Role.BUFFER) if source.role is Role.CONSTANT else source
            elif source.role is Role.CONSTANT and source.name not in names:
                sources[index] = source._replace(name=f"{source.name}@{number}")
        return replace(captured, sources=sources)


def declared_calls(model: Any, example: Call, dynamic_shapes: Any) -> Binder:
    """Takes the calls that are like the example, but for the sizes that the user has declared dynamic."""
    with internals.one_trace_at_a_time():
        general = with_general_sizes(model, objects.boxed(example), dynamic_shapes)
        idle = exporting.capture_call(getattr(model, "forward", model), general[0], general[1], dynamic_shapes)
        return import_captured(idle, Options()).bind


def _held_in(slot: Slot) -> Any:
    return slot.holder.read().get(slot.key)


def _hollow(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _like(held: Any, value: torch.Tensor) -> Any:
    if not isinstance(held, torch.Tensor):
        return value.item()
    value = value.to(held.device, held.dtype)
    return torch.nn.Parameter(value, held.requires_grad) if isinstance(held, torch.nn.Parameter) else value
