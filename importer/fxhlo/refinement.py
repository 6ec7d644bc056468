"""Carries the static shapes of a module's arguments through to all its ops, composites included.

StableHLO's refinement does not look inside a composite. So each one is inlined behind a barrier, which collects the
final types of its operands and results. Its decomposition is then refined for those, and it takes the barrier's place.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir

from fxhlo.static_slices import restore_slices
from fxhlo_maps.hlo.builder import run_passes
from fxhlo_maps.hlo.calls import DYNAMIC, unused_name

_PASSES = "trivial-dce,cse,stablehlo-refine-shapes,func.func(stablehlo-canonicalize-dynamism),trivial-dce"
_STANDS_FOR = "fxhlo.composite"


def refine(module: Any) -> None:
    with module.context, ir.Location.unknown():
        if len(module.body.operations) == 1:
            run_passes(module, _PASSES)
        else:
            _Refiner(module).run()
        restore_slices(module)


def operations_in(operation: Any, name: str | None = None) -> list[Any]:
    found = []

    def note(inner: Any) -> Any:
        if name is None or inner.name == name:
            found.append(inner)
        return ir.WalkResult.ADVANCE

    operation.walk(note)
    return found


def retype(function: Any) -> None:
    """Bring a function's type up to date with its body."""
    block = function.regions[0].blocks[0]
    sides = block.arguments, block.operations[len(block.operations) - 1].operands
    function.attributes["function_type"] = ir.TypeAttr.get(
        ir.FunctionType.get(*([value.type for value in side] for side in sides))
    )


def _functions(module: Any) -> dict[str, Any]:
    return {each.attributes["sym_name"].value: each.operation for each in module.body.operations}


class _Refiner:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.originals = ir.Module.create()
        for name, function in _functions(module).items():
            if name != "main":
                self.originals.body.append(function)
        self.decompositions = _functions(self.originals)
        self.refined: dict[Any, str] = {}

    def run(self) -> None:
        self._refine_main(self.module)
        run_passes(self.module, "trivial-dce")

    def _refine_main(self, module: Any) -> None:
        for composite in operations_in(module.operation, "stablehlo.composite"):
            self._hide(composite)
        retype(_functions(module)["main"])  # a composite that gives back its operand is static already
        run_passes(module, _PASSES)
        for barrier in operations_in(module.operation, "stablehlo.optimization_barrier"):
            if _STANDS_FOR in barrier.attributes:
                self._restore(barrier)

    def _hide(self, composite: Any) -> None:
        held = [*composite.operands, *self._inlined(composite)]
        settings = ir.DictAttr.get({key: composite.attributes[key] for key in composite.attributes})
        with ir.InsertionPoint(composite), composite.location:
            barrier = _create("stablehlo.optimization_barrier", held, held, **{_STANDS_FOR: settings})
        _replace(composite, list(barrier.results)[len(composite.operands) :])

    def _inlined(self, composite: Any) -> list[Any]:
        """Put the ops of a composite's decomposition before it, and give their results."""
        original = self.decompositions[composite.attributes["decomposition"].value]
        function = original.clone(ir.InsertionPoint(composite)).operation
        for inner in operations_in(function, "stablehlo.composite"):
            _replace(inner, self._inlined(inner))
        block = function.regions[0].blocks[0]
        for argument, operand in zip(block.arguments, composite.operands):
            argument.replace_all_uses_with(operand)
        *body, end = block.operations
        for operation in body:
            operation.move_before(function)
        results = list(end.operands)
        function.erase()
        return results

    def _restore(self, barrier: Any) -> None:
        settings = {each.name: each.attr for each in barrier.attributes[_STANDS_FOR]}
        original = self.decompositions[settings["decomposition"].value]
        labels = _labels(original)
        operands = list(barrier.operands)[: len(labels)]
        # The operands that only carried a size are constants now, and move inside.
        fixed = {
            index: value
            for index, (operand, row) in enumerate(zip(operands, labels))
            if "fxhlo.role" in row and (value := _constant_integer(operand)) is not None
        }
        settings["decomposition"] = ir.FlatSymbolRefAttr.get(self._decomposition(original, operands, fixed))
        if "composite_attributes" in settings:
            settings["composite_attributes"] = _filled(settings["composite_attributes"], labels, fixed)
        results = list(barrier.results)[len(labels) :]
        with ir.InsertionPoint(barrier), barrier.location:
            kept = [operand for index, operand in enumerate(operands) if index not in fixed]
            composite = _create("stablehlo.composite", results, kept, **settings)
        _replace(barrier, [*operands, *composite.results])

    def _decomposition(self, original: Any, operands: Sequence[Any], fixed: dict[int, Any]) -> str:
        name = original.attributes["sym_name"].value
        key = (name, *(operand.type for operand in operands), *fixed.items())
        if key in self.refined:
            return self.refined[key]
        scratch = ir.Module.create()
        function = original.clone(ir.InsertionPoint(scratch.body)).operation
        _rename(function, "main", "public")
        block = function.regions[0].blocks[0]
        for index in reversed(range(len(operands))):
            argument = block.arguments[index]
            argument.set_type(operands[index].type)
            if index in fixed:
                with ir.InsertionPoint.at_block_begin(block):
                    argument.replace_all_uses_with(
                        _create("stablehlo.constant", [argument], [], value=fixed[index]).result
                    )
                block.erase_argument(index)
        if fixed:
            rows = [row for index, row in enumerate(function.attributes["arg_attrs"]) if index not in fixed]
            function.attributes["arg_attrs"] = ir.ArrayAttr.get(rows)
        retype(function)
        self._refine_main(scratch)
        self.refined[key] = unused_name(re.sub(r"_\d+$", "", name), set(self.refined.values()))
        _rename(function, self.refined[key], "private")
        self.module.body.append(function)
        return self.refined[key]


def _create(name: str, typed_like: Sequence[Any], operands: Sequence[Any], /, **attributes: Any) -> Any:
    return ir.Operation.create(name, [value.type for value in typed_like], list(operands), attributes)


def _replace(operation: Any, values: Sequence[Any]) -> None:
    for old, new in zip(operation.results, values, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()


def _rename(function: Any, name: str, visibility: str) -> None:
    function.attributes["sym_name"] = ir.StringAttr.get(name)
    function.attributes["sym_visibility"] = ir.StringAttr.get(visibility)


def _labels(function: Any) -> list[dict[str, str]]:
    if "arg_attrs" not in function.attributes:
        return [{} for _ in function.regions[0].blocks[0].arguments]
    return [{label.name: label.attr.value for label in row} for row in function.attributes["arg_attrs"]]


def _constant_integer(value: Any) -> Any:
    is_constant = getattr(value.owner, "name", "") == "stablehlo.constant"
    return (
        value.owner.attributes["value"] if is_constant and str(value.type) in ("tensor<i32>", "tensor<i64>") else None
    )


def _filled(attributes: Any, labels: Sequence[dict[str, str]], fixed: dict[int, Any]) -> Any:
    """Write the sizes that are now known over their `DYNAMIC` marks."""

    def fill(attribute: Any, positions: Iterator[int]) -> Any:
        if isinstance(attribute, ir.ArrayAttr):
            return ir.ArrayAttr.get([fill(item, positions) for item in attribute])
        if isinstance(attribute, ir.DictAttr):
            return ir.DictAttr.get({item.name: fill(item.attr, positions) for item in attribute})
        if isinstance(attribute, ir.IntegerAttr) and attribute.value == DYNAMIC:
            size = fixed.get(next(positions, -1))
            return attribute if size is None else ir.IntegerAttr.get(attribute.type, size[0])
        return attribute

    def operands_of(name: str) -> Iterator[int]:
        return (index for index, row in enumerate(labels) if row == {"fxhlo.name": name, "fxhlo.role": "attribute"})

    return ir.DictAttr.get({each.name: fill(each.attr, operands_of(each.name)) for each in attributes})
