"""`check`: runs each call on both sides, and compares all that it gives."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from fxhlo import backends, capture, python_state, retracing
from fxhlo.adapters.torch_internals import pytree
from fxhlo.backends.child import Child
from fxhlo.backends.pjrt import Pjrt
from fxhlo.backends.protocol import BackendFailure, ProtocolError
from fxhlo.checking import backward, eager, rounding
from fxhlo.checking.compare import Difference, compare, type_text
from fxhlo.checking.findings import Fault, OutputResult
from fxhlo.checking.probes import WRONG, called
from fxhlo.checking.replay import PRECISIONS, random_states
from fxhlo.checking.report import Report
from fxhlo.checking.reproducer import Reproducer
from fxhlo.checking.trial import Key, Subject, Trial, result_positions
from fxhlo.lowering.diagnostics import describe
from fxhlo.options import Options
from fxhlo.pipeline import import_captured
from fxhlo.python_state.others import Others, beside
from fxhlo.runtime import Runtime, variants
from fxhlo.signature.signature import RANDOM_STATE
from fxhlo.signature.structure import output_leaves
from fxhlo.strategies import capture_known_sizes, capture_model, capture_one_path
from fxhlo.transforms import modules
from fxhlo_maps.errors import Error, UntracedError
from fxhlo_maps.hlo import sizes

_LARGEST_WATCHED_BUFFER = 2**20
_CALLS_AHEAD = 8
# In the order in which they are tried for a call. For the example, the first has been.
_CAPTURES = capture_model, capture_one_path, capture_known_sizes
_CAPTURES_WITH_GRADIENTS = backward.capture, backward.capture_one_path


def check(
    model: Any,
    calls: Sequence[tuple[Sequence[Any], Mapping[str, Any]]],
    dynamic_shapes: Any,
    options: Options,
    every_node: bool,
    precision: str | None,
    gradients: bool,
    timeout: float | None,
    bounds: Mapping[str, Any] | None = None,
) -> Report:
    if precision not in (None, "float32", *PRECISIONS):
        raise ValueError(f'precision must be "bfloat16", "tf32" or "float32", not {precision!r}')
    backend = options.device if options.backend is None else options.backend
    name = backends.name_of(backend or Pjrt(None).device.platform)
    with contextlib.ExitStack() as stack:
        runner = backend if timeout is None else stack.enter_context(Child(backend or name, timeout, options.cache))
        # Eager goes first and raises for bad data, so the module needs no checks that were not asked for.
        found, checks = backends.find(runner, options.cache), bool(options.checks)
        settings = replace(options, backend=found, device=None, cache=None, checks=checks)
        captures = _CAPTURES_WITH_GRADIENTS if gradients else () if isinstance(model, ExportedProgram) else _CAPTURES
        captured, model = _capture(model, calls[0], dynamic_shapes, settings, captures)
        stack.enter_context(eager.restoring_attributes(model))
        checker = _Checker(model, captured, settings, precision if precision in PRECISIONS else None, gradients)
        stack.enter_context(eager.restoring_values(checker.watched))
        bounded = None if bounds is None else variants.bounded(checker.runtime, bounds)
        if type(found) is Pjrt and not bounded:
            stack.enter_context(_compiling_ahead(checker.runtime, calls))
        declared = functools.cache(lambda: retracing.declared_calls(model, calls[0], dynamic_shapes))
        for index, call in enumerate(calls):
            if bounded:
                checker.take_smallest(bounded, *call)
            untried = [*captures[not index :]]
            while not bounded and (untraced := checker.why_untraced(*call)):
                if not untried:
                    raise untraced
                declared()(*call)
                note = f"The module did not hold for call {index + 1}, so the model was traced again."
                checker.notes += [note] * (note not in checker.notes)
                example = checker.signature.structure.as_example(*call)
                with beside(Others(need_our_tracer=captured.is_from_our_tracer)):
                    checker.use(untried.pop(0)(model, *example, dynamic_shapes, settings), settings)
                stack.enter_context(eager.restoring_values(checker.watched))
            if not checker.run(index, *call, every_node):
                break
    return replace(checker.report(name), _is_named=not callable(backend))


@contextlib.contextmanager
def _compiling_ahead(runtime: Runtime, calls: Sequence[Any]) -> Iterator[None]:
    """While eager runs. What fails here fails again in its own call, which reports it."""
    worker = ThreadPoolExecutor(1)
    for call in calls[:_CALLS_AHEAD]:
        with contextlib.suppress(Error):
            worker.submit(runtime.compile_for, runtime.bind(*call))
    try:
        yield
    finally:
        worker.shutdown(cancel_futures=True)


def _capture(
    model: Any, example: Any, dynamic_shapes: Any, options: Options, captures: Sequence[Callable[..., capture.Captured]]
) -> tuple[capture.Captured, Any]:
    """Also gives the model that runs in eager. An `ExportedProgram` needs no `captures`."""
    if captures:
        return captures[0](model, *example, dynamic_shapes, options), model
    if dynamic_shapes is not None:
        raise TypeError("an ExportedProgram has its dynamic shapes already, so dynamic_shapes cannot be given")
    return capture.from_exported(model), model.module()


class _Checker:
    def __init__(
        self, model: Any, captured: capture.Captured, options: Options, precision: str | None, gradients: bool
    ) -> None:
        self.model, self.precision, self.gradients = model, precision, gradients
        self.use(captured, options)
        self.outputs: list[OutputResult] = []
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        self.examined: tuple[int, Trial] | None = None  # the call with a fault, else the first that was searched
        self.is_complete = True
        self._random: set[str] = set()  # the state that earlier calls have left random

    def use(self, captured: capture.Captured, options: Options) -> None:
        """For the calls from here on."""
        self.function = backward.in_eager(self.model, captured) if self.gradients else self.model
        self.runtime = import_captured(captured, options)
        # Eager may put another tensor, such as a longer table, in the place of one that the module reads.
        followed, state = self.runtime.lowered.weights.origins.tensors, self.runtime.signature.state
        self.runtime = self.runtime.with_weights({name: followed[name].detach() for name in followed.keys() - state})
        self.subject, self.signature = Subject(self.runtime.lowered, options, self.precision), self.runtime.signature
        # Small buffers are watched too, in case eager writes to one that the module does not.
        small = {name for name, each in eager.buffers_of(self.model).items() if each.numel() <= _LARGEST_WATCHED_BUFFER}
        names, sources = small | state.keys(), self.subject.captured.sources
        self.watched = {each.name: each.example for each in sources if not each.is_input and each.name in names}

    def take_smallest(self, bounded: Sequence[Runtime], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """XLA tells which module the data fits, since the back end under test may count wrongly."""

        def fitting(runtime: Runtime) -> Runtime:
            self._on_xla(runtime).fitting(args, kwargs)
            return runtime

        chosen = variants.first_that_fits(bounded, fitting)
        self.runtime, self.signature = self.runtime.derived(chosen.lowered), chosen.signature

    def _on_xla(self, runtime: Runtime) -> Runtime:
        state = {name: x for name, x in self._eager_state().items() if name in self.signature.state}
        runtime = runtime.with_weights(state)
        is_xla = type(runtime.backend) is Pjrt and runtime.backend.is_host  # then what it compiles serves the call too
        return runtime if is_xla else runtime.derived(backend=Pjrt("cpu"))

    def why_untraced(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> UntracedError | None:
        """None if the module holds for this call. XLA tells, since the back end under test may be wrong."""
        try:
            self.runtime.bind(args, kwargs)
            if self.subject.captured.model is not None:  # an exported program takes a dict by its keys, in eager too
                self.signature.structure.require_order(args, kwargs)
            if self.subject.captured.is_partial or self.signature.measured:
                self._on_xla(self.runtime).call(*eager.arguments((args, kwargs)))
        except UntracedError as error:
            return error
        return None

    def run(self, number: int, args: Sequence[Any], kwargs: Mapping[str, Any], every_node: bool) -> bool:
        """Whether the back end gave results, so that another call can follow."""
        self.runtime.bind(args, kwargs)
        start, generators = eager.cloned(self._eager_state()), random_states()
        expected = self._expected(number, args, kwargs, start)
        draws = self.signature.draws or not all(map(torch.equal, generators, random_states()))
        inputs = eager.cloned(self.signature.named_inputs(args, kwargs))

        def given(source: capture.Source) -> Any:
            value = (inputs if source.is_input else start).get(source.name, source.example)
            return value if source.is_input or value.shape == source.example.shape else source.example

        # Each call starts from eager's state, so that it inherits no error.
        state = {name: x for name, x in start.items() if name in self.signature.state}
        self.runtime = self.runtime.with_weights(state) if number else self.runtime
        before, trial = self.runtime.derived(), Trial(self.subject, given, expected, draws, self._random)
        try:
            actual = self._call(
                functools.partial(called, self.runtime.call), args, kwargs, lambda: start | self._state_of(self.runtime)
            )
        except BackendFailure as failure:
            self._examine(number, trial, functools.partial(trial.locate, failure), before, (args, kwargs))
            return False

        def judge() -> None:
            trial.judge(actual, every_node and not self.faults)
            if self.signature.draws and self.runtime.backend.is_foreign:
                self._compare_with_xla(trial, actual, before, (args, kwargs), start)

        self._examine(number, trial, judge, before, (args, kwargs))
        for key, value in expected.items():
            is_compared = key in trial.allowed
            difference = trial.differences[key] if is_compared else self._compare_random(key, actual[key], value)
            self.outputs.append(OutputResult(*key, number, type_text(value), difference, trial.allowed.get(key)))
        self._random = {name for name, role in expected.keys() - trial.allowed.keys() if role == "state"}
        return True

    def _compare_with_xla(self, trial: Trial, actual: Any, before: Runtime, call: Any, start: Any) -> None:
        if "stablehlo.custom_call" in modules.op_counts(before.lowered.template):  # which only that back end knows
            return
        xla = before.derived(backend=Pjrt("cpu"))
        trial.compare_draws(actual, self._call(xla.call, call[0], call[1], lambda: start | self._state_of(xla)))
        if not xla.store.current(RANDOM_STATE).equal(self.runtime.store.current(RANDOM_STATE)):
            message = (
                f"{RANDOM_STATE} is not updated rightly, so the next call would draw other numbers than it should."
            )
            trial.unlocated.append(Fault(WRONG, (), 0, message))

    def _expected(self, number: int, args: Any, kwargs: Any, start: Mapping[str, Any]) -> dict[Key, Any]:
        """Eager's results. The buffers that the module only reads are put back, since it shares them."""
        shared = {name: tensor for name, tensor in self.watched.items() if name not in self.signature.state}
        try:
            with eager.restoring_values(shared), python_state.without_draws(self.model):
                expected = self._call(self._in_eager, args, kwargs, lambda: eager.cloned(self._eager_state()))
        except Exception as error:
            raise Error(f"eager PyTorch fails on call {number + 1}: {describe(error)}") from error
        unchanged = [(name, "state") for name in shared if not compare(expected[name, "state"], start[name]).error]
        # A table that grows is no state: the trace has shown that later results do not depend on its growth.
        unchanged += [(name, "state") for name in shared if expected[name, "state"].shape != start[name].shape]
        # A Python float is only as exact as the tensors that it was read from, so it is judged by its effects.
        floats = [
            (name, "state") for name, x in eager.state_of(self.model, self.watched).items() if isinstance(x, float)
        ]
        return {key: value for key, value in expected.items() if key not in (*unchanged, *floats)}

    def _examine(self, number: int, trial: Trial, judge: Callable[[], None], before: Runtime, call: Any) -> None:
        faults: list[Fault] = []
        try:
            with torch.no_grad(), eager.keeping_generators():
                judge()
                faults = trial.search.faults() if trial.search else []
        except ProtocolError:
            raise
        except Exception as error:
            self.is_complete = False
            trial.notes.append(f"The nodes could not all be examined: {describe(error)}")
        if trial.unlocated:
            whole = self._reproducer(trial, before, call)
            faults += [replace(fault, reproducer=whole) for fault in trial.unlocated]
        if trial.search and not self.faults and (faults or not self.examined):
            self.examined = number, trial
        known = {_identity(fault) for fault in self.faults}
        self.faults += [fault for fault in faults if _identity(fault) not in known]
        self.notes += [f"In call {number + 1}: {note}" if number else note for note in trial.notes]

    def _reproducer(self, trial: Trial, runtime: Runtime, call: Any) -> Reproducer | None:
        """Of the whole module, with the results that are wrong first."""
        keys = result_positions(self.signature)
        judged = [key for key in trial.expected if key in keys and key not in trial.random]
        judged.sort(key=lambda key: key not in trial.allowed or trial.differences[key].error <= trial.allowed[key])
        try:
            allowed = {key: trial.expectation.loose(trial.positions[key], rounding.MANY).worst for key in judged}
            expected = [(keys[key], trial.expected[key], allowed[key]) for key in judged]
            return Reproducer.of_call(runtime.derived(backend=Pjrt("cpu")), call[0], call[1], expected)
        except Exception as error:
            trial.notes.append(f"No reproducer could be made of the whole module: {describe(error)}")
            return None

    def _in_eager(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.function(*args, **kwargs)

    def _eager_state(self) -> dict[str, torch.Tensor]:
        state = eager.state_of(self.model, self.watched)
        return {
            name: torch.as_tensor(value, dtype=None if torch.is_tensor(value) else self.watched[name].dtype)
            for name, value in state.items()
        }

    def _state_of(self, runtime: Runtime) -> dict[str, torch.Tensor]:
        store = runtime.store
        return {
            name: store.current(name).to(store.slots[name].model_dtype) for name in store.state if name in self.watched
        }

    def _call(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], state: Callable[[], Mapping[str, Any]]
    ) -> dict[Key, Any]:
        args, kwargs = eager.arguments((args, kwargs))
        inputs = self.signature.named_inputs(args, kwargs)
        outputs, names = output_leaves(function(args, kwargs)), self.signature.structure.output_names()
        if len(outputs) != len(names):
            raise Error(f"it gives {len(outputs)} outputs, but gave {len(names)} when it was captured")
        results = {(name, "output"): value for name, value in zip(names, outputs)}
        results |= {(name, "state"): value for name, value in state().items()}
        results |= {(name, "input"): value for name, value in inputs.items() if name in self.signature.written}
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, results)

    def _compare_random(self, key: Key, actual: Any, expected: Any) -> Difference:
        """A size that comes from data may be random too."""
        results, measured = self.signature.results, {*self.signature.measured.values()}
        is_measured = any(measured & sizes.symbols_in(*slot.sizes) for slot in results if slot.name == key[0])
        if is_measured and (actual.dtype, actual.dim()) == (expected.dtype, expected.dim()):
            return Difference()
        return rounding.without_values(actual, expected)

    def report(self, backend: str) -> Report:
        number, trial = self.examined or (0, None)
        results = trial.search.node_results() if trial and trial.search else {}
        nodes, notes = tuple(results.values()), list(dict.fromkeys(self.notes))
        if random := [node for node in nodes if node.random]:
            unchecked = ", ".join(dict.fromkeys(output.name for output in self.outputs if output.allowed is None))
            notes.append(
                f"The model draws random numbers, first at {random[0].node} ({random[0].source}), and the module's "
                f"are not eager's. Only shape, dtype and NaN could be compared for {unchecked or 'the draws'}. "
                f"The nodes that draw none ({len(nodes) - len(random)}) were each compared on eager's inputs."
            )
        verdicts = trial.search.finder.verdicts if trial and trial.search else {}
        if off := next((results[node] for node, verdict in verdicts.items() if verdict.eager_is_off), None):
            notes.append(
                f"Eager PyTorch itself is off, first at {off.node} ({off.op}, {off.source}): the back end's result "
                f"is {off.own_error:.1e} from eager's there, and agrees with float64."
            )
        if coarse := [fault for fault in self.faults if fault.precision]:
            precision = max((str(fault.precision) for fault in coarse), key=list(PRECISIONS).index)
            notes.append(
                f"Reduced precision would explain the difference in {', '.join(fault.ops for fault in coarse)}. If the "
                f'hardware multiplies in {precision}, check with precision="{precision}" (--precision {precision}).'
            )
        if tiny := [fault.ops for fault in self.faults if fault.kind == "wrong" and fault.meets_subnormals]:
            notes.append(
                f"The inputs or terms of {', '.join(tiny)} hold subnormal numbers, which the back end may take for 0."
            )
        return Report(
            outputs=tuple(self.outputs),
            faults=tuple(self.faults),
            nodes=nodes,
            examined_call=number,
            notes=tuple(notes),
            backend=backend,
            is_complete=self.is_complete,
            _module=trial.subject.module if trial and nodes else None,
        )


def _identity(fault: Fault) -> tuple[str, ...]:
    """Equal for a fault that several calls show."""
    return fault.kind, fault.ops, "" if fault.together else fault.message
