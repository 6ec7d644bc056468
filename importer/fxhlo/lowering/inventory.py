"""Which ops have a built-in lowering, and of what kind."""

import operator
from collections import Counter

from torch.fx import Graph

from fxhlo.capture.graphs import with_bodies
from fxhlo.passes.functionalize import STORAGE_READS
from fxhlo_maps import decompositions, schemas
from fxhlo_maps.rules import RULES
from fxhlo_maps.schemas import Op


def lowering_of(op: Op) -> str | None:
    """The first way in which an op is tried. A call can still be refused for its arguments."""
    if op in RULES or schemas.op_name(op) in RULES:
        return "rule"
    if op in STORAGE_READS:
        return "the importer"
    functional = schemas.functional_form(op) if schemas.writes(op) else None
    if functional is not None:
        kind = lowering_of(functional)
        return kind and f"{kind} of {schemas.op_name(functional)}"
    if op in decompositions.OURS or schemas.op_name(op) in decompositions.OURS:
        return "decomposition"
    return "torch's decomposition" if any(decompositions.lookup(op)) else None


def built_in() -> dict[str, str]:
    """The kind of lowering of each op that has one, by name."""
    ours = [op for op in [*RULES, *decompositions.OURS] if schemas.has_schema(op) or isinstance(op, str) or op in RULES]
    kinds = {schemas.op_name(op): lowering_of(op) for op in [*schemas.all_overloads("aten", "prims"), *ours]}
    return {name: kind for name, kind in sorted(kinds.items()) if kind}


def of_graph(graph: Graph) -> tuple[Counter[str], dict[str, str]]:
    """By the name of each op in the graph or in the body of a region: its number of nodes, and its kind of lowering."""
    called = (node.target for each in with_bodies(graph) for node in each.nodes if node.op == "call_function")
    ops = Counter(op for op in called if op is not operator.getitem)
    # What is left is arithmetic on sizes, regions that are inlined, and what the options lower.
    kinds = {schemas.op_name(op): lowering_of(op) or "the importer or its options" for op in ops}
    return Counter({schemas.op_name(op): count for op, count in ops.items()}), kinds
