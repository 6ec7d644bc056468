"""Carries the static shapes of a module's arguments through to all its ops, composites included.

StableHLO's refinement does not look inside a composite. So each one is inlined behind a barrier, which collects the
final types of its operands and results. Its decomposition is then refined for those, and it takes the barrier's place.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from fxhlo.signature import Signature, Slot, attributes
from fxhlo.transforms import editing, modules, quantized_types
from fxhlo.transforms.empty_gathers import pad_gathered_axes
from fxhlo.transforms.modules import operations_in, retype
from fxhlo.transforms.static_slices import restore_slices
from fxhlo_maps.hlo import TensorType
from fxhlo_maps.hlo.builder import run_passes
from fxhlo_maps.hlo.calls import DYNAMIC, unused_name

_PASSES = "trivial-dce,cse,stablehlo-refine-shapes,func.func(stablehlo-canonicalize-dynamism),trivial-dce"
_MOST_RUNS = 32
_STANDS_FOR = "fxhlo.composite"


def refined(module: Any, arguments: Sequence[Slot]) -> Any:
    """Edits the module to have the shapes and the sizes that these arguments have fixed, as far as they are."""
    with module.context, ir.Location.unknown():
        if any(0 in slot.sizes for slot in arguments):
            pad_gathered_axes(module)
        main = modules.main_of(module)
        block = main.regions[0].blocks[0]
        for argument, slot in zip(block.arguments, arguments, strict=True):
            argument.set_type(ir.Type.parse(TensorType(slot.sizes, slot.dtype).mlir()))
            if slot.fixed_size is not None:
                with ir.InsertionPoint.at_block_begin(block):
                    value = ir.Attribute.parse(f"dense<{slot.number}> : {argument.type}")
                    argument.replace_all_uses_with(stablehlo.constant(value))
        retype(main)
    with quantized_types.casts_hidden(module):
        refine(module)
    return module


def update_shapes(module: Any, signature: Signature) -> None:
    """Bring the shapes in the attributes of `@main` up to date, after some sizes were fixed."""
    main = modules.main_of(module)
    with module.context:
        for side, slots in (("arg_attrs", signature.arguments), ("res_attrs", signature.results)):
            pairs = zip(attributes.read(main, side), slots, strict=True)
            rows = [modules.with_attribute(row, attributes.SHAPE, slot.shape_label) for row, slot in pairs]
            main.attributes[side] = ir.ArrayAttr.get(rows)


def refine(module: Any) -> None:
    with module.context, ir.Location.unknown():
        if len(module.body.operations) == 1:
            _run_passes(module)
        else:
            _Refiner(module).run()
        restore_slices(module)


def _run_passes(module: Any) -> None:
    """One run can leave an op dynamic whose operands it has made static: a loop after a branch, or a pad of a pad."""
    _run_once(module)
    before = None
    while (left := _lagging(module)) and left != before:
        _run_once(module)
        before = left


def _run_once(module: Any) -> None:
    """The refinement gives up after two rounds, but keeps what it has found."""
    for left in reversed(range(_MOST_RUNS)):
        try:
            run_passes(module, _PASSES)
            break
        except modules.MLIRError as error:
            if not (left and "Failed to converge" in str(error)):
                raise


def _lagging(module: Any) -> list[Any]:
    def lags(op: Any) -> bool:
        if op.name == "stablehlo.while":
            return any(a.type != b.type for a, b in zip(op.operands, op.results))
        return op.name == "stablehlo.pad" and op.operands[0].type.has_static_shape > op.result.type.has_static_shape

    return [*filter(lags, operations_in(module.operation))]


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
        _run_passes(module)
        for barrier in operations_in(module.operation, "stablehlo.optimization_barrier"):
            if _STANDS_FOR in barrier.attributes:
                self._restore(barrier)

    def _hide(self, composite: Any) -> None:
        held = [*composite.operands, *editing.inlined(composite, self.decompositions)]
        settings = ir.DictAttr.get({key: composite.attributes[key] for key in composite.attributes})
        with ir.InsertionPoint(composite), composite.location:
            barrier = _create("stablehlo.optimization_barrier", held, held, **{_STANDS_FOR: settings})
        editing.replace(composite, list(barrier.results)[len(composite.operands) :])

    def _restore(self, barrier: Any) -> None:
        settings = {each.name: each.attr for each in barrier.attributes[_STANDS_FOR]}
        original = self.decompositions[settings["decomposition"].value]
        rows = _attributes_of(original)
        operands = list(barrier.operands)[: len(rows)]
        # The operands that only carried a size are constants now, and move inside.
        fixed = {
            index: value
            for index, (operand, row) in enumerate(zip(operands, rows))
            if "fxhlo.role" in row and (value := _constant_integer(operand)) is not None
        }
        settings["decomposition"] = ir.FlatSymbolRefAttr.get(self._decomposition(original, operands, fixed))
        if "composite_attributes" in settings:
            settings["composite_attributes"] = _filled(settings["composite_attributes"], rows, fixed)
        results = list(barrier.results)[len(rows) :]
        with ir.InsertionPoint(barrier), barrier.location:
            kept = [operand for index, operand in enumerate(operands) if index not in fixed]
            composite = _create("stablehlo.composite", results, kept, **settings)
        editing.replace(barrier, [*operands, *composite.results])

    def _decomposition(self, original: Any, operands: Sequence[Any], fixed: dict[int, Any]) -> str:
        name = original.attributes["sym_name"].value
        key = (name, *(operand.type for operand in operands), *fixed.items())
        if key in self.refined:
            return self.refined[key]
        scratch = ir.Module.create()
        function = original.clone(ir.InsertionPoint(scratch.body)).operation
        modules.rename(function, "main", "public")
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
        modules.rename(function, self.refined[key], "private")
        self.module.body.append(function)
        return self.refined[key]


def _create(name: str, typed_like: Sequence[Any], operands: Sequence[Any], /, **attributes: Any) -> Any:
    return ir.Operation.create(name, [value.type for value in typed_like], list(operands), attributes)


def _attributes_of(function: Any) -> list[dict[str, str]]:
    if "arg_attrs" not in function.attributes:
        return [{} for _ in function.regions[0].blocks[0].arguments]
    return [{each.name: each.attr.value for each in row} for row in function.attributes["arg_attrs"]]


def _constant_integer(value: Any) -> Any:
    is_constant = getattr(value.owner, "name", "") == "stablehlo.constant"
    return (
        value.owner.attributes["value"] if is_constant and str(value.type) in ("tensor<i32>", "tensor<i64>") else None
    )


def _filled(attributes: Any, rows: Sequence[dict[str, str]], fixed: dict[int, Any]) -> Any:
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
        return (index for index, row in enumerate(rows) if row == {"fxhlo.name": name, "fxhlo.role": "attribute"})

    return ir.DictAttr.get({each.name: fill(each.attr, operands_of(each.name)) for each in attributes})
