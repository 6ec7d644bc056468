"""Runs a module: checks the call, compiles once for each set of sizes, and carries the state over."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fxhlo import guards, modules, process
from fxhlo.lower import Lowered
from fxhlo.narrowing import fitted
from fxhlo.pjrt import HOST, Device
from fxhlo.repeats import Repeat, is_plain
from fxhlo.signature import Slot
from fxhlo.transforms import checks, constants
from fxhlo.tying import overlap
from fxhlo.weights import Store
from fxhlo_maps import hlo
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


class _Plan:
    """Which of a program's modules a call runs on this device.

    A back end that is not ours gets exactly the module that is dumped, so XLA checks its data beforehand, on the CPU.
    """

    def __init__(self, lowered: Lowered, device: Device) -> None:
        self.measuring = self.whole = lowered.module if device.is_foreign else lowered.template
        self.first, self.checking_device = lowered.checks, device
        self.whole_has_status = any(slot.role == checks.STATUS for slot in lowered.signature.results)
        if lowered.checks is not None and device.is_foreign:
            self.first, self.checking_device = modules.clone(lowered.checks), Device("cpu")
            modules.keep_result(self.first, -1)
            self.first = constants.written_out(self.first, lowered.weights)
            if "stablehlo.custom_call" in modules.op_counts(self.first):
                self.first = None  # only that back end knows what the status depends on
        elif lowered.checks is not None and checks.gives_all(lowered.checks):
            self.first, self.whole, self.whole_has_status = None, lowered.checks, True
        reporting = self.whole if self.whole_has_status else self.first
        self.messages = () if reporting is None else checks.messages_of(reporting)
        running = [module for module in (self.whole, self.first) if module is not None]
        names = sorted({name for module in running for name in constants.named_in(module).values()})
        self.large = {name: lowered.weights[name] for name in names}
        self.constants = [device.put_weight(name, tensor, is_state=False) for name, tensor in self.large.items()]
        self.is_plain = reporting is None and not names and is_plain(lowered)


class Runtime:
    def __init__(self, lowered: Lowered, device: Any) -> None:
        self.lowered, self.signature, self.device_choice = lowered, lowered.signature, device
        self.store = Store(lowered)
        self.lock = threading.RLock()
        self.executables = BoundedCache(EXECUTABLES_KEPT)
        self.checking_executables = BoundedCache(EXECUTABLES_KEPT)
        self._calls = BoundedCache(_CALLS_KEPT)
        self._input_names = lowered.structure.input_names()
        rest = self.signature.arguments[len(self.store.names) :]
        self._inputs = [slot for slot in rest if slot.name in self._input_names]
        self._extra_sizes = rest[len(self._inputs) :]
        results = list(enumerate(self.signature.results))
        self._measured = [(index, slot.number) for index, slot in results if slot.role == "size"]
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
        self._repeat: Repeat | None = None

    @functools.cached_property
    def device(self) -> Device:
        return self.device_choice if isinstance(self.device_choice, Device) else Device(self.device_choice)

    @functools.cached_property
    def _plan(self) -> "_Plan":
        with self.lock:
            return _Plan(self.lowered, self.device)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if process.lost_its_threads:
            process.refuse_after_fork()
        if (repeat := self._repeat) and not kwargs and repeat.fit(args):
            return self._unflatten(repeat.run(self._weights() if self.lowered.weights else (), args))
        inputs, values, key = self.bind(args, kwargs)
        plan, state = self._plan, self.store.state
        # State is one value, and a call consumes it. Calls of a program without state may overlap.
        with self.lock if state else contextlib.nullcontext():
            arrays, values, key = self.device_arguments(inputs, values, key)
            if plan.first is not None:
                self._check_first(arrays, values, key)
            executable = self._executable(plan.whole, values, key)
            if plan.is_plain and not kwargs:
                self._repeat = Repeat(self.device, executable, args)
            with process.uninterrupted() if state else contextlib.nullcontext():
                results = self.device.run(executable, arrays + plan.constants)
                self.store.carry_over(results)
            if plan.whole_has_status:
                self._raise_for(self.device.get(results[-1], HOST))
            return self._deliver(inputs, results)

    def _check_first(self, arrays: list[Any], values: guards.Sizes, key: Hashable) -> None:
        plan = self._plan
        device = plan.checking_device
        if device is not self.device:
            arrays = [device.put(hlo.from_numpy(np.asarray(array))) for array in arrays]
        executable = self._executable(plan.first, values, key, device=device)
        self._raise_for(device.get(device.run(executable, arrays + plan.constants)[-1], HOST))

    def _raise_for(self, status: torch.Tensor) -> None:
        if number := int(status):
            raise InputError(self._plan.messages[number - 1])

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
            stage = self._executable(self._plan.measuring, values, key, index)
            (count,) = self.device.run(stage, arrays + self._size_arrays(values) + self._plan.constants)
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

    def static_module(self, module: Any, values: guards.Sizes, only_result: int | None = None) -> Any:
        """A copy of one of this program's modules, for these sizes."""
        if not self._is_dynamic:
            return self.copy_of(module)
        return self.refined(module, [slot.substituted(values) for slot in self.signature.arguments], only_result)

    def copy_of(self, module: Any) -> Any:
        """In a context of its own, which no other thread touches."""
        with self.lock:
            source = modules.to_bytes(module)
        return modules.parse(source)

    def refined(self, module: Any, arguments: Sequence[Slot], only_result: int | None = None) -> Any:
        try:
            return modules.refined(self.copy_of(module), arguments, only_result)
        except (ValueError, RuntimeError, modules.MLIRError) as error:
            given = ", ".join(map(str, arguments[len(self.store.names) :]))
            raise InputError(f"the program is not valid for {given}: {error}") from error

    def compiled_text(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        with self.lock:
            _, values, key = self.device_arguments(*self.bind(args, kwargs))
        return self.device.text(self._executable(self._plan.whole, values, key))

    def _executable(
        self, module: Any, values: guards.Sizes, key: Hashable, only_result: int | None = None, device: Any = None
    ) -> Any:
        def compiled() -> Any:
            static = self.static_module(module, values, only_result)
            if self._plan.constants:
                constants.make_arguments(static, self._plan.large)
            return (device or self.device).compile(static)

        kept = self.checking_executables if module is self._plan.first else self.executables
        return kept.get(key if only_result is None else (only_result, key), compiled)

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
