"""`check`: runs each call on both sides, and compares all that it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from fxhlo import backends, capture, python_state
from fxhlo.api import import_captured
from fxhlo.checking import eager, rounding
from fxhlo.checking.compare import Difference, compare, type_text
from fxhlo.checking.explain import Call, Explainer, Key
from fxhlo.checking.findings import OutputResult
from fxhlo.checking.replay import random_states
from fxhlo.checking.report import Report
from fxhlo.exporting import capture_model
from fxhlo.lower import RANDOM_STATE
from fxhlo.options import Options
from fxhlo.problems import describe
from fxhlo.program import Program
from fxhlo.structure import as_call
from fxhlo.torch_internals import pytree
from fxhlo_maps.errors import Error, InputError
from fxhlo_maps.hlo import sizes

_LARGEST_WATCHED_BUFFER = 2**20


def check(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    more_inputs: Sequence[tuple[Sequence[Any], Mapping[str, Any] | None]] = (),
    backend: Any = None,
    every_node: bool = False,
    **options: Any,
) -> Report:
    """Import a module, a function or an exported program, run it, and compare what it gives with eager PyTorch.

    `more_inputs` holds an (args, kwargs) pair for each further call of the same module. `backend` is what runs it: see
    `fxhlo.backends.run`. With `every_node`, the nodes are examined even if the outputs agree. The other arguments are
    those of `fxhlo.export`. Eager runs in the caller's grad mode. The model and its inputs are left as they were.
    """
    if isinstance(model, Program):
        raise TypeError("check needs the model or its ExportedProgram, to run in eager, not an imported Program")
    calls = [as_call(args, kwargs), *map(_as_call, more_inputs)]
    settings = Options(**options)
    if backend is not None and settings.device is not None:
        raise ValueError("give either backend or device, not both")
    backend = settings.device if backend is None else backend
    settings = replace(settings, device=backends.device_for(backend, settings.cache), cache=None)
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise TypeError("an ExportedProgram has its dynamic shapes already, so dynamic_shapes cannot be given")
        captured, model = capture.from_exported(model), model.module()
    else:
        captured = capture_model(model, *calls[0], dynamic_shapes)
    checker = _Checker(model, captured, settings, every_node)
    with eager.restoring_attributes(model), eager.restoring_values(checker.watched):
        for index, call in enumerate(calls):
            checker.run(index, *call)
    return checker.report(backend)


def _as_call(call: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not (isinstance(call, list | tuple) and len(call) == 2 and isinstance(call[1], Mapping | None)):
        raise TypeError("more_inputs holds (args, kwargs) pairs, such as ((x,), {}), and kwargs is a dict or None")
    return as_call(*call)


class _Checker:
    def __init__(self, model: Any, captured: capture.Captured, options: Options, every_node: bool) -> None:
        self.model, self.structure = model, captured.structure
        self.program = import_captured(captured, options)
        self.explainer = Explainer(captured, options, every_node)
        self.signature = self.program.signature
        self.written = {slot.replaces: slot for slot in self.signature.results if slot.replaces}
        # Small buffers are watched too, in case eager writes to one that the module does not.
        small = {name for name, each in eager.buffers_of(model).items() if each.numel() <= _LARGEST_WATCHED_BUFFER}
        state = small | self.signature.state.keys()
        sources = self.explainer.captured.sources
        self.watched = {each.name: each.example for each in sources if each.role != "input" and each.name in state}
        self.outputs: list[OutputResult] = []

    def run(self, number: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        start, our_start, generators = eager.cloned(self._eager_state()), self._our_state(), random_states()
        # The module goes first: it shares the buffers that it only reads with the model.
        try:
            actual = self._call(self.program, args, kwargs, lambda: start | self._our_state())
        except InputError as refusal:
            try:
                self._call_eager(number, args, kwargs)
            except Error as failure:
                raise InputError(f"{refusal}\n{failure}") from failure
            raise
        expected = self._call_eager(number, args, kwargs)
        draws = RANDOM_STATE in self.written or not all(map(torch.equal, generators, random_states()))
        for name in start.keys() - self.written.keys():
            if not compare(expected[name, "state"], start[name]).error:
                del expected[name, "state"]
        # A Python float is only as exact as the tensors that it was read from, so it is judged by its effects.
        for name, value in eager.state_of(self.model, self.watched).items():
            if isinstance(value, float):
                expected.pop((name, "state"), None)

        differences = {key: compare(actual[key], value) for key, value in expected.items()}
        inputs = self._named_inputs(args, kwargs)
        call = Call(number, inputs, start, our_start, actual, expected, differences, draws)
        with torch.no_grad():
            allowed = self.explainer.allowed(call)
        for key, value in expected.items():
            difference = differences[key] if key in allowed else self._compare_random(key, actual[key], value)
            self.outputs.append(OutputResult(*key, number, type_text(value), difference, allowed.get(key)))

    def _call_eager(self, number: int, args: Any, kwargs: Any) -> dict[Key, Any]:
        try:
            with python_state.without_draws(self.model):
                return self._call(self.model, args, kwargs, self._eager_state)
        except Exception as error:
            raise Error(f"eager PyTorch fails on call {number + 1}: {describe(error)}") from error

    def _named_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.structure.input_names(), self.structure.flatten(args, kwargs)))

    def _eager_state(self) -> dict[str, torch.Tensor]:
        state = eager.state_of(self.model, self.watched)
        return {
            name: torch.as_tensor(value, dtype=None if torch.is_tensor(value) else self.watched[name].dtype)
            for name, value in state.items()
        }

    def _our_state(self) -> dict[str, torch.Tensor]:
        state = {name: self.program.weights[name] for name in self.watched if name in self.written}
        return {name: value.to(self.written[name].narrowed_from or value.dtype) for name, value in state.items()}

    def _call(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], state: Callable[[], Mapping[str, Any]]
    ) -> dict[Key, Any]:
        args, kwargs = eager.arguments((args, kwargs))
        inputs = self._named_inputs(args, kwargs)
        outputs, names = pytree.tree_leaves(function(*args, **kwargs)), self.structure.output_names()
        if len(outputs) != len(names):
            raise Error(f"it gives {len(outputs)} outputs, but gave {len(names)} when it was captured")
        results = {(name, "output"): value for name, value in zip(names, outputs)}
        results |= {(name, "state"): value for name, value in state().items()}
        written = self.written.keys() - self.signature.state.keys()
        results |= {(name, "input"): value for name, value in inputs.items() if name in written}
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, results)

    def _compare_random(self, key: Key, actual: Any, expected: Any) -> Difference:
        """A size that comes from data may be random too."""
        results = self.signature.results
        measured = {slot.number for slot in results if slot.role == "size"}
        is_measured = any(measured & sizes.symbols_in(*slot.sizes) for slot in results if slot.name == key[0])
        if is_measured and (actual.dtype, actual.dim()) == (expected.dtype, expected.dim()):
            return Difference()
        return rounding.without_values(actual, expected)

    def report(self, backend: Any) -> Report:
        finder, notes = self.explainer.finder, list(dict.fromkeys(self.explainer.notes))
        nodes = tuple(finder.nodes) if finder else ()
        if random := [node for node in nodes if node.random]:
            unchecked = ", ".join(dict.fromkeys(output.name for output in self.outputs if output.allowed is None))
            notes.append(
                f"The model draws random numbers, first at {random[0].node} ({random[0].source}), and the module's "
                f"are not eager's. Only shape, dtype and NaN could be compared for {unchecked or 'the draws'}. "
                f"The nodes that draw none ({len(nodes) - len(random)}) were each compared on eager's inputs."
            )
        if finder and finder.eager_is_off:
            node = finder.eager_is_off[0]
            notes.append(
                f"Eager PyTorch itself is off, first at {node.node} ({node.op}, {node.source}): the back end's result "
                f"is {node.own_error:.1e} from eager's there, and agrees with float64."
            )
        return Report(
            outputs=tuple(self.outputs),
            first_divergence=finder.first if finder else None,
            nodes=nodes,
            examined_call=self.explainer.examined_call,
            notes=tuple(notes),
            backend=backends.name_of(backend or self.program._runtime.device.device.platform),
            _is_named=not callable(backend),
            _module=self.program._lowered.module if nodes else None,
            _reproducer=finder.reproducer if finder else None,
        )
