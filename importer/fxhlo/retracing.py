"""Traces a program's model again for a call that its module does not hold for. All the modules share one store."""

import contextlib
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
from fxhlo.python_state.snapshot import Snapshot
from fxhlo.runtime import Runtime
from fxhlo.runtime.inputs import Binder
from fxhlo.signature import Role, objects
from fxhlo.signature.structure import as_call
from fxhlo_maps.errors import Error, InputError, UnsupportedError, UntracedError

_TRACES_KEPT = 32
_CAPTURES = (strategies.capture_model, strategies.capture_small_sizes, strategies.capture_one_path)
_numbers = itertools.count(1)  # of all programs, since several may share a store
Call = tuple[Sequence[Any], Mapping[str, Any]]


class Traces:
    def __init__(
        self,
        first: Runtime,
        model: Any,
        example: Any,
        dynamic_shapes: Any,
        options: Options,
        captures: Sequence[Callable[..., Captured]] = _CAPTURES,
    ) -> None:
        """`captures` are tried in turn, until one gives a module that holds for the call."""
        self._captures = captures
        self._first, self._model, self._shapes, self._options = first, model, dynamic_shapes, options
        # Only its shapes are needed, and it may be large.
        self._example = internals.pytree.tree_map_only(torch.Tensor, _hollow, objects.boxed(as_call(*example)))
        self._has_gradients = torch.is_grad_enabled()
        self._caches = dict(first.lowered.traced[0].caches) if first.lowered.traced else {}
        self._runtimes = [first]  # the latest to serve a call comes first

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        refusal = None
        for runtime in self._runtimes:
            try:
                return self._call(runtime, args, kwargs)
            except UntracedError as error:
                refusal = error if runtime is self._first else refusal or error
        assert refusal is not None
        self._declared(args, kwargs, refusal)
        for capture in self._captures:
            with contextlib.suppress(UntracedError):
                return self._call(self._traced(capture, (args, kwargs), refusal), args, kwargs)
        raise refusal

    def _call(self, runtime: Runtime, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outputs = runtime.call(args, kwargs)
        if runtime is not self._runtimes[0]:
            others = [each for each in self._runtimes if each is not runtime]
            self._runtimes = [runtime, *(x for at, x in enumerate(others) if at < _TRACES_KEPT or x is self._first)]
        return outputs

    def _declared(self, args: Sequence[Any], kwargs: Mapping[str, Any], refusal: InputError) -> None:
        """Refuses a call that `dynamic_shapes` does not allow."""
        try:
            self._bind(args, kwargs)
        except Error:
            raise refusal from None

    @functools.cached_property
    def _bind(self) -> Binder:
        return declared_calls(self._model, self._example, self._shapes)

    def _traced(self, capture: Callable[..., Captured], call: Call, refusal: InputError) -> Runtime:
        first = self._first
        args, kwargs = first.signature.structure.as_example(*call)
        try:
            with first.lock, self._with_the_programs_state() as names, warnings.catch_warnings(action="ignore"):
                captured = capture(self._model, args, kwargs, self._shapes, self._options)
                self._require_the_same_caches(captured)
                lowered = import_captured(self._renamed(captured, names), self._options).lowered
                first.store.admit(lowered.weights, lowered.signature)
        except UnsupportedError as error:
            raise InputError(f"{refusal}\nTracing the model again for this call fails: {error}") from error
        return Runtime(lowered, first.backend, first.store)

    def _require_the_same_caches(self, captured: Captured) -> None:
        """A new trace starts without them, where eager might go on with those that an earlier call has made."""
        for name, shape in captured.caches.items():
            if self._caches.setdefault(name, shape) != shape:
                raise UnsupportedError(
                    f"the model keeps {name} from call to call, and its shape depends on which call came first. Make "
                    "it in __init__, or call the model once at its largest size before the import"
                )

    @contextlib.contextmanager
    def _with_the_programs_state(self) -> Iterator[set[str]]:
        """Gives the names of all that the model holds."""
        store = self._first.store
        with internals.one_trace_at_a_time(), python_state.unchanged(self._model):
            slots = Snapshot(self._model).slots
            for name in store.state:
                if name in slots:
                    slots[name].put(_like(slots[name].value, store.current(name)))
                elif store.slots[name].is_weight:
                    raise UnsupportedError(f"{name} is state that started as None, or that the model no longer has")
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


def _hollow(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _like(held: Any, value: torch.Tensor) -> Any:
    if not isinstance(held, torch.Tensor):
        return value.item()
    value = value.to(held.device, held.dtype)
    return torch.nn.Parameter(value, held.requires_grad) if isinstance(held, torch.nn.Parameter) else value
