"""Turns a captured graph into one that the walker can lower node by node: flat, and free of writes."""

from typing import NamedTuple

from torch.fx import Graph

from fxhlo.capture import Captured
from fxhlo.capture.tied_weights import refuse_overlapping_state
from fxhlo.options.lowerings import Lowerings
from fxhlo.passes.adapt import adapt
from fxhlo.passes.determinants import factorises_transpose, with_transposes
from fxhlo.passes.functionalize import Functionalizer
from fxhlo.passes.inline import Inliner
from fxhlo.passes.path_writes import PathFunctionalizer
from fxhlo.passes.regions import has_regions, nested
from fxhlo.passes.strides import deciding_inputs

__all__ = ["Prepared", "adapt", "prepare", "prepare_program"]


class Prepared(NamedTuple):
    """The graph returns the original's outputs and, beside them, the final value of each `written` placeholder."""

    graph: Graph
    written: tuple[int, ...] = ()
    # Whether the results depend on how the inputs lie in memory, and the placeholders whose offset matters too.
    reads_storage: bool = False
    addressed: tuple[int, ...] = ()
    strided: tuple[int, ...] = ()  # the placeholders whose strides decide what a write reaches
    strides_decide: bool = False  # those or any others


def prepare_program(captured: Captured, lowerings: Lowerings) -> Prepared:
    """For a whole program, whose `written` also holds what torch had functionalised already."""
    prepared = prepare(captured.graph, lowerings)
    written = (*captured.updated, *prepared.written)
    refuse_overlapping_state(captured.sources, sorted(written))
    read_only = {index: each for index, each in enumerate(captured.sources) if not (each.is_input or index in written)}
    return prepared._replace(graph=adapt(prepared.graph, lowerings, read_only, captured.model), written=written)


def prepare(graph: Graph, lowerings: Lowerings) -> Prepared:
    """Most graphs need no pass, and are returned as they are."""
    inliner = Inliner(lowerings)
    if any(map(inliner.concerns, graph.nodes)):
        graph = inliner.run(graph)
    if any(map(factorises_transpose, graph.nodes)):
        graph = with_transposes(graph)
    has_paths = has_regions(graph)
    if not any(map(Functionalizer.concerns, graph.nodes)):
        prepared = Prepared(graph)
    else:
        functionalizer = (PathFunctionalizer if has_paths else Functionalizer)(graph, lowerings.tracer)
        prepared = Prepared(
            functionalizer.graph, *functionalizer.run(), *deciding_inputs(graph, functionalizer.aliases)
        )
    return prepared._replace(graph=nested(prepared.graph)) if has_paths else prepared
