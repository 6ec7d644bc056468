"""Operations on a finished module: printing, serialising, counting, and fixing its sizes."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend import mlir
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from fxhlo.signature import Slot
from fxhlo_maps.hlo import TensorType
from fxhlo_maps.hlo.builder import new_context, run_passes


def text(module: Any, locations: bool = False) -> str:
    return module.operation.get_asm(enable_debug_info=locations, assume_verified=True)


def to_bytes(module: Any) -> bytes:
    """MLIR's own bytecode, which only this version of it is sure to read."""
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def parse(source: bytes | str) -> Any:
    """A module in a context of its own, which no other thread touches."""
    return ir.Module.parse(source, new_context())


def portable(module: Any, target_version: str | None = None) -> bytes:
    copy = parse(to_bytes(module))
    run_passes(copy, "strip-debuginfo")  # so that the bytes do not depend on where the model's source lies
    return stablehlo.serialize_portable_artifact(copy, target_version or stablehlo.get_current_version())


def op_counts(module: Any) -> Counter[str]:
    counts: Counter[str] = Counter()

    def count(op: Any) -> Any:
        counts[op.name] += 1
        return ir.WalkResult.ADVANCE

    module.operation.walk(count)
    return Counter(
        {name: n for name, n in counts.items() if name.startswith("stablehlo.") and name != "stablehlo.return"}
    )


def main_of(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"].operation


def refined(source: bytes, arguments: Sequence[Slot], only_result: int | None = None) -> Any:
    """The module with the shapes and the sizes that these arguments have fixed, as far as they are.

    With `only_result`, it computes that result alone and updates nothing.
    """
    module = parse(source)
    with module.context, ir.Location.unknown():
        main = main_of(module)
        block = main.regions[0].blocks[0]
        if only_result is not None:
            _keep_result(module, main, only_result)
        for argument, slot in zip(block.arguments, arguments, strict=True):
            argument.set_type(ir.Type.parse(TensorType(slot.sizes, slot.dtype).mlir()))
            if slot.role == "size" and isinstance(slot.number, int):
                with ir.InsertionPoint.at_block_begin(block):
                    value = ir.Attribute.parse(f"dense<{slot.number}> : {argument.type}")
                    argument.replace_all_uses_with(stablehlo.constant(value))
        _retype(main)
    module = parse(mlir.refine_polymorphic_shapes(to_bytes(module), validate_static_shapes=False))
    run_passes(module, "trivial-dce")
    return module


def _keep_result(module: Any, main: Any, index: int) -> None:
    end = _terminator(main)
    with ir.InsertionPoint(end):
        ir.Operation.create("func.return", operands=[end.operands[index]])
    end.erase()
    del main.attributes["arg_attrs"], main.attributes["res_attrs"]
    _retype(main)
    run_passes(module, "trivial-dce")


def _terminator(function: Any) -> Any:
    operations = function.regions[0].blocks[0].operations
    return operations[len(operations) - 1].operation


def _retype(function: Any) -> None:
    sides = function.regions[0].blocks[0].arguments, _terminator(function).operands
    function.attributes["function_type"] = ir.TypeAttr.get(
        ir.FunctionType.get(*([v.type for v in side] for side in sides))
    )


def relabel_shapes(module: Any, slots: Mapping[str, Sequence[Slot]]) -> None:
    """Bring `fxhlo.shape` up to date after some sizes were fixed. The keys are "arg_attrs" and "res_attrs"."""
    main = main_of(module)
    with module.context:
        for side, side_slots in slots.items():
            rows = []
            for labels, slot in zip(main.attributes[side], side_slots, strict=True):
                row = {label.name: label.attr for label in labels if label.name != "fxhlo.shape"}
                if slot.shape_label:
                    row["fxhlo.shape"] = ir.StringAttr.get(slot.shape_label)
                rows.append(ir.DictAttr.get(row))
            main.attributes[side] = ir.ArrayAttr.get(rows)
