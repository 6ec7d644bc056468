"""What the trace and the lowering took for granted, as conditions that each call is checked against."""

from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from fxhlo import passes
from fxhlo.adapters import torch_internals as internals
from fxhlo.capture import Captured, SizeFacts
from fxhlo.capture.decisions import unsigned
from fxhlo.capture.graphs import map_leaves
from fxhlo.signature import InputRules
from fxhlo.signature.input_rules import gaps_in
from fxhlo_maps import hlo
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import Builder, Guard

_TRACED = "assumed when the model was traced"


def ranges(facts: SizeFacts, names: Mapping[sympy.Symbol, str]) -> dict[str, internals.Range]:
    found: dict[str, internals.Range] = {}
    for symbol, name in names.items():
        if symbol in facts.examples:
            low, high = facts.ranges.get(symbol, (None, None))
            # Tracing assumes that sizes are at least 2, but torch allows 0 and 1 unless the user says otherwise.
            low = 0 if low == 2 and symbol not in facts.declared else low
            shared = found.get(name, (None, None))
            found[name] = _tightest(max, low, shared[0]), _tightest(min, high, shared[1])
    return found


def guards(
    facts: SizeFacts, prepared: passes.Prepared, builder: Builder, named: Callable[[Any], Any]
) -> tuple[Guard, ...]:
    """`named` writes a condition over the signature's names for sizes."""
    lines = [*facts.decisions, *((condition, facts.lines.get(condition)) for condition in facts.guards)]
    lines += facts.layouts if prepared.reads_storage or prepared.strides_decide else ()
    traced = [Guard(condition, f"{_TRACED}, at {line}" if line else _TRACED) for condition, line in lines]
    names = {unsigned(symbol): named(symbol) for symbol in builder.size_names}
    reasons: dict[sizes.Condition, str] = {}
    for condition, reason in (*traced, *builder.guards.values()):
        if sizes.symbols_in(condition := unsigned(hlo.resolved(condition))) <= names.keys():
            reasons.setdefault(sizes.substituted(condition, names), reason)
    return tuple(Guard(condition, reason) for condition, reason in reasons.items() if condition is not True)


def input_rules(captured: Captured, prepared: passes.Prepared) -> InputRules:
    inputs = {index: source for index, source in enumerate(captured.sources) if source.is_input}
    tensors = {index: source for index, source in inputs.items() if isinstance(source.example, torch.Tensor)}
    others = [source for index, source in inputs.items() if index not in tensors]
    fixed = {source.name: source.example for source in others if not isinstance(source.example, torch.SymInt)}
    strided = {*prepared.strided, *(() if captured.shows_contiguous else prepared.written[len(captured.updated) :])}
    orders, gaps = {}, {}
    for source in (source for index, source in tensors.items() if prepared.reads_storage or index in strided):
        shape, strides = map_leaves(internals.example_value, (list(source.example.shape), source.example.stride()))
        orders[source.name] = order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
        # `as_strided` could reach what lies in a gap, which the module is not given.
        if any(found := gaps_in(shape, strides, order)) and not prepared.reads_storage:
            gaps[source.name] = found
    offsets = {
        source.name: internals.example_value(source.example.storage_offset())
        for index, source in tensors.items()
        if index in prepared.addressed
    }
    return InputRules(fixed, orders, offsets, gaps)


def _tightest(choose: Any, *bounds: int | None) -> int | None:
    return choose((bound for bound in bounds if bound is not None), default=None)
