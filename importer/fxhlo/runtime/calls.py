"""Runs a module: checks the call, compiles once for each set of sizes, and carries the state over."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxhlo.backends import process
from fxhlo.backends.pjrt import Pjrt
from fxhlo.backends.protocol import HOST, Backend, Executable
from fxhlo.lowering import Lowered
from fxhlo.runtime import caches, padding
from fxhlo.runtime.fast_path import FastPath
from fxhlo.runtime.inputs import Binder, Call
from fxhlo.runtime.plan import Part, Plan
from fxhlo.runtime.rebinding import rebound
from fxhlo.runtime.store import Store
from fxhlo.signature import Sizes, guards
from fxhlo.transforms import bounding, finishing, large_constants, modules, refinement
from fxhlo.transforms.narrowing import fitted
from fxhlo_maps.errors import UNTRACED, InputError, UntracedError
from fxhlo_maps.hlo import Shape, sizes


class Runtime:
    """A module on a back end. Several may share one `store`: what one writes, the others then read."""

    def __init__(self, lowered: Lowered, backend: Backend, store: Store | None = None) -> None:
        self.lowered, self.signature, self.backend = lowered, lowered.signature, backend
        self.store = store or Store(lowered.weights, [self.signature], backend)
        self.lock = self.store.lock  # it also guards the modules' context
        self.bind = Binder(self.signature)
        self.executables = caches.BoundedCache(caches.EXECUTABLES_KEPT)
        self._checking_executables = caches.BoundedCache(caches.EXECUTABLES_KEPT)
        self._shapes = caches.BoundedCache(caches.CALLS_KEPT)
        self._stored = [slot.name for slot in self.signature.stored]
        self._outputs = [(name, self.signature.outputs.get(name)) for name in self.signature.structure.output_names()]
        self._unflatten = self.signature.structure.unflatten
        self._fast_path: FastPath | None = None

    def derived(
        self, lowered: Lowered | None = None, backend: Backend | None = None, afresh: Collection[str] = ()
    ) -> "Runtime":
        """One with a copy of the current state, less what starts `afresh`. `reset` takes both to the same place."""
        lowered, backend, store = lowered or self.lowered, backend or self.backend, self.store
        with self.lock:
            state = [name for name in store.state if name in lowered.weights.tensors and name not in afresh]
            kept = [name for name in state if name in self.signature.state]
            others = {name: store.current(name) for name in state if name not in kept}  # another module writes these
            weights = lowered.weights.updated({name: store.initial[name] for name in kept} | others)
            weights = replace(weights, origins=weights.origins.given(others))
            runtime = Runtime(replace(lowered, weights=weights), backend)
            runtime.store.set_state({name: store.current(name) for name in kept})
        if lowered.template is self.lowered.template and backend is self.backend:
            runtime.executables, runtime._checking_executables = self.executables, self._checking_executables
        return runtime

    def with_weights(self, tensors: Mapping[str, torch.Tensor]) -> "Runtime":
        weights, given = rebound(self.lowered.weights, self.store, tensors)
        return self.derived(replace(self.lowered, weights=weights), afresh=given)

    def specialized(self, values: Sizes) -> "Runtime":
        """One with modules of its own, in which these sizes are fixed."""
        signature, lowered = self.signature.specialized(values), self.lowered
        template = self.static_module(lowered.template, values)
        refinement.update_shapes(template, signature)
        checks = lowered.checks and self.static_module(lowered.checks, values)
        return self.derived(finishing.finished(replace(lowered, template=template, checks=checks, signature=signature)))

    def bounded(self, bounds: Mapping[str, int]) -> Lowered:
        with self.lock:
            lowered = bounding.bounded(self.lowered, bounds)
        return lowered if lowered is self.lowered else finishing.finished(lowered)

    def snapshot(self) -> Lowered:
        """What makes a program whose state at import is this one's current state."""
        with self.lock:
            tensors = {name: self.store.current(name) for name in self.lowered.weights.tensors}
        return replace(self.lowered, weights=self.lowered.weights.updated(tensors))

    @functools.cached_property
    def _plan(self) -> Plan:
        with self.lock:
            return Plan(self.lowered, self.backend)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if process.lost_its_threads:
            process.refuse_after_fork()
        if (fast := self._fast_path) and not kwargs and fast.fits(args):
            return self._unflatten(fast.run(self.store.arrays(self._stored) if self.store.initial else (), args))
        call, plan, has_state = self.bind(args, kwargs), self._plan, bool(self.store.state)
        # State is one value, and a call consumes it. Calls of a program without state may overlap.
        with self.lock if has_state else contextlib.nullcontext():
            arrays, call = self._arguments(call)
            if plan.first:
                self._check_first(plan.first, arrays, call)
            executable = self._executable(plan.whole, call)
            if plan.has_fast_path and not (kwargs or has_state) and isinstance(self.backend, Pjrt):
                self._fast_path = FastPath(self.backend, executable, args)
            with process.uninterrupted() if has_state else contextlib.nullcontext():
                results = executable(arrays + plan.constants)
                self.store.carry_over(self.signature.state, results)
            if plan.whole_has_status:
                self._raise_for(self.backend.get(results[-1]))
            return self._deliver(call, results)

    def compile_for(self, call: Call) -> None:
        """Ahead of the call, unless its sizes come from its data."""
        if not self.signature.measured:
            self._executable(self._plan.whole, call)

    def static_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[torch.Tensor]]:
        """The dumped module at this call's sizes, and copies of its arguments. The state does not advance.

        A bounded module still takes padded arguments, but crops its results.
        """
        with self.lock:
            tensors, call = self.arguments(args, kwargs)
            module = large_constants.written_out(self.lowered.template, self.lowered.weights.tensors)
            module = finishing.for_one_call(self.lowered, self.static_module(module, call.sizes))
            if self.signature.bounds is not None:
                bounding.crop_results(module, self._real_shapes(call, self._counts(call, tensors)))
            return module, tensors

    def fitting(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Runtime":
        """Itself, or else it raises for the call. The state does not advance."""
        call = self.bind(args, kwargs)
        if self.signature.measured:
            self._real_shapes(call, self._counts(call, self.arguments(args, kwargs)[0]))
        return self

    def _counts(self, call: Call, tensors: Sequence[torch.Tensor]) -> dict[int, Any]:
        """The size results of a bounded module, each from a run that updates nothing."""
        arrays = [*map(self.backend.put, tensors), *self._plan.constants]
        return {at: self._executable(self._plan.measuring, call, at)(arrays)[0] for at in self.signature.measured}

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[torch.Tensor], Call]:
        with self.lock:
            arrays, call = self._arguments(self.bind(args, kwargs))
            return [self.backend.get(array).clone() for array in arrays], call

    def compiled_text(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        with self.lock:
            _, call = self._arguments(self.bind(args, kwargs))
        return self.backend.text(self._executable(self._plan.whole, call))

    def _arguments(self, call: Call) -> tuple[list[Any], Call]:
        """All the arguments of `@main`. Each size that depends on data is measured by the part that computes it."""
        signature, put = self.signature, self.backend.put
        arrays = self.store.arrays(self._stored)
        for slot in signature.inputs:
            given = call.inputs[slot.name]
            tensor = fitted(slot, given if slot.number is None else torch.tensor(given, device=HOST))
            arrays.append(put(padding.padded(slot, tensor)))
        if not signature.derived_sizes:
            return arrays, call
        for index, symbol in signature.measured.items() if signature.bounds is None else ():
            stage = self._executable(self._plan.measuring, call, index)
            call = self._measured(call, symbol, *stage(arrays + self._size_arrays(call.sizes) + self._plan.constants))
        return arrays + self._size_arrays(call.sizes), call

    def _measured(self, call: Call, symbol: Any, count: Any) -> Call:
        values = {**call.sizes, symbol: self.backend.get(count).item()}
        guards.check_sizes(self.signature, values, {symbol.name: "measured from the data"})
        return Call(call.inputs, values, self.signature.key(values))

    def _real_shapes(self, call: Call, results: Mapping[int, Any] | Sequence[Any]) -> list[Shape]:
        """Of the results of a bounded module, which has measured its own sizes."""
        for index, symbol in self.signature.measured.items():
            call = self._measured(call, symbol, results[index])
        return self._shapes.get(
            frozenset(call.sizes.items()),
            lambda: [slot.substituted(call.sizes).sizes for slot in self.signature.results],
        )

    def _size_arrays(self, values: Sizes) -> list[Any]:
        """A size that is not measured yet is not read either."""
        slots = self.signature.derived_sizes
        numbers = [sizes.substituted(slot.number, values) for slot in slots]
        tensors = [torch.tensor(number if isinstance(number, int) else 0, device=HOST) for number in numbers]
        return list(map(self.backend.put, map(fitted, slots, tensors)))

    def _check_first(self, part: Part, arrays: list[Any], call: Call) -> None:
        if part.backend is not self.backend:
            arrays = [part.backend.put(self.backend.get(array)) for array in arrays]
        self._raise_for(part.backend.get(self._executable(part, call)(arrays + self._plan.constants)[-1]))

    def _raise_for(self, status: torch.Tensor) -> None:
        if number := int(status):
            message = self._plan.messages[number - 1]
            raise (UntracedError if message.startswith(UNTRACED) else InputError)(message)

    def _executable(self, part: Part, call: Call, only_result: int | None = None) -> Executable:
        def compiled() -> Executable:
            static = self.static_module(part.module, call.sizes, only_result)
            if part is not self._plan.first:
                finishing.for_one_call(self.lowered, static)
            if self._plan.constants:
                large_constants.make_arguments(static, self._plan.large)
            return part.backend.executable(static)

        kept = self._checking_executables if part is self._plan.first else self.executables
        return kept.get(call.key if only_result is None else (only_result, call.key), compiled)

    def static_module(self, module: Any, values: Sizes | None, only_result: int | None = None) -> Any:
        """A copy of one of this program's modules in a context that no other thread touches, for any sizes given."""
        with self.lock:
            source = modules.to_bytes(module)
        module = modules.parse(source)
        if only_result is not None:
            modules.keep_result(module, only_result)
        if values is None or not self.signature.is_dynamic:
            return module
        arguments = [slot.substituted(values) for slot in self.signature.arguments]
        try:
            return refinement.refined(module, arguments)
        except (ValueError, RuntimeError, modules.MLIRError) as error:
            given = ", ".join(map(str, arguments[len(self._stored) :]))
            raise UntracedError(f"the program is not valid for {given}: {error}") from error

    def _deliver(self, call: Call, results: Sequence[Any]) -> Any:
        get, signature, inputs = self.backend.get, self.signature, call.inputs
        shapes = None if signature.bounds is None else self._real_shapes(call, results)
        where = next((x.device for x in inputs.values() if isinstance(x, torch.Tensor)), HOST)

        def real(index: int, device: torch.device) -> torch.Tensor:
            tensor = get(results[index], device)
            return tensor if shapes is None else padding.cropped(tensor, shapes[index])

        def output(index: int) -> Any:
            slot = signature.results[index]
            if slot.number is not None:
                return get(results[index]).item()
            tensor = real(index, where)
            return tensor if slot.narrowed_from is None else tensor.to(slot.narrowed_from)

        outputs = [signature.fixed_outputs[name] if index is None else output(index) for name, index in self._outputs]
        if results and not signature.outputs:
            self.backend.wait(results[0])  # the module may still be reading the caller's memory
        for name, index in signature.written.items():
            inputs[name].detach().copy_(real(index, inputs[name].device))
        return self._unflatten(outputs)
