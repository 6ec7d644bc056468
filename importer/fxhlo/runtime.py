"""Runs a module: checks the call, compiles once for each set of sizes, and carries the state over."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from fxhlo import data_checks, guards, modules
from fxhlo.lower import Lowered
from fxhlo.narrowing import fitted
from fxhlo.pjrt import HOST, Device
from fxhlo.repeats import Repeat, is_plain
from fxhlo.signature import Slot
from fxhlo.tying import overlap
from fxhlo.weights import Store
from fxhlo_maps.errors import InputError
from fxhlo_maps.hlo import sizes

EXECUTABLES_KEPT = 64
_CALLS_KEPT = 1024


class BoundedCache:
    """Keeps the entries used last. Threads that want the same missing entry wait for one of them to make it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock, self._making = threading.Lock(), threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        with self._making:
            entry = self._entries[key] if key in self._entries else make()
            with self._lock:
                self._entries[key] = entry
                if len(self._entries) > self._limit:
                    self._entries.popitem(last=False)
        return entry


class Runtime:
    def __init__(self, lowered: Lowered, device: Any) -> None:
        self.lowered, self.signature, self.device_choice = lowered, lowered.signature, device
        self.store = Store(lowered)
        self.lock = threading.RLock()
        self.executables = BoundedCache(EXECUTABLES_KEPT)
        self._calls = BoundedCache(_CALLS_KEPT)
        self._input_names = lowered.structure.input_names()
        rest = self.signature.arguments[len(self.store.names) :]
        self._inputs = [slot for slot in rest if slot.name in self._input_names]
        self._extra_sizes = rest[len(self._inputs) :]
        results = list(enumerate(self.signature.results))
        self._measured = [(index, slot.number) for index, slot in results if slot.role == "size"]
        self._has_status = any(slot.role == data_checks.STATUS for _, slot in results)
        self._written = {
            slot.replaces: index for index, slot in results if slot.replaces and slot.replaces not in self.store.state
        }
        computed = {slot.name: index for index, slot in results if slot.role == "output"}
        self._outputs = [(name, computed.get(name)) for name in lowered.structure.output_names()]
        self._unflatten = lowered.structure.unflatten
        self._numbers = {index for index, slot in results if slot.number is not None}
        wide = {slot.name: slot.narrowed_from for _, slot in results if slot.role == "output" and slot.number is None}
        self._narrowed = [(position, wide[name]) for position, (name, _) in enumerate(self._outputs) if wide.get(name)]
        self._is_dynamic = any(slot.role == "size" or slot.shape_label for slot in rest)
        self._is_plain = is_plain(lowered)
        self._repeat: Repeat | None = None

    @functools.cached_property
    def device(self) -> Device:
        return self.device_choice if isinstance(self.device_choice, Device) else Device(self.device_choice)

    @functools.cached_property
    def source(self) -> bytes:
        with self.lock:
            return modules.to_bytes(self.lowered.module)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (repeat := self._repeat) and not kwargs and repeat.fit(args):
            return self._unflatten(repeat.run(self._weights() if self.store.names else (), args))
        inputs, values, key = self.bind(args, kwargs)
        # State is one value, and a call consumes it. Calls of a program without state may overlap.
        with self.lock if self.store.state else contextlib.nullcontext():
            arrays, values, key = self.device_arguments(inputs, values, key)
            executable = self.executables.get(key, lambda: self._compile(values))
            if self._is_plain and not kwargs:
                self._repeat = Repeat(self.device, executable, args)
            results = self.device.run(executable, arrays)
            self.store.carry_over(results)
            if self._has_status and (status := self.device.get(results[-1], HOST).item()):
                data_checks.raise_failed_check(self.lowered.module, status)
            return self._deliver(inputs, results)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], guards.Sizes, Hashable]:
        """The checked inputs by name, the sizes that they give, and what tells their executable from others."""
        inputs = dict(zip(self._input_names, self.lowered.structure.flatten(args, kwargs)))
        given = [inputs[slot.name] for slot in self._inputs]
        values, key = self._calls.get(_kinds(given), lambda: self._solve(given))
        self.lowered.input_rules.check(inputs)
        for name in self._written:
            _check_writable(name, inputs)
        return inputs, values, key

    def _solve(self, given: Sequence[Any]) -> tuple[guards.Sizes, Hashable]:
        for slot, x in zip(self._inputs, given):
            if isinstance(x, torch.Tensor) and (flaw := _flaw(x)):
                raise InputError(f"{slot.name}: expected a dense tensor with values, but got one {flaw}")
        values = guards.solve_sizes(self.signature, list(zip(self._inputs, given)))
        return values, self._key(values)

    def _key(self, values: guards.Sizes) -> Hashable:
        """An int input that no shape depends on is left out, so that a new value needs no new executable."""
        slots = [slot.substituted(values) for slot in (*self._inputs, *self._extra_sizes)]
        return tuple(slot.number if slot.role == "size" else slot.sizes for slot in slots)

    def device_arguments(
        self, inputs: Mapping[str, Any], values: guards.Sizes, key: Hashable
    ) -> tuple[list[Any], guards.Sizes, Hashable]:
        """All the arguments of `@main`. Each size that depends on data is measured by the part that computes it."""
        put = self.device.put
        arrays = self._weights() + [
            put(
                fitted(slot, inputs[slot.name] if slot.number is None else torch.tensor(inputs[slot.name], device=HOST))
            )
            for slot in self._inputs
        ]
        if not self._extra_sizes:
            return arrays, values, key
        for index, symbol in self._measured:
            stage = self.executables.get((index, key), functools.partial(self._compile, values, index))
            (count,) = self.device.run(stage, arrays + self._size_arrays(values))
            values = {**values, symbol: self.device.get(count, HOST).item()}
            guards.check_sizes(self.signature, values, {symbol.name: "measured from the data"})
            key = self._key(values)
        return arrays + self._size_arrays(values), values, key

    def _weights(self) -> list[Any]:
        with self.lock:
            return self.store.arrays(self.device).copy()

    def _size_arrays(self, values: guards.Sizes) -> list[Any]:
        """A size that is not measured yet is not read either."""
        numbers = [sizes.substituted(slot.number, values) for slot in self._extra_sizes]
        tensors = [torch.tensor(number if isinstance(number, int) else 0, device=HOST) for number in numbers]
        return list(map(self.device.put, map(fitted, self._extra_sizes, tensors)))

    def static_module(self, values: guards.Sizes, only_result: int | None = None) -> bytes:
        """The module that XLA compiles for these sizes."""
        if not self._is_dynamic:
            return self.source
        return modules.to_bytes(
            self.refined([slot.substituted(values) for slot in self.signature.arguments], only_result)
        )

    def refined(self, arguments: Sequence[Slot], only_result: int | None = None) -> Any:
        try:
            return modules.refined(self.source, arguments, only_result)
        except (ValueError, RuntimeError, modules.MLIRError) as error:
            given = ", ".join(map(str, arguments[len(self.store.names) :]))
            raise InputError(f"the program is not valid for {given}: {error}") from error

    def compiled_text(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        with self.lock:
            _, values, key = self.device_arguments(*self.bind(args, kwargs))
        return self.device.text(self.executables.get(key, lambda: self._compile(values)))

    def _compile(self, values: guards.Sizes, only_result: int | None = None) -> Any:
        return self.device.compile(self.static_module(values, only_result))

    def _deliver(self, inputs: Mapping[str, Any], results: Sequence[Any]) -> Any:
        get, fixed = self.device.get, self.lowered.fixed_outputs
        where = next((x.device for x in inputs.values() if isinstance(x, torch.Tensor)), HOST)
        outputs = [
            fixed[name]
            if index is None
            else get(results[index], HOST).item()
            if index in self._numbers
            else get(results[index], where)
            for name, index in self._outputs
        ]
        for position, dtype in self._narrowed:
            outputs[position] = outputs[position].to(dtype)
        if results and len(fixed) == len(outputs):
            results[0].block_until_ready()  # the module may still be reading the caller's memory
        for name, index in self._written.items():
            inputs[name].detach().copy_(get(results[index], inputs[name].device))
        return self._unflatten(outputs)


def _kinds(given: Sequence[Any]) -> Hashable:
    """All that the signature has to know about these arguments."""
    return tuple(
        [
            _flaw(x) or (x.shape, x.dtype) if isinstance(x, torch.Tensor) else x if type(x) is int else None
            for x in given
        ]
    )


def _flaw(x: torch.Tensor) -> str | None:
    """Why XLA could not read this tensor."""
    if x.is_meta:
        return "on the meta device"
    if x.is_nested:
        return "that is nested"
    if x.layout != torch.strided:
        return f"with the layout {x.layout}"
    return None if x.data_ptr() or not x.numel() else f"with no memory of its own (a {type(x).__name__})"


def _check_writable(name: str, inputs: Mapping[str, Any]) -> None:
    tensor = inputs[name]
    if any(step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride())):
        raise InputError(f"{name}: the program writes to it, so it cannot be an expanded tensor")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise InputError(f"{name}: the program writes to it, which torch allows only in inference mode for this tensor")
    for other, argument in inputs.items():
        if other != name and isinstance(argument, torch.Tensor) and overlap(tensor, argument):
            raise InputError(f"{name}: the program writes to it, so it cannot share memory with {other}")
