"""From a captured program to `@main`: lays out the arguments and results around the walk."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from jax.extend.mlir import ir

from fxhlo.capture import Captured, Source, graphs
from fxhlo.lowering import assumptions, constants, diagnostics
from fxhlo.lowering.walker import Walker
from fxhlo.lowering.weights import Weights, find_origins
from fxhlo.options import Options
from fxhlo.options.lowerings import Lowerings
from fxhlo.passes import Prepared
from fxhlo.signature import Role, Signature, Slot, attributes, size_symbol
from fxhlo.signature.signature import RANDOM_STATE, order, updates_of
from fxhlo_maps import hlo
from fxhlo_maps.calling import number_type
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.hlo.builder import Builder, Site
from fxhlo_maps.hlo.calls import remove_unused_composites
from fxhlo_maps.targets import OpSet

# A constant with more elements than this is an argument, so that the text stays readable.
LARGEST_INLINE_CONSTANT = 256
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class Lowered:
    """A module, and all that is needed to call it like the model."""

    template: Any  # the module, less its large constants
    signature: Signature
    weights: Weights
    traced: tuple[Captured, Options] | None = None  # what it was made from, until it is saved
    checks: Any = None  # a second module, which only our own calls run: see `checks.for_runtime`
    ops: OpSet | None = None  # those that the consumer has
    refusal: UnsupportedError | None = None  # why a dynamic module cannot be written in those


def lower(captured: Captured, prepared: Prepared, lowerings: Lowerings) -> Lowered:
    with Builder().active() as builder:
        builder.examples = captured.facts.examples
        builder.narrow = lowerings.options.bundle.narrow
        builder.layout = lowerings.options.layout
        builder.has_loops = (ops := lowerings.options.ops) is None or "while" in ops
        builder.scope.is_checked = lowerings.options.checks is not False
        try:
            lowered = _Main(captured, lowerings, builder).build(prepared)
        except ir.MLIRError as error:  # a rule's ops are verified only once the module is whole
            first = error.error_diagnostics[0]
            source = diagnostics.source_of(first.location)
            raise UnsupportedError(f"a lowering made invalid StableHLO: {first.message}{source}") from error
        remove_unused_composites(lowered.template)
    return lowered


class _Main:
    def __init__(self, captured: Captured, lowerings: Lowerings, builder: Builder) -> None:
        self.captured, self.sources, self.facts = captured, captured.sources, captured.facts
        self.lowerings, self.options, self.builder = lowerings, lowerings.options, builder
        self.arguments: list[tuple[Slot, Value]] = []
        self.results: list[tuple[Slot, Value]] = []
        self.state: dict[str, int] = {}
        self.names = builder.size_names  # of the sizes that the host knows
        self.fixed_outputs: dict[str, Any] = {}
        self.baked: dict[str, torch.Tensor] = {}

    def build(self, prepared: Prepared) -> Lowered:
        self._refuse_repeated_names()
        written = set(prepared.written)
        inputs = [self._input(source, index in written) for index, source in enumerate(self.sources)]
        self._define_sizes()

        walker = Walker(self.lowerings)
        walker.require_guards("assumed while rewriting in-place ops and regions")
        outputs = graphs.leaves(walker.walk(prepared.graph, inputs))
        if walker.diagnostics:
            raise diagnostics.summary(walker.diagnostics) from walker.diagnostics[0].error

        self.builder.locate(Site())
        names = self.captured.structure.output_names()
        for name, output in zip(names, outputs):
            self._output(name, output)
        for index, update in sorted(dict(zip(prepared.written, outputs[len(names) :], strict=True)).items()):
            source = self.sources[index]
            self._update(source.name, hlo.with_shape(update, inputs[index].shape), is_state=not source.is_input)
        self._add_random_state()
        self._add_size_arguments()
        return self._finish(prepared)

    def _refuse_repeated_names(self) -> None:
        structure = self.captured.structure
        for names in (structure.input_names(), structure.output_names()):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise UnsupportedError(f"two inputs or two outputs would both be named {repeated[0]}; rename a key")

    def _input(self, source: Source, is_written: bool) -> Any:
        kind = graphs.type_of(source.example)
        if isinstance(source.example, torch.SymInt):
            self._argument(Slot(source.name, Role.INPUT, torch.int64, (), number=kind))
        if not isinstance(kind, TensorType):
            return kind
        if kind.dtype not in hlo.DTYPES or source.example.layout != torch.strided:
            raise UnsupportedError(
                f"{source.name}: StableHLO has no type for a {source.example.layout} {kind.dtype} tensor"
            )
        if not source.is_input and not is_written:
            is_small = source.role is Role.CONSTANT and source.example.numel() <= LARGEST_INLINE_CONSTANT
            is_baked = self.options.weights == "constants" or source.name in self.lowerings.inlined_weights
            if is_baked and source.example.is_meta:
                raise UnsupportedError(f"{source.name} is on the meta device, so it has no values to bake in")
            if is_baked or (is_small and not source.example.is_meta):
                self.baked[source.name] = source.example.detach().clone()  # the model's own may change later
                return constants.constant(source.name, self.baked[source.name])
        return self._argument(Slot(source.name, source.role, kind.dtype, kind.shape))

    def _argument(self, slot: Slot) -> Value:
        value = self.builder.argument(TensorType(slot.sizes, slot.dtype))
        self.arguments.append((slot, value))
        return value

    def _define_sizes(self) -> None:
        """Read each symbol from the first axis that gives it alone, else one such as `2*n + 1`, else an int."""
        axes = [(size, slot, value, axis) for slot, value in self.arguments for axis, size in enumerate(slot.sizes)]
        numbers = [(slot.number, slot, value, None) for slot, value in self.arguments if slot.number is not None]
        for size, slot, value, axis in sorted(axes, key=lambda each: not isinstance(each[0], sympy.Symbol)) + numbers:
            if (linear := sizes.as_linear(size)) and linear.symbol not in self.names:
                default = re.sub(r"\W", "_", slot.name if axis is None else f"{slot.name}_dim{axis}")
                self.names[linear.symbol] = self.facts.names.get(linear.symbol) or self._unused(default)
                hlo.define_from_argument(linear, value, axis)

    def _unused(self, name: str, is_argument: bool = False) -> str:
        taken = {*self.names.values(), *self.facts.names.values()}
        taken |= {source.name for source in self.sources} if is_argument else set()
        while name in taken:
            name += "_"
        return name

    def _output(self, name: str, output: Any) -> None:
        if isinstance(output, Value):
            self.results.append((Slot(name, Role.OUTPUT, _result_dtype(name, output), output.shape), output))
        elif sizes.is_symbolic(output):
            value = hlo.as_value(output, _NUMBER_DTYPES[number_type(output)])
            self.results.append((Slot(name, Role.OUTPUT, value.dtype, (), number=output), value))
        else:
            self.fixed_outputs[name] = output

    def _update(self, name: str, value: Value, is_state: bool) -> None:
        if is_state:
            self.state[name] = len(self.results)
        self.results.append((Slot(name, Role.UPDATE, _result_dtype(name, value), value.shape, replaces=name), value))

    def _add_random_state(self) -> None:
        if (state := self.builder.random_state) is not None:
            if any(source.name == RANDOM_STATE and not source.is_input for source in self.sources):
                raise UnsupportedError(f"the model has a weight named {RANDOM_STATE}, as the generator's state is")
            self.arguments.append((Slot(RANDOM_STATE, Role.RANDOM_STATE, state.dtype, state.shape), state))
            self._update(RANDOM_STATE, hlo.next_random_state(state), is_state=True)

    def _add_size_arguments(self) -> None:
        """A size that comes from data is also a result, so that the runtime can measure it first."""
        requested = dict(self.builder.size_arguments)
        for index, (slot, value) in enumerate(self.arguments):
            if slot.number in requested:  # an int input that shapes depend on
                self.builder.merge_arguments(requested.pop(slot.number), value)
                self.arguments[index] = (Slot(slot.name, Role.SIZE, slot.dtype, (), number=slot.number), value)
        needed = sizes.symbols_in(*requested, *(hlo.resolved(size) for slot, _ in self.results for size in slot.sizes))
        measured = [symbol for symbol in self.builder.measured if symbol in needed and symbol not in self.names]
        for number, symbol in enumerate(measured):
            self.names[symbol] = name = self._unused(f"count{number}", is_argument=True)
            value = self.builder.measured[symbol]
            self.results.append((Slot(name, Role.SIZE, value.dtype, (), number=symbol), value))
        for size, value in requested.items():
            name = str(self._named(size))
            self.arguments.append((Slot(name, Role.SIZE, value.dtype, (), number=size), value))

    def _named(self, size: Any) -> Any:
        size = hlo.resolved(size)
        return sizes.substituted(
            size, {s: size_symbol(self.names[s]) for s in sizes.symbols_in(size) & self.names.keys()}
        )

    def _named_slot(self, slot: Slot) -> Slot:
        if slot.number is None and sizes.is_static(slot.sizes):
            return slot
        shape = tuple(map(self._named, slot.sizes))
        return Slot(slot.name, slot.role, slot.dtype, shape, slot.replaces, self._named(slot.number))

    def _finish(self, prepared: Prepared) -> Lowered:
        self.arguments.sort(key=lambda each: order(each[0]))
        arguments, results = (tuple(self._named_slot(s) for s, _ in side) for side in (self.arguments, self.results))
        signature = Signature(
            arguments,
            results,
            updates_of(arguments, results, self.state),
            assumptions.ranges(self.facts, self.names),
            assumptions.guards(self.facts, prepared, self.builder, self._named),
            self.captured.structure,
            assumptions.input_rules(self.captured, prepared),
            self.fixed_outputs,
        )
        module = self.builder.finish(
            [(value, row) for (_, value), row in zip(self.arguments, attributes.of_arguments(signature))],
            [(value, attributes.of_slot(slot)) for (_, value), slot in zip(self.results, results)],
        )
        return Lowered(module, signature, self._weights(signature), ops=self.options.op_set)

    def _weights(self, signature: Signature) -> Weights:
        given = {source.name: source.example for source in self.sources if not source.is_input}
        tensors = {name: x.detach().clone() if name in self.state else x.detach() for name, x in given.items()}
        if signature.draws:
            tensors[RANDOM_STATE] = hlo.initial_random_state(int(torch.randint(2**63 - 1, (), device="cpu")))
        followed = [] if self.options.weights == "constants" else [name for name in given if name not in self.state]
        holders = self.captured.holders
        return Weights(tensors | self.baked, holders, find_origins(self.captured.model, given, holders, followed))


def _result_dtype(name: str, value: Value) -> torch.dtype:
    if value.dtype is torch.float4_e2m1fn_x2:
        raise UnsupportedError(f"{name} holds pairs of float4, which a module gives only as bytes; view it as uint8")
    return value.dtype
