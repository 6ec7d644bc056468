"""Chooses how each op is lowered, and records its decomposition once for each distinct call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.fx import Graph

from fxhlo.capture import SizeFacts
from fxhlo.options import Options
from fxhlo.tracing import Tracer
from fxhlo_maps import decompositions, schemas
from fxhlo_maps.calling import Rule
from fxhlo_maps.rules import RULES
from fxhlo_maps.schemas import Op

Decomposition = Callable[..., Any]


def _by_overload(table: Mapping[Op, Any]) -> dict[Op, Any]:
    """An entry for one overload wins over one for its whole packet."""
    spread = {overload: entry for op, entry in table.items() for overload in schemas.overloads(op)}
    return spread | {op: entry for op, entry in table.items() if op in spread}


class Lowerings:
    """The user's rules and decompositions, laid over the built-in ones."""

    def __init__(self, options: Options, facts: SizeFacts) -> None:
        self.user_rules = {
            op: rule if isinstance(rule, Rule) else Rule(rule) for op, rule in _by_overload(options.rules).items()
        }
        self.user_decompositions = _by_overload(options.decompositions)
        self.tracer = Tracer(facts.examples, facts.ranges, self.stays_whole)

    def candidates(self, op: Op) -> Iterator[Rule | Decomposition]:
        """The ways to lower an op, best first. Each may decline a call by returning NotImplemented."""
        for table in (self.user_rules, self.user_decompositions, RULES):
            if op in table:
                yield table[op]
        if schemas.op_name(op) in RULES:
            yield RULES[schemas.op_name(op)]
        yield from decompositions.lookup(op)

    def stays_whole(self, op: Op) -> bool:
        """Whether a composite op has a lowering other than its own definition."""
        return op in RULES or op in decompositions.OURS or op in self.user_rules or op in self.user_decompositions

    def decomposed(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Graph | None:
        """The first decomposition that accepts this call, for an op that no rule can lower because it writes."""
        functions = (candidate for candidate in self.candidates(op) if not isinstance(candidate, Rule))
        return next(filter(None, (self.tracer.record(function, args, kwargs) for function in functions)), None)
