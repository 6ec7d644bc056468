"""From a model to an FX graph, with all that the trace assumed. `Captured` is that, whichever tracer made it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import selections
from fxhlo.capture.graphs import ORIGINAL_OP, Rewriter, attribute, leaves, map_leaves, placeholders
from fxhlo.signature import Role, Structure
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import Guard

_ROLES = {InputKind.PARAMETER: Role.PARAMETER, InputKind.BUFFER: Role.BUFFER, InputKind.CONSTANT_TENSOR: Role.CONSTANT}
_MUTATIONS = {"BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION"}


class Source(NamedTuple):
    """What one placeholder of the graph stands for."""

    name: str
    role: Role
    example: Any  # a weight's tensor; an input's fake tensor, symbolic number or fixed value
    in_state_dict: bool = False

    @property
    def is_input(self) -> bool:
        return self.role is Role.INPUT


@dataclass
class SizeFacts:
    """What the tracer found out about the program's symbols."""

    examples: dict[sympy.Symbol, int] = field(default_factory=dict)
    ranges: dict[sympy.Symbol, internals.Range] = field(default_factory=dict)
    names: dict[sympy.Symbol, str] = field(default_factory=dict)
    declared: set[sympy.Symbol] = field(default_factory=set)  # those whose range the user gave, in a `Dim`
    guards: list[Any] = field(default_factory=list)
    decisions: list[Guard] = field(default_factory=list)  # see decisions.py; each reason is a source line
    layouts: list[Guard] = field(default_factory=list)  # likewise; they count only where strides decide a value
    lines: dict[Any, str] = field(default_factory=dict)  # of the guards
    may_be_fixed: bool = False  # whether the user has let the trace decide if some axes are dynamic
    fixed: dict[str, tuple[int, str]] = field(default_factory=dict)  # declared sizes that it has fixed, with the lines


@dataclass
class Captured:
    """The graph's flat outputs are the leaves of `structure.outputs`, then a new value for each `updated` source."""

    graph: Graph
    sources: list[Source]
    structure: Structure
    facts: SizeFacts
    updated: list[int] = field(default_factory=list)
    model: Any = None  # where it is at hand; its modules' settings become the attributes of their composites
    # Whether the graph has a node for a `contiguous()` that had nothing to do. Torch's own tracers leave none.
    shows_contiguous: bool = False
    holders: dict[str, str] = field(default_factory=dict)  # see `merge_tied_weights`
    is_from_our_tracer: bool = False
    is_partial: bool = False  # whether the model has paths that the graph lacks
    assigns: bool = False  # whether the model changes anything in Python, which another of its methods could read
    assigned_numbers: dict[str, torch.dtype] = field(default_factory=dict)  # those changes that could have been state
    carried: set[str] = field(default_factory=set)  # the changes that have become state
    # The other changes. Each has its slot and, if only a first call makes it, the gist of its new value.
    left_out: dict[str, tuple[Any, str | None]] = field(default_factory=dict)
    late_state: Any = None  # see `tracing.late_state`
    # The example's shape of each tensor that a first call makes and later ones keep. The graph makes it in every call.
    caches: dict[str, tuple[int, ...]] = field(default_factory=dict)


def from_exported(program: ExportedProgram) -> Captured:
    signature = program.graph_signature
    (positional, keywords) = program.call_spec.in_spec.children()
    declared = program.module_call_graph[0].signature.forward_arg_names if program.module_call_graph else None
    names = (declared or [f"arg{index}" for index in range(positional.num_children)])[: positional.num_children]
    parameters = dict(zip([*names, *keywords.context], [*positional.children(), *keywords.children()], strict=True))
    structure = Structure(parameters, len(names), program.call_spec.out_spec)

    input_names = iter(structure.input_names())
    state_dict, sources = program.state_dict, []
    for spec, node in zip(signature.input_specs, placeholders(program.graph), strict=True):
        if spec.kind == InputKind.USER_INPUT:
            sources.append(Source(next(input_names), Role.INPUT, getattr(spec.arg, "value", node.meta.get("val"))))
        elif spec.kind in _ROLES:
            tensor = state_dict[spec.target] if spec.target in state_dict else program.constants[spec.target]
            sources.append(Source(spec.target, _ROLES[spec.kind], tensor, spec.target in state_dict))
        elif spec.kind != InputKind.TOKEN:
            raise UnsupportedError(f"the input {spec.arg.name} is a {spec.kind.name.lower()}, which is not a tensor")

    captured = Captured(program.graph, sources, structure, size_facts(sources, program))
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs):
        _move_updates_last(captured, program)
    if counts := selections.miscounted(captured.graph):
        captured.graph = selections.without_their_bounds(captured.graph)
        captured.facts.ranges |= dict.fromkeys(counts, (0, None))
    return captured


def _move_updates_last(captured: Captured, program: ExportedProgram) -> None:
    """A program that torch has functionalised returns its writes first."""
    inputs, specs = program.graph_signature.input_specs, program.graph_signature.output_specs
    for spec in specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN) and spec.kind.name not in _MUTATIONS:
            raise UnsupportedError(f"the program has a {spec.kind.name.lower()} output; see fxhlo.export_gradients")
    targets = [spec.target or spec.arg.name for spec in inputs if spec.kind != InputKind.TOKEN]
    captured.updated = [targets.index(spec.target) for spec in specs if spec.kind.name in _MUTATIONS]
    graph = Graph(program.graph_module)
    outputs = [pair for pair in zip(specs, graph.graph_copy(program.graph, {})) if pair[0].kind != OutputKind.TOKEN]
    graph.output([node for _, node in sorted(outputs, key=lambda pair: pair[0].kind != OutputKind.USER_OUTPUT)])
    _remove_tokens(graph, [node for spec, node in zip(inputs, placeholders(graph)) if spec.kind == InputKind.TOKEN])
    captured.graph = graph


def _remove_tokens(graph: Graph, tokens: Sequence[Node] = ()) -> None:
    """Functionalisation threads a token through ops such as the checks of `linalg`. The graph's order is enough."""
    for node in [node for node in graph.nodes if getattr(node.target, "__name__", "") == "with_effects"]:
        (token, op, *args), (_, *results) = node.args, node.meta["val"]
        with graph.inserting_before(node):
            call = graph.call_function(op, tuple(args), node.kwargs)
        call.meta = {**node.meta, ORIGINAL_OP: op, "val": results[0] if len(results) == 1 else results}
        for item in list(node.users):
            if item.args[1] and len(results) > 1:
                item.args = (call, item.args[1] - 1)
            else:
                item.replace_all_uses_with(call if item.args[1] else token)
                graph.erase_node(item)
        graph.erase_node(node)
    for token in tokens:
        if token.users:
            raise UnsupportedError("a branch or loop has an effect token: import the program before it is decomposed")
        graph.erase_node(token)


def from_graph(module: GraphModule, example_args: Sequence[Any]) -> Captured:
    """For a graph of ATen ops whose nodes all know their results."""
    rewriter, sources, copies = Rewriter(), [], {}
    parameters, buffers = (
        dict(named(remove_duplicate=False)) for named in (module.named_parameters, module.named_buffers)
    )
    for node in module.graph.find_nodes(op="get_attr"):
        copies[node] = tensor = attribute(node)
        if isinstance(tensor, torch.Tensor):
            # FX registers the literals of a traced function as buffers.
            is_buffer = node.target in buffers and not node.target.startswith("_tensor_constant")
            role = Role.PARAMETER if node.target in parameters else Role.BUFFER if is_buffer else Role.CONSTANT
            copies[node] = rewriter.placeholder(node)
            copies[node].meta.setdefault("val", tensor)
            sources.append(Source(node.target, role, tensor, role is not Role.CONSTANT))

    inputs, layout = placeholders(module.graph), internals.tree_layout(module)
    names = layout.orig_args if layout else [node.target for node in inputs]
    trees = {name: pytree.tree_structure(example) for name, example in zip(names, example_args, strict=True)}
    outputs, output_tree = pytree.tree_flatten(map_leaves(lambda leaf: leaf, module.graph.output_node().args[0]))
    structure = Structure(trees, len(trees), (layout and layout.out_spec) or output_tree)
    for node, name, example in zip(inputs, structure.input_names(), pytree.tree_leaves(example_args), strict=True):
        copies[node] = rewriter.placeholder(node)
        sources.append(Source(name, Role.INPUT, node.meta.get("val", example)))

    def copied(nest: Any) -> Any:
        return map_leaves(lambda leaf: copies[leaf] if isinstance(leaf, Node) else leaf, nest)

    for node in module.graph.nodes:
        if node.op == "call_function":
            copies[node] = rewriter.call(node.target, copied(node.args), copied(node.kwargs), node)
    rewriter.graph.output(copied(outputs))
    _remove_tokens(rewriter.graph)
    return Captured(rewriter.graph, sources, structure, size_facts(sources))


def size_facts(sources: Sequence[Source], program: ExportedProgram | None = None) -> SizeFacts:
    examples = [source.example for source in sources if source.is_input]
    numbers = leaves([tuple(each.shape) if isinstance(each, torch.Tensor) else each for each in examples])
    numbers = [number for number in numbers if isinstance(number, torch.SymInt)]
    facts = SizeFacts(ranges=internals.ranges_of(program.range_constraints) if program else {})
    if not numbers:
        return facts
    shape_env = internals.shape_env_of(numbers[0])
    facts.ranges = internals.ranges_of(shape_env.var_to_range) | facts.ranges
    for number in numbers:
        linear, example = sizes.as_linear(internals.expression(number)), internals.example_value(number)
        if linear and example is not None:
            facts.examples[linear.symbol] = (example - linear.offset) // linear.scale
    for size, text in internals.dim_names(shape_env).items():
        linear, name = sizes.as_linear(size), re.search(r"[^\W\d]\w*", text)
        if linear and name and str(size.xreplace({linear.symbol: sympy.Symbol(name[0])})) == text:
            facts.names.setdefault(linear.symbol, name[0])
    facts.declared = set(facts.names)
    if internals.knows_its_guards(shape_env) or program is None:
        facts.guards = internals.traced_guards(shape_env)
    else:
        facts.guards = _guards_from_source(program, examples, facts)
    if program:
        _allow_small_roots(facts, internals.least_sizes(program), [*map(internals.expression, numbers)])
    return facts


def _allow_small_roots(facts: SizeFacts, least: dict[Any, int], given: Sequence[Any]) -> None:
    """Where inputs have `3 * n` and none has `n`, torch starts `n` at 2, whatever the user allows."""
    for size, low in least.items():
        linear = sizes.as_linear(size)
        if linear and linear.scale > 0 and linear.symbol not in (size, *given):
            allowed, (start, end) = max(0, -((linear.offset - low) // linear.scale)), facts.ranges[linear.symbol]
            if allowed < start == 2:  # type: ignore[operator]
                facts.ranges[linear.symbol] = allowed, end
                assumed = sympy.Ne(linear.symbol, 1), linear.symbol >= 2
                facts.guards = [guard for guard in facts.guards if guard not in assumed]


def _guards_from_source(program: ExportedProgram, examples: Sequence[Any], facts: SizeFacts) -> list[Any]:
    """A `.pt2` file holds its guards as Python, which torch too runs. Run on symbolic inputs, they give conditions."""
    sandbox = internals.ShapeSandbox(facts.examples, facts.ranges)

    def fake(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return sandbox.number(internals.expression(example))
        return torch.empty([fake(size) for size in example.shape], dtype=example.dtype)

    with sandbox.active():
        flat = [fake(example) for example in examples]
    args, kwargs = pytree.tree_unflatten(flat, program.call_spec.in_spec)
    named = dict(zip(program.module_call_graph[0].signature.forward_arg_names or (), args)) | kwargs
    starred: dict[str, list[Any]] = {}
    for name, argument in named.items():
        starred.setdefault(name.rpartition("_")[0], []).append(argument)  # `*inputs` became inputs_0, inputs_1
    scope = {"flat_args": flat, "args": args, "kwargs": kwargs} | starred | named
    conditions = []
    for source in internals.guard_source(program):
        try:
            conditions.append(internals.expression(eval(source, {**internals.GUARD_FUNCTIONS, "L": scope})))
        except (LookupError, AttributeError, NameError) as error:
            raise UnsupportedError(f"the program's guard {source} names no input that it has") from error
    return [*conditions, *sandbox.guards()]
