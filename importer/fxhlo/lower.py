"""From a captured program to `@main`: lays out the arguments and results around the walk."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch

from fxhlo import assumptions, graphs, modules, narrowing, origins, passes, problems
from fxhlo.capture import Captured, Source
from fxhlo.decompose import Lowerings
from fxhlo.guards import InputRules
from fxhlo.options import Options
from fxhlo.origins import Origins
from fxhlo.signature import WEIGHT_ROLES, Signature, Slot, size_symbol
from fxhlo.structure import Structure
from fxhlo.transforms import checks, constants
from fxhlo.tying import merge_tied_weights, refuse_overlapping_state
from fxhlo.walk import Walker
from fxhlo_maps import hlo
from fxhlo_maps.calling import number_type
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.hlo.builder import Builder, Site
from fxhlo_maps.hlo.calls import remove_unused_composites

# A constant with more elements than this is an argument, so that the text stays readable.
LARGEST_INLINE_CONSTANT = 256
RANDOM_STATE = "random_state"
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class Lowered:
    """A module, and all that is needed to call it like the model."""

    template: Any  # the module, less its large constants
    signature: Signature
    structure: Structure
    input_rules: InputRules
    fixed_outputs: Mapping[str, Any]  # outputs that are not computed, such as None, by name
    weights: Mapping[str, torch.Tensor]  # every parameter, buffer and constant, by the name of its argument
    state_dict_names: Mapping[str, str]  # for each, the weight that holds it: tied names share one
    origins: Origins = field(default_factory=lambda: Origins({}))
    traced: tuple[Captured, Options] | None = None  # what it was made from, until it is saved
    checks: Any = None  # a second module, which only our own calls run: see `checks.for_runtime`

    @property
    def module(self) -> Any:
        return constants.written_out(self.template, self.weights)


def lower(captured: Captured, options: Options) -> Lowered:
    with Builder().active() as builder:
        builder.examples = captured.facts.examples
        builder.narrow = options.bundle.narrow
        builder.scope.is_checked = options.checks is not False
        try:
            lowered = _Main(captured, options, builder).build()
        except modules.MLIRError as error:  # a rule's ops are verified only once the module is whole
            first = error.error_diagnostics[0]
            place = modules.place(first.location)
            raise UnsupportedError(f"a lowering made invalid StableHLO: {first.message}{place}") from error
        remove_unused_composites(lowered.template)
    if builder.narrow:
        lowered = narrowing.narrowed(lowered, is_checked=options.checks is not False)
    return _with_checks(replace(lowered, traced=(captured, options)), options.checks)


def _with_checks(lowered: Lowered, option: bool | None) -> Lowered:
    module, signature = lowered.template, lowered.signature
    if option:
        checks.add_status(module, signature.updates)
        status = Slot(checks.STATUS, checks.STATUS, torch.int32, ())
        return replace(lowered, signature=replace(signature, results=(*signature.results, status)))
    if checks.has_marks(module):
        lowered = replace(lowered, checks=checks.for_runtime(module, signature.updates))
        checks.remove_marks(module)
    return lowered


class _Main:
    def __init__(self, captured: Captured, options: Options, builder: Builder) -> None:
        self.captured, self.holders = merge_tied_weights(captured)
        self.options, self.builder = options, builder
        self.sources, self.facts = self.captured.sources, self.captured.facts
        self.arguments: list[tuple[Slot, Value]] = []
        self.results: list[tuple[Slot, Value]] = []
        self.names = builder.size_names  # of the sizes that the host knows
        self.fixed_outputs: dict[str, Any] = {}
        self.baked: dict[str, torch.Tensor] = {}

    def build(self) -> Lowered:
        lowerings = Lowerings(self.options, self.facts)
        prepared = passes.prepare(self.captured.graph, lowerings)
        written = sorted({*prepared.written, *self.captured.updated})
        refuse_overlapping_state(self.sources, written)
        self._refuse_ambiguous_names(written)
        read_only = {i: source for i, source in enumerate(self.sources) if source.role != "input" and i not in written}
        graph = passes.adapt(prepared.graph, lowerings, read_only, self.captured.model)
        self.inlined = lowerings.inlined_weights
        inputs = [self._input(source, index in written) for index, source in enumerate(self.sources)]
        self._define_sizes()

        walker = Walker(lowerings)
        walker.require_guards("assumed while rewriting in-place ops and regions")
        outputs = graphs.leaves(walker.walk(graph, inputs))
        if walker.problems:
            raise problems.summary(walker.problems) from walker.problems[0].error

        self.builder.locate(Site())
        names = self.captured.structure.output_names()
        for name, output in zip(names, outputs):
            self._output(name, output)
        updates = dict(zip([*self.captured.updated, *prepared.written], outputs[len(names) :], strict=True))
        for index in written:
            self._update(self.sources[index].name, hlo.with_shape(updates[index], inputs[index].shape))
        self._add_random_state()
        self._add_size_arguments()
        return self._finish(prepared)

    def _refuse_ambiguous_names(self, written: Sequence[int]) -> None:
        """Calls go by name, and an update whose name is a weight's is taken for that weight's."""
        structure = self.captured.structure
        for names in (structure.input_names(), structure.output_names()):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise UnsupportedError(f"two inputs or two outputs would both be named {repeated[0]}; rename a key")
        weights = {source.name for source in self.sources if source.role != "input"} | {RANDOM_STATE}
        for source in (self.sources[index] for index in written):
            if source.role == "input" and source.name in weights:
                raise UnsupportedError(
                    f"the program writes to the input {source.name}, which has the name of a weight; rename one of them"
                )

    def _input(self, source: Source, is_written: bool) -> Any:
        kind = graphs.type_of(source.example)
        if isinstance(source.example, torch.SymInt):
            self._argument(Slot(source.name, "input", torch.int64, (), number=kind))
        if not isinstance(kind, TensorType):
            return kind
        if kind.dtype not in hlo.DTYPES or source.example.layout != torch.strided:
            raise UnsupportedError(
                f"{source.name}: StableHLO has no type for a {source.example.layout} {kind.dtype} tensor"
            )
        if source.role != "input" and not is_written:
            is_small = source.role == "constant" and source.example.numel() <= LARGEST_INLINE_CONSTANT
            is_baked = self.options.weights == "constants" or source.name in self.inlined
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
            self.results.append((Slot(name, "output", output.dtype, output.shape), output))
        elif sizes.is_symbolic(output):
            value = hlo.as_value(output, _NUMBER_DTYPES[number_type(output)])
            self.results.append((Slot(name, "output", value.dtype, (), number=output), value))
        else:
            self.fixed_outputs[name] = output

    def _update(self, name: str, value: Value) -> None:
        self.results.append((Slot(name, "update", value.dtype, value.shape, replaces=name), value))

    def _add_random_state(self) -> None:
        if (state := self.builder.random_state) is not None:
            if any(source.name == RANDOM_STATE and source.role != "input" for source in self.sources):
                raise UnsupportedError(f"the model has a weight named {RANDOM_STATE}, as the generator's state is")
            self.arguments.append((Slot(RANDOM_STATE, RANDOM_STATE, state.dtype, state.shape), state))
            self._update(RANDOM_STATE, hlo.next_random_state(state))

    def _add_size_arguments(self) -> None:
        """A size that comes from data is also a result, so that the runtime can measure it first."""
        requested = dict(self.builder.size_arguments)
        for index, (slot, value) in enumerate(self.arguments):
            if slot.number in requested:  # an int input that shapes depend on
                self.builder.merge_arguments(requested.pop(slot.number), value)
                self.arguments[index] = (Slot(slot.name, "size", slot.dtype, (), number=slot.number), value)
        needed = sizes.symbols_in(*requested, *(hlo.resolved(size) for slot, _ in self.results for size in slot.sizes))
        for symbol, value in self.builder.measured.items():
            if symbol in needed and symbol not in self.names:
                earlier = sum(slot.role == "size" for slot, _ in self.results)
                self.names[symbol] = name = self._unused(f"count{earlier}", is_argument=True)
                self.results.append((Slot(name, "size", value.dtype, (), number=symbol), value))
        for size, value in requested.items():
            name = str(self._named(size))
            self.arguments.append((Slot(name, "size", value.dtype, (), number=size), value))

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

    def _finish(self, prepared: passes.Prepared) -> Lowered:
        order = {role: index for index, role in enumerate((*WEIGHT_ROLES, RANDOM_STATE))}
        self.arguments.sort(key=lambda each: order.get(each[0].role, len(order)))
        arguments, results = (tuple(self._named_slot(s) for s, _ in side) for side in (self.arguments, self.results))
        ranges = assumptions.ranges(self.facts, self.names)
        guards = assumptions.guards(self.facts, self.builder, self._named)
        signature = Signature(arguments, results, ranges, guards)
        state = signature.state
        module = self.builder.finish(
            [(value, _labels(slot, state)) for slot, (_, value) in zip(signature.arguments, self.arguments)],
            [(value, _labels(slot, {})) for slot, (_, value) in zip(signature.results, self.results)],
        )
        given = {source.name: source.example for source in self.sources if source.role != "input"}
        weights = {
            name: tensor.detach().clone() if name in state else tensor.detach() for name, tensor in given.items()
        }
        if RANDOM_STATE in state and RANDOM_STATE not in weights:
            weights[RANDOM_STATE] = hlo.initial_random_state(int(torch.randint(2**63 - 1, (), device="cpu")))
        followed = [] if self.options.weights == "constants" else [name for name in given if name not in state]
        return Lowered(
            module,
            signature,
            self.captured.structure,
            assumptions.input_rules(self.captured, prepared),
            self.fixed_outputs,
            weights | self.baked,
            self.holders,
            origins.find(self.captured.model, given, self.holders, followed),
        )


def _labels(slot: Slot, state: Mapping[str, int]) -> dict[str, Any]:
    labels: dict[str, Any] = {"fxhlo.name": slot.name, "fxhlo.role": slot.role}
    if slot.shape_label:
        labels["fxhlo.shape"] = slot.shape_label
    if slot.replaces:
        labels["fxhlo.replaces"] = slot.replaces
    if slot.name in state and slot.role != "input":
        labels[modules.ALIAS] = state[slot.name]
    return labels
