"""The modules of one program that differ in their bounds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from fxhlo.backends.protocol import Backend
from fxhlo.lowering import Lowered
from fxhlo.runtime.calls import Runtime
from fxhlo.signature import guards
from fxhlo_maps.errors import BoundError

Result = TypeVar("Result")


def over_one_store(modules: Sequence[Lowered], backend: Backend) -> list[Runtime]:
    return beside(Runtime(modules[0], backend), modules[1:])


def bounded(runtime: Runtime, bounds: Mapping[str, Any]) -> list[Runtime]:
    """One for each combination of these bounds, the smallest first, over a copy of the current state."""
    first, *others = map(runtime.bounded, guards.chosen_bounds(runtime.signature, bounds))
    return beside(runtime.derived(first), others)


def beside(first: Runtime, others: Sequence[Lowered]) -> list[Runtime]:
    """That runtime, and one over its store for each of these modules."""
    weights = first.lowered.weights
    return [first, *(Runtime(replace(each, weights=weights), first.backend, first.store) for each in others)]


def first_that_fits(runtimes: Sequence[Runtime], attempt: Callable[[Runtime], Result]) -> Result:
    """A call that is above a bound changes no state, so the next module can take it."""
    for runtime in runtimes[:-1]:
        try:
            return attempt(runtime)
        except BoundError:
            continue
    return attempt(runtimes[-1])


def call(runtimes: Sequence[Runtime], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return first_that_fits(runtimes, lambda runtime: runtime.call(args, kwargs))
