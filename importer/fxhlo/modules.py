"""Operations on a finished module: printing, serialising, counting, and fixing its sizes."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from fxhlo import quantized_types
from fxhlo.refinement import operations_in, refine, retype
from fxhlo.signature import Slot
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType
from fxhlo_maps.hlo.builder import new_context, run_passes
from fxhlo_maps.hlo.calls import remove_unused_composites

LARGEST_SHOWN_CONSTANT = 256
MLIRError = ir.MLIRError
ALIAS = "tf.aliasing_output"  # the attribute that lets XLA update an argument in place


def text(module: Any, locations: bool = False, elide: bool = False) -> str:
    limit = LARGEST_SHOWN_CONSTANT if elide else None
    return module.operation.get_asm(large_elements_limit=limit, enable_debug_info=locations, assume_verified=True)


def place(location: Any) -> str:
    """The source line in an op's location, to end a message with."""
    location = ir.Location.from_attr(location.attr, location.context)  # a diagnostic's comes as the base class
    while isinstance(location, ir.NameLoc):
        location = location.child_loc
    return f" ({location.filename}:{location.start_line})" if isinstance(location, ir.FileLineColLoc) else ""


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


def portable(module: Any, target_version: str | None = None) -> bytes:
    copy = clone(module)
    if target_version is not None:
        _make_older(copy, target_version)
    run_passes(copy, "strip-debuginfo")  # so that the bytes do not depend on where the model's source lies
    return stablehlo.serialize_portable_artifact(copy, target_version or stablehlo.get_current_version())


def check_version(version: str) -> None:
    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    is_version = isinstance(version, str) and re.fullmatch(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}", version)
    if not (is_version and version_number(oldest) <= version_number(version) <= version_number(newest)):
        raise ValueError(f"target_version must be a StableHLO version from {oldest} to {newest}, not {version!r}")


def _make_older(module: Any, version: str) -> None:
    """Write out the ops that this version lacks, where StableHLO knows how, and name any that remains."""
    check_version(version)
    try:
        run_passes(module, f"stablehlo-compatibility-expander{{target={version}}}")
        run_passes(clone(module), f"stablehlo-legalize-to-vhlo,vhlo-to-version{{target={version}}}")
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        op = re.search(r"'vhlo\.(\w+?)_v\d+'", first.message)
        culprit = (
            ("an argument or result of @main" if op[1] == "func" else f"stablehlo.{op[1]}") if op else first.message
        )
        raise UnsupportedError(f"StableHLO {version} cannot express {culprit}{place(first.location)}") from None


def newest_version() -> str:
    return stablehlo.get_current_version()


def version_number(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def from_portable(artifact: bytes) -> Any:
    return stablehlo.deserialize_portable_artifact(new_context(), artifact)


def op_counts(module: Any) -> Counter[str]:
    counts: Counter[str] = Counter()

    def count(op: Any) -> Any:
        counts[op.name] += 1
        return ir.WalkResult.ADVANCE

    module.operation.walk(count)
    return Counter(
        {name: n for name, n in counts.items() if name.startswith("stablehlo.") and name != "stablehlo.return"}
    )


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


def rename(function: Any, name: str) -> None:
    function.attributes["sym_name"] = ir.StringAttr.get(name, function.context)


def result_types(module: Any) -> list[Any]:
    return list(main_of(module).attributes["function_type"].value.results)


def refined(module: Any, arguments: Sequence[Slot], only_result: int | None = None) -> Any:
    """Edits the module to have the shapes and the sizes that these arguments have fixed, as far as they are.

    With `only_result`, it computes that result alone and updates nothing.
    """
    with module.context, ir.Location.unknown():
        main = main_of(module)
        block = main.regions[0].blocks[0]
        if only_result is not None:
            keep_result(module, only_result)
        for argument, slot in zip(block.arguments, arguments, strict=True):
            argument.set_type(ir.Type.parse(TensorType(slot.sizes, slot.dtype).mlir()))
            if slot.role == "size" and isinstance(slot.number, int):
                with ir.InsertionPoint.at_block_begin(block):
                    value = ir.Attribute.parse(f"dense<{slot.number}> : {argument.type}")
                    argument.replace_all_uses_with(stablehlo.constant(value))
        retype(main)
    with quantized_types.casts_hidden(module):
        refine(module)
    return module


def keep_result(module: Any, index: int) -> None:
    """The module then updates nothing."""
    with module.context, ir.Location.unknown():
        main = main_of(module)
        end = _terminator(main)
        ir.Operation.create("func.return", operands=[end.operands[index]], ip=ir.InsertionPoint(end))
        end.erase()
        main.attributes["res_attrs"] = ir.ArrayAttr.get([list(main.attributes["res_attrs"])[index]])
        rows = [{each.name: each.attr for each in row if each.name != ALIAS} for row in labels_of(main, "arg_attrs")]
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, rows)))
        retype(main)
    remove_unused_composites(module)
    run_passes(module, "trivial-dce")


def labels_of(main: Any, side: str) -> list[Any]:
    """The attributes of each argument, for "arg_attrs", or of each result, for "res_attrs"."""
    return list(main.attributes[side]) if side in main.attributes else []


def _terminator(function: Any) -> Any:
    operations = function.regions[0].blocks[0].operations
    return operations[len(operations) - 1].operation


def relabel_shapes(module: Any, arguments: Sequence[Slot], results: Sequence[Slot]) -> None:
    """Bring `fxhlo.shape` up to date after some sizes were fixed."""
    main = main_of(module)
    with module.context:
        for side, slots in (("arg_attrs", arguments), ("res_attrs", results)):
            rows = []
            for labels, slot in zip(labels_of(main, side), slots, strict=True):
                row = {label.name: label.attr for label in labels if label.name != "fxhlo.shape"}
                if slot.shape_label:
                    row["fxhlo.shape"] = ir.StringAttr.get(slot.shape_label)
                rows.append(ir.DictAttr.get(row))
            main.attributes[side] = ir.ArrayAttr.get(rows)
