"""The data behind the HTML report. The page draws only what is in view, so that large graphs stay quick."""

import linecache
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir

from fxhlo.checking.findings import Fault, NodeResult
from fxhlo.transforms import modules

_CONTEXT_LINES = 12
_LONGEST_LISTING = 60  # lines of StableHLO for one node


def contents(results: Sequence[NodeResult], found: Sequence[Fault], module: Any) -> dict[str, Any]:
    listings = _stablehlo_by_node(module) if module is not None else {}
    sources: dict[str, dict[int, str]] = defaultdict(dict)
    inner = {each.inside[0]: each for fault in reversed(found) for each in fault.nodes[:1] if each.inside}
    nodes = []
    for node in results:
        # A branch or a loop that holds a fault shows the fault's line.
        place = inner.get(node.node, node)
        if place.line not in sources[place.file] or place.line + _CONTEXT_LINES not in sources[place.file]:
            sources[place.file] |= _source_around(place.file, place.line, place.code)
        listing = listings.get(node.node, [])
        if len(listing) > _LONGEST_LISTING:
            listing = [*listing[:_LONGEST_LISTING], f"// and {len(listing) - _LONGEST_LISTING} more lines"]
        nodes.append(
            {
                "name": node.node,
                "module": node.module,
                "file": place.file,
                "line": place.line,
                "fx": node.fx,
                "stablehlo": "\n".join(listing),
                "own": _finite(node.own_error),
                "total": _finite(node.total_error),
                "fault": node.at_fault,
                "detail": f"{node.facts()['shapes']} · own error {node.own_error:.1e} · total {node.total_error:.1e}"
                + (" · values not compared" if node.allowed is None else ""),
            }
        )
    positions = {node["name"]: index for index, node in enumerate(nodes)}
    faults = [
        positions.get((*fault.nodes[0].inside, fault.nodes[0].node)[0]) if fault.nodes else None for fault in found
    ]
    return {"data": {"nodes": nodes, "sources": sources, "faults": faults}}


def _finite(error: float) -> float | None:
    return float(f"{error:.3g}") if math.isfinite(error) else None


def _source_around(file: str, line: int, code: str) -> dict[int, str]:
    """Only the line that was traced, if the file has since changed or gone."""
    lines = linecache.getlines(file)
    if not code or code not in "".join(lines[line - 1 : line]):
        return {line: code}
    numbers = range(max(line - _CONTEXT_LINES, 1), min(line + _CONTEXT_LINES, len(lines)) + 1)
    return {number: lines[number - 1].rstrip() for number in numbers}


def _stablehlo_by_node(module: Any) -> dict[str, list[str]]:
    """The lines of the module's text that each node gave."""
    main = modules.main_of(module)
    listings: dict[str, list[str]] = defaultdict(list)
    state = ir.AsmState(main)
    for operation in main.regions[0].blocks[0].operations:
        if name := modules.node_of(operation):
            text = _Text()
            operation.print(state, text)
            listings[name] += re.sub(r'(dense<"0x\w{16})\w+', r"\1...", "".join(text)).splitlines()
    return listings


class _Text(list[str]):
    write = list.append
