"""What the trace and the lowering took for granted, as conditions that each call is checked against."""

from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from fxhlo import passes
from fxhlo import torch_internals as internals
from fxhlo.capture import Captured, SizeFacts
from fxhlo.guards import InputRules
from fxhlo_maps import hlo
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import Builder, Guard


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


def guards(facts: SizeFacts, builder: Builder, named: Callable[[Any], Any]) -> tuple[Guard, ...]:
    """`named` writes a condition over the signature's names for sizes."""
    traced = [Guard(condition, "assumed when the model was traced") for condition in facts.guards]
    reasons: dict[sizes.Condition, str] = {}
    for condition, reason in (*traced, *builder.guards.values()):
        if sizes.symbols_in(hlo.resolved(condition)) <= builder.size_names.keys():
            reasons.setdefault(named(condition), reason)
    return tuple(Guard(condition, reason) for condition, reason in reasons.items() if condition is not True)


def input_rules(captured: Captured, prepared: passes.Prepared) -> InputRules:
    inputs = {index: source for index, source in enumerate(captured.sources) if source.role == "input"}
    tensors = {index: source for index, source in inputs.items() if isinstance(source.example, torch.Tensor)}
    others = [source for index, source in inputs.items() if index not in tensors]
    fixed = {source.name: source.example for source in others if not isinstance(source.example, torch.SymInt)}
    if not prepared.reads_storage:
        return InputRules(fixed)
    orders = {source.name: _axis_order(source.example) for source in tensors.values()}
    offsets = {
        source.name: internals.example_value(source.example.storage_offset())
        for index, source in tensors.items()
        if index in prepared.addressed
    }
    return InputRules(fixed, orders, offsets)


def _axis_order(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.dim()), key=lambda axis: -internals.example_value(tensor.stride(axis))))


def _tightest(choose: Any, *bounds: int | None) -> int | None:
    return choose((bound for bound in bounds if bound is not None), default=None)
