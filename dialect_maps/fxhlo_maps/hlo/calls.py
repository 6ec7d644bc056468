"""Ops that name their meaning for a back end: composites, which bring a definition, and custom calls, which do not."""

import enum
import functools
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jax.extend.mlir import ir

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import Scope, current, emit_many, run_passes, string_attribute
from fxhlo_maps.hlo.dtypes import TensorType, dtype_name
from fxhlo_maps.hlo.value import Value

# MLIR's own mark for an entry of an attribute that an operand gives.
DYNAMIC = -(2**63)
Labels = dict[str, str]


def composite(
    name: str,
    body: Callable[..., Value | Sequence[Value]],
    operands: Sequence[Value],
    attributes: Mapping[str, Any] | None = None,
    *,
    operand_names: Sequence[str] = (),
) -> list[Value]:
    """A `stablehlo.composite` whose decomposition is `body(*operands)`.

    Further operands follow these: the attributes' dynamic sizes, then whatever else the body takes from around it.
    """
    if not re.fullmatch(r"[^\s.]+\.\S+", name):
        raise UnsupportedError(f"a composite's name needs a namespace, as in mylib.op, but this is {name!r}")
    builder = current()
    encoded, dynamic = _attributes(attributes or {}, ir.ArrayAttr.get)
    operands = [*operands, *(value for _, value in dynamic)]
    labels: list[Labels] = [{"fxhlo.name": each} for each in operand_names]
    labels += [{}] * (len(operands) - len(dynamic) - len(labels))
    labels += [{"fxhlo.name": key, "fxhlo.role": "attribute"} for key, _ in dynamic]

    function = ir.Operation.create("func.func", regions=1, ip=ir.InsertionPoint(builder.module.body))
    block = function.regions[0].blocks.append(*(builder.type(operand.type) for operand in operands))
    arguments = [Value(handle, *operand.type) for handle, operand in zip(block.arguments, operands)]
    site, outer, skipped, draws = builder.site, builder.scope, builder.skipped_checks, builder.draws
    with builder.inside(
        Scope(block, ir.InsertionPoint(block), ChainMap(), outer.symbols.new_child(), outer.iterations)
    ):
        _read_sizes_from(arguments, outer)
        given = body(*arguments[: len(arguments) - len(dynamic)])
        results = [given] if isinstance(given, Value) else list(given)
        ir.Operation.create("func.return", operands=[result.handle for result in results], ip=builder.scope.end)
    if outer.is_checked and builder.skipped_checks > skipped:
        # A status among its results would change what the composite means. So its checks are made beside it.
        builder.locate(site)
        builder.draws = draws
        with builder.aside():
            body(*operands[: len(operands) - len(dynamic)])
    builder.locate(site)
    if not all(hlo.is_defined(size) for result in results for size in result.shape):
        raise UnsupportedError(f"a result of the composite {name} has a shape that depends on data")

    remove_unused(block)
    captured = _capture(block)
    labels += [{"fxhlo.role": "captured"}] * len(captured)
    result_types = [builder.type(result.type) for result in results]
    operation = ir.Operation.create(
        "stablehlo.composite",
        result_types,
        [*(operand.handle for operand in operands), *captured],
        {
            "name": string_attribute(name),
            "composite_attributes": encoded,
            "decomposition": ir.FlatSymbolRefAttr.get(_share(function, name, labels, result_types)),
        },
        loc=builder.location,
        ip=outer.end,
    )
    return [Value(handle, *result.type) for handle, result in zip(operation.results, results)]


def _read_sizes_from(arguments: Sequence[Value], outer: Scope) -> None:
    """A body reads a size from its own arguments if it can, and else is handed the number, not a whole tensor."""
    builder = current()

    def outside(read: Callable[[], Value]) -> Value:
        with builder.inside(outer):
            return read()

    for symbol, meaning in outer.symbols.items():
        if callable(meaning) and not sizes.is_symbolic(meaning):
            hlo.define(symbol, functools.partial(outside, meaning))
    for argument in reversed(arguments):
        for axis, size in enumerate(argument.shape):
            if linear := sizes.as_linear(hlo.resolved(size)):
                hlo.define_from_argument(linear, argument, axis)


def _blocks_in(operation: Any) -> Iterator[Any]:
    return (block for region in operation.regions for block in region.blocks)


def remove_unused(block: Any) -> None:
    """MLIR's own clean-up keeps every composite, because it cannot tell that they have no effects."""
    for operation in reversed(list(block.operations)[:-1]):
        is_used = any(next(iter(result.uses), None) is not None for result in operation.results)
        if is_used or _has_effects(operation):
            for inner in _blocks_in(operation):
                remove_unused(inner)
        else:
            operation.erase()


def _has_effects(operation: Any) -> bool:
    inner = (each for block in _blocks_in(operation) for each in block.operations)
    return "has_side_effect" in operation.attributes or any(map(_has_effects, inner))


def _capture(entry: Any) -> list[Any]:
    """Give a function an argument for each value that it uses from outside, and return those values."""
    own: set[Any] = set()
    arguments: dict[Any, Any] = {}

    def visit(block: Any) -> None:
        own.update(block.arguments)
        for operation in block.operations:
            for index, operand in enumerate(list(operation.operands)):
                if operand not in own:
                    if operand not in arguments:
                        arguments[operand] = entry.add_argument(operand.type, ir.Location.unknown())
                    operation.operands[index] = arguments[operand]
            for inner in _blocks_in(operation):
                visit(inner)
            own.update(operation.results)

    visit(entry)
    return list(arguments)


def _share(function: Any, name: str, labels: Sequence[Labels], result_types: Sequence[Any]) -> str:
    """Finish a function and give its name, or drop it and give the name of an equal one."""
    functions, attributes = current().functions, function.attributes
    stem = re.sub(r"[^\w.]", "_", name, flags=re.ASCII) + ".impl"
    argument_types = [argument.type for argument in function.regions[0].blocks[0].arguments]
    attributes["sym_name"] = string_attribute(stem)
    attributes["sym_visibility"] = string_attribute("private")
    attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(argument_types, result_types))
    if any(labels):
        rows = [{key: string_attribute(text) for key, text in row.items()} for row in labels]
        attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, rows)))
    text = function.get_asm(use_local_scope=True, assume_verified=True)
    if text in functions:
        function.erase()
    else:
        functions[text] = unused_name(stem, set(functions.values()))
        attributes["sym_name"] = string_attribute(functions[text])
    return functions[text]


def unused_name(stem: str, taken: set[str]) -> str:
    names = (f"{stem}_{number}" if number else stem for number in range(len(taken) + 1))
    return next(name for name in names if name not in taken)


def remove_unused_composites(module: Any) -> None:
    if len(module.body.operations) > 1:
        remove_unused(module.body.operations[0].regions[0].blocks[0])
        run_passes(module, "symbol-dce")


def custom_call(
    name: str, operands: Sequence[Value], results: Sequence[TensorType], attributes: Mapping[str, Any] | None = None
) -> list[Value]:
    """A `stablehlo.custom_call` in the form of XLA's typed FFI. One with no results is taken to have side effects."""
    encoded, dynamic = _attributes(attributes or {}, _dense)
    operands = [*operands, *(value for _, value in dynamic)]
    settings = {"call_target_name": string_attribute(name), "api_version": "4 : i32", "backend_config": encoded}
    if not results:
        settings["has_side_effect"] = "true"
    if not all(sizes.is_static(result.shape) for result in results):
        # Nothing else could tell what shapes the results have. Fixing the sizes removes these operands.
        positions = list(range(len(operands), len(operands) + len(results)))
        settings["indices_of_shape_operands"] = f"dense<{positions}> : tensor<{len(positions)}xi64>"
        operands += [hlo.size_vector(result.shape) for result in results]
    return emit_many("custom_call", operands, results, **settings)


def _dense(items: list[Any]) -> Any:
    """XLA's FFI takes lists of numbers as dense tensors only."""
    kinds = {str(getattr(item, "type", "")) for item in items}
    if kinds <= {"i64", "f64"}:
        dtype = np.float64 if "f64" in kinds else np.int64
        return ir.DenseElementsAttr.get(np.array([item.value for item in items], dtype))
    return ir.ArrayAttr.get(items)


def _attributes(values: Mapping[str, Any], as_list: Callable[..., Any]) -> tuple[Any, list[tuple[str, Value]]]:
    """A dictionary attribute, and the value of each `DYNAMIC` entry in it. None stands for no attribute."""
    dynamic: list[tuple[str, Value]] = []

    def encode(key: str, value: Any) -> Any:
        value = sizes.plain(value.item() if isinstance(value, np.generic) else value)
        if sizes.is_symbolic(value):
            dynamic.append((key, hlo.evaluate(value)))
            value = DYNAMIC
        if isinstance(value, bool):
            return ir.BoolAttr.get(value)
        if isinstance(value, int) and DYNAMIC <= value < -DYNAMIC:
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        if isinstance(value, float):
            return ir.FloatAttr.get(ir.F64Type.get(), value)
        if isinstance(value, complex):
            return encode(key, [value.real, value.imag])
        if isinstance(value, str | torch.dtype | enum.Enum):
            return string_attribute(dtype_name(value) if isinstance(value, torch.dtype) else str(value))
        if isinstance(value, list | tuple):
            return as_list([encode(key, "none" if item is None else item) for item in value])
        if isinstance(value, Mapping):
            return ir.DictAttr.get({str(k): encode(key, v) for k, v in sorted(value.items()) if v is not None})
        raise UnsupportedError(f"{key}={value!r} cannot be written as an attribute")

    return ir.DictAttr.get({key: encode(key, value) for key, value in values.items() if value is not None}), dynamic
