"""Makes one static module that serves every size up to a bound. docs/dynamic-shapes.md has what a consumer sees.

It reads the formula of each size back from the dynamic module, so no rule knows of it, and a loaded program will do.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from jax.extend.mlir import ir

from fxhlo.lowering import Lowered
from fxhlo.signature import Signature, Slot, attributes, size_symbol
from fxhlo.signature.slots import size_slot
from fxhlo.transforms import checks, editing, modules
from fxhlo.transforms.bounding.counts import Counts
from fxhlo.transforms.bounding.extents import Extents
from fxhlo.transforms.bounding.padded import bound_of, compact_axis
from fxhlo.transforms.bounding.spans import Span
from fxhlo.transforms.bounding.tensors import Tensors, retyped
from fxhlo.transforms.bounding.walk import Walk, at
from fxhlo.transforms.modules import operations_in, terminator
from fxhlo.transforms.narrowing import narrowed
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Shape, Value, sizes
from fxhlo_maps.hlo.builder import Builder, run_passes, string_attribute
from fxhlo_maps.hlo.calls import remove_unused_composites


def bounded(lowered: Lowered, bounds: Mapping[str, int]) -> Lowered:
    """A size that has no bound here gets the one that its range or the data gives."""
    signature = lowered.signature
    if not signature.is_dynamic:
        return lowered
    is_narrow = not any(map(_is_wide, _values_in(lowered.template)))

    def padded(module: Any) -> Lowered:
        result = _bounded(replace(lowered, template=module), bounds)
        return narrowed(result, is_checked=False) if is_narrow else result

    return replace(padded(lowered.template), checks=lowered.checks and padded(lowered.checks).template)


def crop_results(module: Any, shapes: Sequence[Shape]) -> None:
    """Edits a bounded module to give only the real elements of one call."""
    with editing.editing(module) as builder, editing.before(end := terminator(builder.main.regions[0])):
        for index, shape in enumerate(shapes):
            x = editing.value(end.operands[index])
            for along, size in enumerate(shape):
                x = hlo.slice_axis(x, along, 0, size)
            end.operands[index] = x.handle
        modules.retype(builder.main)


def _bounded(dynamic: Lowered, bounds: Mapping[str, int]) -> Lowered:
    module = modules.clone(dynamic.template)
    _inline_dynamic_composites(module)
    with editing.editing(module) as builder:
        signature = _Main(builder, dynamic.signature, bounds).pad()
    remove_unused_composites(module)
    run_passes(module, "trivial-dce")
    # A context of its own, since the new program has its own lock.
    return replace(dynamic, template=modules.parse(modules.to_bytes(module)), signature=signature)


def _values_in(module: Any) -> list[Any]:
    arguments = modules.main_of(module).regions[0].blocks[0].arguments
    return [*arguments, *(result for each in operations_in(module.operation) for result in each.results)]


def _is_wide(handle: Any) -> bool:
    return str(handle.type.element_type) in ("i64", "ui64", "f64", "complex<f64>")


def _inline_dynamic_composites(module: Any) -> None:
    """A consumer's kernel for a composite knows nothing of padding."""
    functions = ir.SymbolTable(module.operation)
    for composite in operations_in(functions["main"].operation, "stablehlo.composite"):
        body = functions[composite.attributes["decomposition"].value].operation
        results = [result for each in operations_in(body) for result in each.results]
        if not all(each.type.has_static_shape for each in (*composite.operands, *results)):
            editing.replace(composite, editing.inlined(composite, functions))
    run_passes(module, "symbol-dce")


class _Main:
    """Its results may be the signature's, or those and a status, or a status alone."""

    def __init__(self, builder: Builder, signature: Signature, bounds: Mapping[str, int]) -> None:
        self.builder, self.signature = builder, signature
        self.has_status = checks.has_status(builder.module)
        self.gives_all = checks.gives_all(builder.module) or not self.has_status
        self.block, self.end = builder.top.block, terminator(builder.main.regions[0])
        self.chosen = {size_symbol(name): bound for name, bound in bounds.items()}
        self.extents = Extents(self.chosen, [guard.condition for guard in signature.guards])
        self.tensors = Tensors(self.extents)
        self.counts = Counts(self.tensors)
        self.measured = {
            symbol: self.end.operands[index] for index, symbol in signature.measured.items() if self.gives_all
        }
        self.may_overflow: list[sympy.Symbol] = []

    def pad(self) -> Signature:
        signature, count = self.signature, len(self.signature.stored) + len(self.signature.inputs)
        old = list(zip(signature.arguments, self.block.arguments, strict=True))
        counted = [(slot, handle) for slot, handle in old[count:] if self._is_counted(slot)]
        kept = [pair for pair in old[count:] if not self._is_counted(pair[0])]
        named = self._define_sizes(old[:count], kept)
        for slot, handle in counted:
            self.tensors.formulas[handle] = [slot.number]
        arguments = [self._argument(*pair) for pair in old[:count]] + [slot for slot, _ in (*kept, *named)]

        watchers = {handle: functools.partial(self._measure, handle) for handle in self.measured.values()}
        for handle in (handle for handle in watchers if editing.producer(handle) is None):
            watchers[handle]()
        walk = Walk(self.tensors, watchers)
        walk.block(self.block)
        with at(self.end):
            results = [self._result(*pair) for pair in enumerate(signature.results if self.gives_all else ())]
            self._give_up_on_overflow()
        walk.finish()
        self._compute_in_place_of(counted)

        bounds = {symbol.name: int(span.high) for symbol, span in self.extents.spans.items() if self._has_bound(symbol)}
        padded = signature.bounded(bounds, arguments, results if self.gives_all else signature.results)
        self._label(padded)
        return padded

    def _is_counted(self, slot: Slot) -> bool:
        return not sizes.symbols_in(slot.number).isdisjoint(self.signature.measured.values())

    def _has_bound(self, symbol: sympy.Symbol) -> bool:
        return symbol not in self.extents.formulas and math.isfinite(self.extents.spans[symbol].high)

    def _define_sizes(self, given: list[tuple[Slot, Any]], derived: list[tuple[Slot, Any]]) -> list[tuple[Slot, Any]]:
        """Gives the new arguments: one for each named size that a shape has told so far."""
        in_shapes = sizes.symbols_in(*(size for slot, _ in given for size in slot.sizes))
        for name, (low, high) in self.signature.ranges.items():
            least = low if low is not None else 0 if size_symbol(name) in in_shapes else -math.inf
            self.extents.declare(size_symbol(name), Span(least, math.inf if high is None else high))
        for symbol in sorted(self.extents.spans.keys() - in_shapes - self.chosen.keys(), key=str):  # an int input
            self.extents.declare_implied(symbol, self.extents.spans[symbol])
        for symbol in self.signature.measured.values():  # until the data says more
            self.extents.declare_implied(symbol, Span())
        self.extents.require_bounds(in_shapes)
        named = []
        for symbol in (size_symbol(name) for name in self.signature.ranges if size_symbol(name) in in_shapes):
            value = self.builder.argument(hlo.SIZE_TYPE)
            named.append((size_slot(symbol), value.handle))
            _define(symbol, value.handle)
        for slot, handle in given:
            if slot.number is not None:
                self.tensors.formulas[handle] = [slot.number]
                if (linear := sizes.as_linear(slot.number)) and not hlo.is_defined(linear.symbol):
                    _define(linear.symbol, handle, linear.scale, linear.offset)
        for slot, handle in derived:  # the caller still works out a formula such as `int(0.7 * n)`
            symbol = size_symbol(f"({slot.name})")
            self.extents.formulas[symbol], self.tensors.formulas[handle] = sympy.sympify(slot.number), [symbol]
            self.extents.declare(symbol, self.extents.span(slot.number))
            _define(symbol, handle)
        return named

    def _argument(self, slot: Slot, handle: Any) -> Slot:
        if not handle.type.has_static_shape:
            self.tensors.padded[handle] = retyped(handle, [*map(self.extents.axis, slot.sizes)])
        return slot.padded_to(handle.type.shape)

    def _measure(self, handle: Any) -> None:
        for symbol in (symbol for symbol, each in self.measured.items() if each == handle):
            _define(symbol, handle)
            if self.extents.declare_implied(symbol, self.counts.span(handle)):
                self.may_overflow.append(symbol)

    def _result(self, index: int, slot: Slot) -> Slot:
        """The real elements go to the start. An update has the shape of its argument."""
        x = self.tensors[self.end.operands[index]]
        for along, size in enumerate(slot.sizes):
            is_known = math.isfinite(self.extents.span(size).high)
            bound = bound_of(self.extents.axis(size) if is_known else x.axes[along])
            x = x.laid_out(along, compact_axis(size, bound))
        self.end.operands[index] = x.value.handle
        return slot.padded_to(x.value.shape)

    def _give_up_on_overflow(self) -> None:
        """What follows a size above its bound is meaningless. So the state stays as it was, and no check fails."""
        if not self.may_overflow:
            return
        tests = [hlo.evaluate(symbol) <= self.chosen[symbol] for symbol in self.may_overflow]
        fits = functools.reduce(hlo.bitwise_and, tests)
        others: dict[int, Any] = {
            index: editing.value(self.block.arguments[self.signature.updates[index]])
            for index in self.signature.state.values()
        }
        if self.has_status:
            others[len(self.end.operands) - 1] = 0
        for index, other in others.items():
            self.end.operands[index] = hlo.select(fits, editing.value(self.end.operands[index]), other).handle

    def _compute_in_place_of(self, counted: list[tuple[Slot, Any]]) -> None:
        """Removes the arguments that were measured in an earlier run."""
        for symbol, index in ((symbol, index) for index, symbol in self.signature.measured.items() if self.gives_all):
            _define(symbol, self.end.operands[index])
        for slot, handle in counted:
            for user, position in [(use.owner.operation, use.operand_number) for use in handle.uses]:
                with at(user, afresh=True):
                    user.operands[position] = hlo.as_value(slot.number, slot.dtype).handle
            self.block.erase_argument(handle.arg_number)

    def _label(self, padded: Signature) -> None:
        main = self.builder.main
        rows = attributes.read(main, "arg_attrs")[: len(padded.stored)]
        for slot in padded.arguments[len(rows) :]:
            rows.append(ir.DictAttr.get({key: string_attribute(x) for key, x in attributes.of_slot(slot).items()}))
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(rows)
        modules.retype(main)


def _define(symbol: sympy.Symbol, handle: Any, scale: int = 1, offset: int = 0) -> None:
    """Given the scalar that holds `scale * symbol + offset`."""

    def solved() -> Value:
        total = editing.value(handle).to(torch.int64)
        return total if (scale, offset) == (1, 0) else (total - offset) / scale

    hlo.define(symbol, solved)
