"""Chooses how each op is lowered, and records its decomposition once for each distinct call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.fx import Graph

from fxhlo.capture import SizeFacts
from fxhlo.capture.tracing import Tracer
from fxhlo.options import Options
from fxhlo.options.composites import CustomCall
from fxhlo_maps import decompositions, schemas
from fxhlo_maps.calling import Rule
from fxhlo_maps.rules import RULES
from fxhlo_maps.rules.nn.shortcuts import SHORTCUTS
from fxhlo_maps.rules.quantized.pt2e import TYPED_RULES
from fxhlo_maps.schemas import Op
from fxhlo_maps.targets import Target

Decomposition = Callable[..., Any]


def _by_overload(table: Mapping[Op, Any]) -> dict[Op, Any]:
    """An entry for one overload wins over one for its whole packet."""
    spread = {overload: entry for op, entry in table.items() for overload in schemas.overloads(op)}
    return spread | {op: entry for op, entry in table.items() if op in spread}


class Lowerings:
    """The user's rules and decompositions, laid over the built-in ones."""

    def __init__(self, options: Options, facts: SizeFacts) -> None:
        self.options = options
        self.user_rules: dict[Op, Rule] = dict(TYPED_RULES) if options.quantization == "types" else {}
        self.user_decompositions: dict[Op, Decomposition] = {}
        self._lay_over(options.bundle)
        self._lay_over(options)
        named = [*options.composites, *options.bundle.composites]
        self.composite_classes = [entry for entry in named if isinstance(entry, type)]
        self.composite_ops = {op for entry in named if not isinstance(entry, type) for op in schemas.overloads(entry)}
        replaced = {*self.user_rules, *self.user_decompositions, *self.composite_ops}
        self.detours = {shortcut for op in replaced for shortcut in SHORTCUTS.get(op, ())}
        # See passes/adapt.py.
        self.open_calls: set[str] = set()
        self.inlined_weights: set[str] = set()
        self.model: Any = None
        self.tracer = Tracer(facts.examples, facts.ranges, self.stays_whole)

    def _lay_over(self, given: Options | Target) -> None:
        rules = _by_overload(dict.fromkeys(given.custom_calls, CustomCall())) | _by_overload(given.rules)
        decomposed = _by_overload(given.decompositions)
        self.user_rules = {op: rule for op, rule in self.user_rules.items() if op not in decomposed}
        self.user_rules |= {op: rule if isinstance(rule, Rule) else Rule(rule) for op, rule in rules.items()}
        self.user_decompositions |= decomposed

    def candidates(self, op: Op) -> Iterator[Rule | Decomposition]:
        """The ways to lower an op, best first. Each may decline a call by returning NotImplemented."""
        for table in (self.user_rules, self.user_decompositions, {} if op in self.detours else RULES):
            if op in table:
                yield table[op]
        if schemas.op_name(op) in RULES:
            yield RULES[schemas.op_name(op)]
        yield from decompositions.lookup(op)

    def stays_whole(self, op: Op) -> bool:
        """Whether a composite op has a lowering other than its own definition."""
        tables = RULES, decompositions.OURS, self.user_rules, self.user_decompositions, self.composite_ops
        return any(op in table for table in tables)

    def decomposed(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], users: bool) -> Graph | None:
        """The first decomposition that accepts this call, for an op that no rule can lower because it writes."""
        skipped = None if users else self.user_decompositions.get(op)
        functions = (each for each in self.candidates(op) if not (isinstance(each, Rule) or each is skipped))
        return next(filter(None, (self.tracer.record(function, args, kwargs) for function in functions)), None)
