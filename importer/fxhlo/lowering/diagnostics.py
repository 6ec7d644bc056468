"""Gathers every node that cannot be lowered into one error."""

import linecache
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo.builder import Site

_LOCATIONS_SHOWN = 3
_ADVICE = (
    "To lower an op yourself, pass a decomposition, written in torch, or a rule, written with fxhlo.hlo:\n"
    "  fxhlo.export(model, args, decompositions={op: function})  or  rules={op: function}"
)


class Diagnostic(NamedTuple):
    site: Site
    error: Exception


def describe(error: Exception) -> str:
    """The first line of an error, with the decompositions that led to it."""
    lines = str(error).strip().splitlines() or [""]
    text = lines[0] if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {lines[0]}"
    return "; ".join([text, *getattr(error, "__notes__", [])[:1]])


def site_of(location: Any) -> Site:
    """As much as an op's location tells."""
    location, names = (
        ir.Location.from_attr(location.attr, location.context),
        list[str](),
    )  # a diagnostic's is of the base class
    while isinstance(location, ir.NameLoc):  # the module path, then the node
        location, names = location.child_loc, [location.name_str, *names]
    node, module, *_ = *names, "", ""
    site = Site(node=node, module=module)
    if not isinstance(location, ir.FileLineColLoc):
        return site
    file, line = location.filename, location.start_line
    return site._replace(file=file, line=line, code=linecache.getline(file, line).strip())


def source_of(location: Any) -> str:
    """The source line in an op's location, to end a message with."""
    return f" ({source})" if (source := site_of(location).source) else ""


def summary(diagnostics: Sequence[Diagnostic]) -> UnsupportedError:
    by_op: dict[str, list[Diagnostic]] = defaultdict(list)
    for diagnostic in diagnostics:
        by_op[diagnostic.site.op].append(diagnostic)
    lines = [f"{counted(len(by_op), 'op')} cannot be lowered to StableHLO:"]
    for op, group in by_op.items():
        reasons = list(dict.fromkeys(describe(diagnostic.error) for diagnostic in group))
        lines.append(f"\n{op} ({counted(len(group), 'node')}): {' | '.join(reasons[:_LOCATIONS_SHOWN])}")
        lines += places([diagnostic.site for diagnostic in group])
    error = UnsupportedError("\n".join([*lines, "", _ADVICE]))
    error.ops = tuple(by_op)
    return error


def places(sites: Sequence[Site], shown: int = _LOCATIONS_SHOWN) -> list[str]:
    """The first few, with as many different source lines among them as there are."""
    firsts = {site.source: site for site in reversed(sites)}
    locations = list(dict.fromkeys(map(_location, [*(x for x in sites if firsts[x.source] is x), *sites])))
    more = len(locations) - shown
    return locations[:shown] + [f"  and {counted(more, 'more place')}"] * (more > 0)


def _location(site: Site) -> str:
    where = f"  in {site.module or 'the top-level module'}, " + (
        f"at {site.source}" if site.file else f"node {site.node}"
    )
    return f"{where}\n    {site.code}" if site.code else where


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
