"""Gathers every node that cannot be lowered into one error."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo.builder import Site

_PLACES_SHOWN = 3
_ADVICE = (
    "To lower an op yourself, pass a decomposition, written in torch, or a rule, written with fxhlo.hlo:\n"
    "  fxhlo.export(model, args, decompositions={op: function})  or  rules={op: function}"
)


class Problem(NamedTuple):
    site: Site
    error: Exception


def describe(error: Exception) -> str:
    """The first line of an error, with the decompositions that led to it."""
    lines = str(error).strip().splitlines() or [""]
    text = lines[0] if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {lines[0]}"
    return "; ".join([text, *getattr(error, "__notes__", [])[:1]])


def summary(problems: Sequence[Problem]) -> UnsupportedError:
    by_op: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        by_op[problem.site.op].append(problem)
    lines = [f"{_counted(len(by_op), 'op')} cannot be lowered to StableHLO:"]
    for op, group in by_op.items():
        reasons = list(dict.fromkeys(describe(problem.error) for problem in group))
        lines.append(f"\n{op} ({_counted(len(group), 'node')}): {' | '.join(reasons[:_PLACES_SHOWN])}")
        places = list(dict.fromkeys(_place(problem.site) for problem in group))
        lines += places[:_PLACES_SHOWN]
        if len(places) > _PLACES_SHOWN:
            lines.append(f"  and {_counted(len(places) - _PLACES_SHOWN, 'more place')}")
    error = UnsupportedError("\n".join([*lines, "", _ADVICE]))
    error.ops = tuple(by_op)
    return error


def _place(site: Site) -> str:
    where = f"  in {site.module or 'the top-level module'}, " + (
        f"at {site.source}" if site.file else f"node {site.node}"
    )
    return f"{where}\n    {site.code}" if site.code else where


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
