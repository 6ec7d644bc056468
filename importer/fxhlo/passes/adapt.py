"""Shapes one of the user's prepared graphs as the options ask: a target's passes, quantised types and composites."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Graph, Node

from fxhlo.capture import Source
from fxhlo.capture.graphs import placeholders
from fxhlo.options.lowerings import Lowerings
from fxhlo.passes.custom import run_pass
from fxhlo.passes.outline import Outliner, has_marks, region
from fxhlo_maps import schemas
from fxhlo_maps.calling import Rule
from fxhlo_maps.rules.quantized.pt2e import TYPED_RULES

_REGION = Rule(region)


def adapt(graph: Graph, lowerings: Lowerings, weights: Mapping[int, Source] = {}, model: Any = None) -> Graph:
    """`weights` go by the position of their placeholders. The `model` of a program also serves for its bodies."""
    options = lowerings.options
    if model is not None:
        lowerings.model = model
    outlines = lowerings.composite_classes or has_marks(graph)
    if not (options.bundle.passes or outlines or options.quantization == "types"):
        return graph
    graph = _copy(graph)
    for function in options.bundle.passes:
        graph = run_pass(function, graph, lowerings.tracer)
    inputs = placeholders(graph)
    held = {inputs[index]: source for index, source in weights.items()}
    if options.quantization == "types":
        _inline_scales(graph, held, lowerings)
    if outlines:
        lowerings.user_rules[region] = _REGION
        # The nodes of a branch also name the module calls that the branch lies in, which are dealt with here.
        branching = [node for node in graph.nodes if node.op == "call_function" and hasattr(node.target, "py_kernels")]
        calls = [node.meta.get("nn_module_stack", ()) for node in branching if not schemas.has_schema(node.target)]
        outliner = Outliner(lowerings.composite_classes, lowerings.model, {node.name for node in held})
        outliner.run(graph, lowerings.open_calls)
        lowerings.open_calls.update(*calls)
    return graph


def _copy(graph: Graph) -> Graph:
    copy = Graph(graph.owning_module)
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _inline_scales(graph: Graph, weights: Mapping[Node, Source], lowerings: Lowerings) -> None:
    """Scales and zero points become part of types, so the weights that hold them cannot stay arguments."""
    for node in graph.nodes:
        for index, argument in enumerate(node.args[1:], 1) if node.target in TYPED_RULES else ():
            if isinstance(argument, Node) and argument in weights and not weights[argument].example.is_meta:
                node.update_arg(index, weights[argument].example)
                lowerings.inlined_weights.add(weights[argument].name)
