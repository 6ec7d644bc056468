"""Keeps a model from drawing on Python's and NumPy's random generators, or on an iterator. It gets `Unknown`s."""

import contextlib
import functools
import io
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fxhlo.adapters.patching import assigned, intercepted
from fxhlo.capture import locations
from fxhlo.python_state.snapshot import Snapshot, is_library
from fxhlo.python_state.unknown import Origin, Unknown

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SEEDING = ("seed", "setstate", "set_state")
_LOOKING = ("getstate", "get_state")
_UNIFORM = ("random", "rand", "random_sample", "uniform")
# NumPy's global generator, and the functions that use it without being its methods.
_NUMPYS = np.random.rand.__self__  # type: ignore[attr-defined]
_SHARED = {"random": random.random.__self__, "numpy.random": _NUMPYS}  # type: ignore[attr-defined]
_SHORTHANDS = {id(np.random.seed), id(np.random.sample), id(np.random.ranf)}


class Draws:
    """A generator that the call has seeded gives its real numbers, which are the same in every call."""

    def __init__(self) -> None:
        self.entropy: list[Origin] = []  # where the model has asked the system for some, to seed a new generator
        self.torch_seeded_at = ""
        self._thread: int | None = None
        self._seeded: dict[int, Callable[[], None]] = {}  # what puts each back as it was
        self._lent: set[int] = set()  # the generators that others than the model have used meanwhile

    @contextlib.contextmanager
    def withheld(self, snapshot: Snapshot) -> Iterator[None]:
        """For one call of the model."""
        with contextlib.ExitStack() as undo:
            for module in (random, np.random):
                for name, value in [*vars(module).items()]:
                    if _is_method(value):
                        undo.enter_context(assigned(module, name, self._method(value, f"{module.__name__}.{name}")))
            undo.enter_context(intercepted(np.random, "default_rng", self._new_generator))
            for module in (torch, torch.random):
                undo.enter_context(intercepted(module, "manual_seed", self._seed_torch))
            undo.enter_context(intercepted(random.Random, "seed", self._seed))
            undo.enter_context(intercepted(random, "_urandom", self._system_bytes))
            for slot in snapshot.slots.values() if any(map(_is_source, snapshot.objects.values())) else ():
                if _is_source(slot.value):
                    slot.put(self._stand_in(slot.value, slot.name))
                    undo.callback(slot.put, slot.value)
            shared = {name: (each, _state(each), _restorer(each)) for name, each in _SHARED.items()}
            self._thread, self._lent = threading.get_ident(), set()
            try:
                yield
            finally:
                self._thread = None
                while self._seeded:
                    self._seeded.popitem()[1]()
                # Code that the snapshot has not reached may hold one of their methods.
                missed = [
                    name
                    for name, (each, state, _) in shared.items()
                    if id(each) not in self._lent and _state(each) != state
                ]
                for name in missed:
                    shared[name][2]()
            if missed:
                Unknown(Origin(missed[0], "a line of a library")).need_()

    def _stand_in(self, source: Any, name: str) -> Any:
        if _is_method(source):
            return self._method(source, name)
        return _Generator(source, name, self._method) if isinstance(source, _GENERATORS) else Unknown(Origin(name))

    def _method(self, method: Any, name: str) -> Callable[..., Any]:
        generator, verb = _NUMPYS if id(method) in _SHORTHANDS else method.__self__, method.__name__

        def call(*args: Any, **kwargs: Any) -> Any:
            if not (is_models := self._is_models(sys._getframe(1))):
                self._lent.add(id(generator))
            if not is_models or id(generator) in self._seeded or verb in _LOOKING:
                return method(*args, **kwargs)
            if verb in _SEEDING and any(each is not None for each in (*args, *kwargs.values())):
                self._seeded[id(generator)] = _restorer(generator)
                return method(*args, **kwargs)
            is_uniform = verb in _UNIFORM and not kwargs and len(args) in ((0, 2) if verb == "uniform" else (0,))
            span = (args or (0, 1)) if is_uniform and all(type(each) in (int, float) for each in args) else None
            drawn = Unknown(Origin(name, locations.users_line()), span=span)
            return drawn.need_() if verb == "shuffle" or "out" in kwargs else drawn

        return call

    def _is_models(self, frame: types.FrameType) -> bool:
        """Not another thread's, torch's own, or that of a library that is being imported."""
        is_ours = threading.get_ident() == self._thread and not is_library(frame.f_globals.get("__name__"))
        return is_ours and not any(each.f_code.co_name == "<module>" for each in locations.traced_frames(frame))

    def _new_generator(self, original: Callable[..., Any], seed: Any = None) -> Any:
        if seed is None and self._is_models(_caller()):
            return _Generator(original(0), "numpy.random.default_rng()", self._method)
        return seed if type(seed) is _Generator else original(seed)

    def _seed(self, original: Callable[..., None], generator: Any, a: Any = None, *args: Any, **kwargs: Any) -> None:
        if a is None and self._is_models(_caller()):
            Unknown(Origin("random.Random()", locations.users_line())).need_()
        original(generator, a, *args, **kwargs)

    def _seed_torch(self, original: Callable[[int], Any], seed: int) -> torch.Generator:
        self.torch_seeded_at = locations.users_line()
        return torch.default_generator

    def _system_bytes(self, original: Callable[[int], bytes], count: int) -> bytes:
        if self._is_models(frame := _caller()):
            self.entropy.append(Origin("an unseeded generator", locations.users_line(frame)))
        return original(count)


class _Generator:
    def __init__(self, real: Any, name: str, method: Callable[[Any, str], Any]) -> None:
        self._real, self._name, self._method = real, name, method

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._real, name)
        return self._method(member, f"{self._name}.{name}") if _is_method(member) else member


def _caller() -> types.FrameType:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("fxhlo", "random", "secrets"):
        frame = frame.f_back
    return frame


def _is_method(value: Any) -> bool:
    if id(value) in _SHORTHANDS:
        return True
    return type(value) in (types.MethodType, types.BuiltinMethodType) and isinstance(value.__self__, _GENERATORS)


def _is_source(value: Any) -> bool:
    kind: Any = type(value)
    return _is_source_type(kind) or _is_method(value)


@functools.lru_cache(1024)
def _is_source_type(kind: type) -> bool:
    """An iterator of the user's own class is an object like any other. Python's cannot be put back."""
    is_iterator = hasattr(kind, "__next__") and not issubclass(kind, io.IOBase) and kind is not Unknown
    return issubclass(kind, _GENERATORS) or (is_iterator and is_library(kind.__module__))


def _state(generator: Any) -> bytes:
    return pickle.dumps(
        generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)
    )


def _restorer(generator: Any) -> Callable[[], None]:
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state(legacy=False))
