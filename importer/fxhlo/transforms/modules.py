"""Operations on a finished module: copying it, and finding its parts."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir

from fxhlo.signature import attributes
from fxhlo_maps.hlo.builder import new_context, run_passes
from fxhlo_maps.hlo.calls import remove_unused_composites

MLIRError = ir.MLIRError


def to_bytes(module: Any) -> bytes:
    """MLIR's own bytecode, which only this version of it is sure to read."""
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def parse(source: bytes | str) -> Any:
    """A module in a context of its own, which no other thread touches."""
    return ir.Module.parse(source, new_context())


def clone(module: Any) -> Any:
    """In the same context, so that the two share their constants."""
    copy = ir.Module.create(module.operation.location)
    for function in module.body.operations:
        function.clone(ir.InsertionPoint(copy.body))
    return copy


def without_names(module: Any) -> str:
    """Equal for modules that differ only in their locations and in the attributes of their arguments and results."""
    return "".join(f"{each.attributes['sym_name']}{each.regions[0].blocks[0]}" for each in module.body.operations)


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
    sides = block.arguments, block.operations[-1].operands
    function.attributes["function_type"] = ir.TypeAttr.get(
        ir.FunctionType.get(*([value.type for value in side] for side in sides))
    )


def terminator(region: Any) -> Any:
    return region.blocks[0].operations[-1].operation


def rename(function: Any, name: str, visibility: str | None = None) -> None:
    function.attributes["sym_name"] = ir.StringAttr.get(name, function.context)
    if visibility:
        function.attributes["sym_visibility"] = ir.StringAttr.get(visibility, function.context)


def with_attribute(row: Any, name: str, text: str | None) -> Any:
    """A dict of attributes with this one set, or else without it."""
    others = {each.name: each.attr for each in row if each.name != name}
    return ir.DictAttr.get(others if text is None else others | {name: ir.StringAttr.get(text)})


def op_counts(module: Any) -> Counter[str]:
    names = (operation.name for operation in operations_in(module.operation))
    return Counter(name for name in names if name.startswith("stablehlo.") and name != "stablehlo.return")


def nodes_with(module: Any, names: Sequence[str]) -> set[str]:
    """The FX nodes that one of these StableHLO ops came from."""
    operations = [each for name in names for each in operations_in(module.operation, f"stablehlo.{name}")]
    return set(filter(None, map(node_of, operations)))


def node_of(operation: Any) -> str | None:
    location, name = operation.location, None
    while isinstance(location, ir.NameLoc):  # the module path, then the node
        location, name = location.child_loc, location.name_str
    return name


def main_of(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"].operation


def result_types(module: Any) -> list[Any]:
    return list(main_of(module).attributes["function_type"].value.results)


def keep_result(module: Any, index: int) -> None:
    """The module then updates nothing."""
    with module.context, ir.Location.unknown():
        main = main_of(module)
        end = terminator(main.regions[0])
        ir.Operation.create("func.return", operands=[end.operands[index]], ip=ir.InsertionPoint(end))
        end.erase()
        main.attributes["res_attrs"] = ir.ArrayAttr.get([list(main.attributes["res_attrs"])[index]])
        rows = attributes.read(main, "arg_attrs")
        main.attributes["arg_attrs"] = ir.ArrayAttr.get([with_attribute(row, attributes.ALIAS, None) for row in rows])
        retype(main)
    remove_unused_composites(module)
    run_passes(module, "trivial-dce")
