"""One attempt to trace a call, and the attempts that it takes until a plan has learnt enough."""

import contextlib
import enum
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import sympy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxhlo import python_state
from fxhlo.adapters import autograd, tracing
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.patching import intercepted
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Captured, SizeFacts, Source, fidelity, locations
from fxhlo.capture.decisions import unsigned
from fxhlo.capture.exporting import capture_call
from fxhlo.capture.graphs import leaves, map_leaves, type_of
from fxhlo.capture.tracing import Tracer
from fxhlo.options import Options
from fxhlo.options.lowerings import Lowerings
from fxhlo.passes.strides import VIEW_OR_COPY
from fxhlo.python_state import others
from fxhlo.python_state.snapshot import Snapshot, is_library
from fxhlo.signature import Role, objects
from fxhlo.tracing import (
    arrays,
    constructors,
    exits,
    habits,
    higher_order,
    inspection,
    packed_weights,
    products,
    quantized,
    rewriting,
    sequences,
    sparse,
    syntax,
)
from fxhlo.tracing.blocks import Helper, Items
from fxhlo.tracing.known_sizes import KnownSizes
from fxhlo.tracing.late_state import LateState
from fxhlo.tracing.plan import MODEL, Again, Plan, Site
from fxhlo.tracing.questions import Questions
from fxhlo.tracing.stand_ins import lend_fake_weights
from fxhlo.tracing.tables import SETTINGS, is_setting
from fxhlo.tracing.tape import TapeRecorder
from fxhlo_maps import schemas
from fxhlo_maps.errors import UNTRACED, UnsupportedError
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import Guard
from fxhlo_maps.rules.control.paths import expect

_MOST_ATTEMPTS = 500
_DECOMPOSED_WRONGLY = [torch.ops.aten.multilabel_margin_loss_forward.default]  # it counts the targets' padding
_FIXED_OUTPUTS = (type(None), int, float, complex, str, bytes, enum.Enum, type, torch.dtype, torch.device)


def capture(
    model: Any,
    step: Callable[..., Any],
    example: Any,
    dynamic_shapes: Any,
    options: Options,
    plan: Plan,
    trained: Sequence[torch.Tensor] | None = None,
    finish: Callable[[TapeRecorder, Any], Any] = lambda recorder, outputs: outputs,
) -> Captured:
    """Trace `step`, which calls the model. With `trained` parameters, it is a training step, and runs with gradients.

    `finish` may record more, and gives the outputs.
    """
    helper = Helper(habits.symbolic, inspection.identical)
    late: LateState | None = others.current().late
    refusal = None  # of that state, which stands if it cannot be carried after all

    def joined(*args: Any, **kwargs: Any) -> Any:
        assert helper.paths
        call = functools.partial(objects.call, step, *args, **kwargs)
        return helper.paths.call(MODEL, late.around(helper.paths.recorder, call) if late else call, model, args, kwargs)

    def traced(holder: Any, function: Any, given: Any, shapes: Any, run: Callable[..., Any]) -> Captured:
        trace = Trace(holder, function, given, shapes, options, plan, trained is not None)
        helper.paths = trace.paths
        try:
            with trace.recording() as call:
                return trace.captured(run(trace, *call))
        finally:
            helper.paths = None

    def once(around: Callable[..., Any]) -> Captured:
        holder = python_state.owner_of(model)
        function = model.forward if isinstance(model, torch.nn.Module) else model
        return traced(
            holder,
            function,
            example,
            dynamic_shapes,
            lambda trace, *call: finish(trace.recorder, around(joined, *call)),
        )

    def repeatedly(module: torch.nn.Module, args: Any, shapes: Any) -> Captured:
        return traced(module, module.forward, (args, {}), shapes, lambda _, *call: locations.run(module.forward, *call))

    with internals.one_trace_at_a_time(), internals.exporting_quietly():
        functions = functions_of(model)
        identities = {*syntax.identity_sites(functions)}
        attempts = itertools.count()
        while True:
            plan.is_single |= next(attempts) == _MOST_ATTEMPTS
            try:
                with rewriting.rewritten(functions, plan.sites | identities, helper) as left:
                    tests = (test for function in left for test in syntax.identity_tests(function.__code__))
                    plan.has_symbolic_flags = not any(type(test.argval) is bool for test in tests)
                    route = python_state.Route(once, repeatedly, joined, trained or (), plan.has_symbolic_flags)
                    with inspection.with_eagers_types(functions):
                        return replace(python_state.capture(model, example, route), late_state=late or None)
            except Again:
                pass
            except UnsupportedError as error:
                changes = error.changes if isinstance(error, python_state.StateError) else None
                if changes and not late and (late := LateState(model, changes)):
                    refusal = error
                elif changes is not None and dynamic_shapes and not (plan.fixes_sizes or trained):
                    plan.fixes_sizes, late, refusal = True, others.current().late, refusal or error
                elif not plan.retreat():
                    if refusal:
                        raise refusal from None
                    raise


def functions_of(model: Any) -> list[FunctionType]:
    """Those of the user's that it can reach."""
    found = (each for each in Snapshot(model).objects.values() if type(each) is FunctionType)
    return [each for each in found if not is_library(each.__globals__.get("__name__"))]


class Trace:
    def __init__(
        self, holder: Any, function: Any, example: Any, shapes: Any, options: Options, plan: Plan, is_training: bool
    ) -> None:
        """`holder` is the module whose weights the function has, if it has any."""
        self.model = torch.nn.Module() if holder is None else holder
        self.options, self.plan, self.is_training = options, plan, is_training
        self.call = capture_call(function, example[0], example[1], shapes)
        self.tracer = Tracer(self.call.facts.examples, self.call.facts.ranges, stays_whole=lambda op: True)
        self.recorder = TapeRecorder(self.tracer, self.model, plan)
        self._inputs = dict(zip((source.name for source in self.call.sources), pytree.tree_leaves(example)))
        self.paths = Questions(self.recorder, self._inputs)

    @contextlib.contextmanager
    def recording(self) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        """Gives the args and the kwargs to call the model with."""
        paths, has_autograd = self.paths, self.plan.has_autograd
        try:
            with contextlib.ExitStack() as stack:
                has_gradients = self.is_training or torch.is_grad_enabled()
                stack.enter_context(autograd.tracing(self.tracer.sandbox, has_autograd, has_gradients))
                if has_autograd:
                    self._prepare_autograd(stack)
                stack.enter_context(self.recorder)
                lend_fake_weights(self.model, self.recorder, self.is_training, self._setting)
                for context in (
                    self.recorder.facts.without_renaming(),
                    tracing.answering(self.tracer.sandbox.env, paths.answer),
                    fidelity.as_in_eager(),
                    self.tracer.decisions.watching(self.tracer.sandbox.env),
                    *(family.allowed(paths) for family in (habits, arrays, exits, higher_order, inspection)),
                    *(family.allowed() for family in (constructors, sequences, sparse)),
                    packed_weights.allowed(self.recorder, self.model),
                    *map(self._joining_calls, (site for site in self.plan.sites if site.kind == "module")),
                ):
                    stack.enter_context(context)
                if self.plan.knows_sizes or self.plan.known_tables:
                    stack.enter_context(KnownSizes(paths))
                yield self._arguments()
        except Exception as error:
            if isinstance(error, NameError):
                paths.notice_unbound(error)
            paths.keep_symbolic(error)
            where = locations.line_of(error, "\n  at {file}:{line}\n    {code}")
            if isinstance(error, UnsupportedError):
                raise UnsupportedError(f"{error}{where}") from error.__cause__ or error
            what = "the model and its gradient" if self.is_training else "the model"
            cause = next(iter(str(error).strip().splitlines()), "")
            raise UnsupportedError(f"{what} cannot be traced: {type(error).__name__}: {cause}{where}") from error

    def _prepare_autograd(self, stack: contextlib.ExitStack) -> None:
        named = [op for op in self.options.named_ops() if schemas.is_composite(op)]
        # Where an option names a part of a product, such as `bmm`, both passes are to hold the parts that eager runs.
        detours = Lowerings(self.options, self.call.facts).detours - {*named}
        kernels: dict[Any, Any] = {torch.ops.aten.max_pool1d.default: habits.max_pool}
        kernels |= {op: functools.partial(self.recorder.keep_whole, op) for op in named}
        kernels |= {op: functools.partial(self.recorder.note_view_or_copy, op) for op in VIEW_OR_COPY - {*named}}
        if self.is_training:
            kernels |= {op: kernel for op, kernel in products.KERNELS.items() if op not in detours}
        stack.enter_context(autograd.above_autograd(kernels))
        stack.enter_context(autograd.with_own_formulas(_DECOMPOSED_WRONGLY))
        if any(parameter.is_cuda for parameter in self.model.parameters()):
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # a GPU's fused kernels save what only they can read

    def _joining_calls(self, site: Site) -> contextlib.AbstractContextManager[None]:
        def forward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self.paths.call(site, lambda: original(*args, **kwargs), original, args, kwargs)

        return intercepted(site.owner, "forward", forward)

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        structure, fakes = self.call.structure, [*map(self.recorder.stand_in, self.call.sources)]
        for fake in fakes if self.plan.fixes_sizes else ():
            [*map(int, getattr(fake, "shape", ()))]
        for fake, example in zip(fakes, self._inputs.values()) if not self.is_training else ():
            if getattr(example, "requires_grad", False):
                fake.requires_grad_()
        fakes = [
            self._table(name, example, x, self.plan.read_tables[name]) if name in self.plan.known_tables else x
            for (name, example), x in zip(self._inputs.items(), fakes)
        ]
        given = [*structure.boxed(fakes).items()]
        return [argument for _, argument in given[: structure.positional]], dict(given[structure.positional :])

    def _setting(self, source: Source, fake: Any) -> Any:
        plan = self.plan
        is_known = SETTINGS in plan.known_tables and is_setting(source) and source.name not in plan.written_tables
        return self._table(source.name, source.example, fake, plan.read_tables[SETTINGS]) if is_known else fake

    def _table(self, name: str, example: torch.Tensor, fake: torch.Tensor, line: str) -> torch.Tensor:
        constant = self.recorder.tables.lend(name, example)
        is_same = (fake.view([*map(int, fake.shape)]) == constant).all()
        self.recorder.emit(expect, is_same, True, self.paths.untraced_message(line))
        return constant

    def captured(self, outputs: Any) -> Captured:
        recorder, graph, sources = self.recorder, self.recorder.graph, []
        flat, tree = pytree.tree_flatten(outputs)
        recorder.add_assertions()
        graph.output([recorder.reference(recorder.without_data(_as_output(leaf))) for leaf in flat])
        self.paths.make_checks()
        for node in graph.nodes:
            if any(map(sizes.is_symbolic, leaves((node.args, node.kwargs)))):
                node.args, node.kwargs = map_leaves(self._replaced, (node.args, node.kwargs))
        for node, source in recorder.sources.items():
            if source.role is Role.CONSTANT and not node.users:
                graph.erase_node(node)
            elif source.role is Role.CONSTANT and self.is_training and source.example.grad_fn is not None:
                raise UnsupportedError(
                    f"{source.name} was computed from parameters before the call; do that in forward"
                )
            else:
                sources.append(self._as_traced(source, node.meta["val"]) if source.is_input else source)
        checks = graph.find_nodes(op="call_function", target=expect)
        return Captured(
            graph,
            sources,
            replace(self.call.structure, outputs=tree),
            self._facts(),
            model=self.model,
            shows_contiguous=True,
            is_from_our_tracer=True,
            is_partial=any(node.args[2].startswith(UNTRACED) for node in checks),
        )

    def _as_traced(self, source: Source, traced: Any) -> Source:
        """An input whose size the model has fixed keeps its name for it, so that a guard can name the line."""
        declared = type_of(source.example)
        shape = getattr(declared, "shape", [declared])
        return source if not sizes.symbols_in(*shape).isdisjoint(self._fixed()) else source._replace(example=traced)

    def _fixed(self) -> dict[sympy.Symbol, int]:
        """The sizes that the user has declared dynamic, and the model has needed as numbers."""
        facts = self.call.facts
        declared = [symbol for symbol in facts.examples if symbol in facts.names or not facts.may_be_fixed]
        return {symbol: size for symbol in declared if isinstance(size := self._replaced(symbol), int)}

    def _facts(self) -> SizeFacts:
        """What the call said about sizes, and all that the trace has assumed since."""
        facts, sandbox = self.call.facts, self.tracer.sandbox
        traced = self.tracer.new_guards()
        guards, names = [*facts.guards, *traced], dict(facts.names)
        lines = {guard: os.path.basename(self.paths.lines.get(guard, "")) for guard in traced}
        decisions = self.tracer.decisions.taken()
        fixed = {}
        for symbol, size in self._fixed().items():
            # Sizes that an op has found equal are fixed together, by a guard on any one of them.
            pins = [guard for guard in lines if _fixes_at(guard, size)]
            cause = next(iter(pins or [guard for guard in reversed(lines) if symbol in guard.free_symbols]), None)
            line = lines.get(cause, "")
            follows_data = self.plan.knows_sizes or self.plan.known_tables  # which another trace takes afresh
            if self.is_training or (cause in self.paths.needed_by_ops and not follows_data):
                raise UnsupportedError(
                    f"{names.get(symbol, 'a size')} was declared dynamic, but the model needs it to be {size}"
                    f"{f' at {line}' * bool(line)}. Leave it out of dynamic_shapes, or use Dim.AUTO"
                )
            fixed[names.get(symbol, "a size")] = size, line
            decisions.append(Guard(sympy.Eq(unsigned(symbol), size), line))
        for symbol in facts.examples:
            if (size := self._replaced(symbol)) == symbol:
                continue
            if symbol in names and getattr(size, "is_Symbol", False):
                names.setdefault(size, names[symbol])
            if symbol in facts.declared:
                low, high = facts.ranges[symbol]
                guards += [size >= (low or 0)] + ([] if high is None else [size <= high])
        decisions += [Guard(unsigned(self._replaced(guard)), line) for guard, line in lines.items() if line]
        ranges = internals.ranges_of(sandbox.env.var_to_range) | facts.ranges
        guards = list(map(self._replaced, guards))
        facts = replace(facts, guards=guards, decisions=decisions, layouts=self.tracer.decisions.layouts())
        return replace(facts, ranges=ranges, names=names, fixed=fixed)

    def _replaced(self, size: Any) -> Any:
        """A size or a condition, without the symbols that the trace has since found equal to something else."""
        if not sizes.is_symbolic(size):
            return size
        return sizes.substituted(
            size, {symbol: internals.expression(self.tracer.sandbox.number(symbol)) for symbol in size.free_symbols}
        )


def _fixes_at(guard: Any, size: int) -> bool:
    """Whether this is an equation in one symbol, which holds at this size."""
    is_equation = isinstance(guard, sympy.Eq) and len(guard.free_symbols) == 1
    return (
        is_equation
        and (guard.lhs - guard.rhs).is_polynomial()
        and sizes.substituted(guard, dict.fromkeys(guard.free_symbols, size)) is True
    )


def _as_output(leaf: Any) -> Any:
    if type(leaf) is quantized.Quantized:
        raise UnsupportedError(
            "the model returns a tensor of a quantised dtype; dequantise it, or return its int_repr()"
        )
    is_tensor = isinstance(leaf, torch.Tensor) and not tracing.is_traceable_wrapper_subclass(leaf)
    if not (is_tensor or isinstance(leaf, (*_FIXED_OUTPUTS, *internals.SYMBOLIC))):
        kind = "list whose length comes from data" if isinstance(leaf, Items) else type(leaf).__name__
        raise UnsupportedError(
            f"the model returns a {kind}, which no result of a module can stand for; return a tensor"
        )
    return leaf
