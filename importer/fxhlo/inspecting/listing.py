"""A module, with what is known of where its ops came from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch.fx import Graph

from fxhlo import passes
from fxhlo.capture import Captured, graphs
from fxhlo.lowering import Lowered, diagnostics
from fxhlo.options import Options
from fxhlo.options.lowerings import Lowerings
from fxhlo.transforms import large_constants
from fxhlo_maps.hlo.builder import Site

# The regions of these hold a program, and those of other ops a formula for one element.
CONTROL_FLOW = ("func.func", "stablehlo.if", "stablehlo.case", "stablehlo.while")


@dataclass(frozen=True)
class Listing:
    module: Any
    # By what an op's location tells, which is neither the ATen op nor the code.
    sites: Mapping[Site, Site] = field(default_factory=dict)
    missing: Sequence[str] = ()  # the ops that an op set lacks, and that no rewrite could avoid

    @classmethod
    def of(cls, lowered: Lowered) -> Self:
        """Of the module that is dumped."""
        return cls(large_constants.dumped(lowered), sites_in(*lowered.traced) if lowered.traced else {})

    def site_of(self, operation: Any) -> Site:
        site = diagnostics.site_of(operation.location)
        if site.file == "-":  # the parser's own, for a text that has no locations
            return Site()
        return self.sites.get(site._replace(code=""), site)


def attributes_of(operation: Any) -> list[tuple[str, Any]]:
    return [(name, operation.attributes[name]) for name in sorted(operation.attributes)]


def sites_in(captured: Captured, options: Options) -> dict[Site, Site]:
    """The passes rename nodes, so they run again."""
    prepared = passes.prepare_program(captured, Lowerings(options, captured.facts)).graph
    nodes = (node for root in (captured.graph, prepared) for graph in _with_regions(root) for node in graph.nodes)
    sites = (graphs.site_of(node) for node in nodes if node.op == "call_function")
    return {site._replace(op="", code=""): site for site in sites}


def _with_regions(root: Graph) -> Iterator[Graph]:
    for graph in graphs.with_bodies(root):
        yield graph
        for leaf in graphs.leaves([(node.args, node.kwargs) for node in graph.nodes]):
            if isinstance(body := getattr(leaf, "graph", leaf), Graph) and body is not graph:
                yield from _with_regions(body)
