"""Edits a finished module with the functions of `hlo`, so that a rewrite reads like a rule."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from jax.extend.mlir import ir

from fxhlo.transforms.modules import operations_in, result_types, retype
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.hlo.builder import Builder, Scope, current, run_passes
from fxhlo_maps.hlo.channels import pointwise

# Takes an op and its operands. Gives what replaces its results, or None to leave it.
Rewrite = Callable[..., Value | Sequence[Value] | None]

_DTYPES = {TensorType((), dtype).mlir()[len("tensor<") : -1]: dtype for dtype in hlo.DTYPES}
_numbers = itertools.count()


def op_names(words: str) -> set[str]:
    return {f"stablehlo.{word}" for word in words.split()}


# These give elements of their operands, or of their bodies' results, as they are.
MOVES = op_names("""reshape dynamic_reshape transpose reverse slice dynamic_slice real_dynamic_slice gather
    dynamic_gather concatenate broadcast_in_dim dynamic_broadcast_in_dim pad dynamic_pad dynamic_update_slice select
    optimization_barrier while if""")


def editing(module: Any) -> contextlib.AbstractContextManager[Builder]:
    return Builder(module).active()


def before(operation: Any) -> contextlib.AbstractContextManager[None]:
    """New ops go in front of this one, and take its location."""
    builder = current()
    builder.location = operation.location
    return builder.inside(Scope(None, ir.InsertionPoint(operation)))


@contextlib.contextmanager
def after(operation: Any) -> Iterator[None]:
    builder = current()
    builder.location = operation.location
    with builder.inside(Scope(None, ir.InsertionPoint.after(operation))):
        yield


def dtype_of(handle: Any) -> torch.dtype:
    return dtype_in(handle.type)


def dtype_in(kind: Any) -> torch.dtype:
    return _DTYPES[str(kind.element_type)]


def has_dtype(kind: Any) -> bool:
    """False for a quantised type."""
    return str(kind.element_type) in _DTYPES


def result_dtypes(module: Any) -> list[torch.dtype]:
    return list(map(dtype_in, result_types(module)))


def value(handle: Any) -> Value:
    """An SSA value as a `Value`, for use at the present place. A dynamic size is read from the tensor itself."""
    shape = [size if size >= 0 else sympy.Symbol(f"size{next(_numbers)}", integer=True) for size in handle.type.shape]
    result = Value(handle, tuple(shape), dtype_of(handle))
    for axis, size in enumerate(shape):
        if sizes.is_symbolic(size):
            hlo.define_from_argument(sizes.Linear(size, 1, 0), result, axis)
    return result


def rewrite(module: Any, rewrites: Mapping[str, Rewrite]) -> None:
    """Apply a rewrite to each op whose name, such as "scatter", has one. The ops that it makes are left alone."""
    with editing(module):
        for operation in operations_in(module.operation):
            if function := rewrites.get(operation.name.removeprefix("stablehlo.")):
                with before(operation):
                    results = function(operation, *map(value, operation.operands))
                if results is not None:
                    replace(operation, [each.handle for each in ([results] if isinstance(results, Value) else results)])


def rewrite_in_turn(module: Any, steps: Sequence[tuple[str, Rewrite]]) -> None:
    """Each step has the names of some ops, as words, and their rewrite. It sees the ops that earlier steps made."""
    for names, function in steps:
        rewrite(module, dict.fromkeys(names.split(), function))


def replace(operation: Any, handles: Sequence[Any]) -> None:
    for old, new in zip(operation.results, handles, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()


def wrap(operation: Any, function: Callable[[Value], Value]) -> None:
    """Put `function(result)` between an op and its users."""
    for result in operation.results:
        uses = [(use.owner, use.operand_number) for use in result.uses]
        with after(operation):
            wrapped = function(value(result)).handle
        for user, position in uses:
            user.operands[position] = wrapped


def copy_of(operation: Any, operands: Sequence[Value], dtypes: Mapping[torch.dtype, torch.dtype] = {}) -> list[Value]:
    """The same op on other operands. Its results, and all inside its regions, take the other `dtypes`."""
    copy = operation.clone(current().scope.end).operation
    for position, operand in enumerate(operands):
        copy.operands[position] = operand.handle
    if dtypes:
        _retype(copy, dtypes)
    return list(map(value, copy.results))


def change_dtypes(module: Any, dtypes: Mapping[torch.dtype, torch.dtype]) -> None:
    """Of every value. Raises MLIRError if an op does not allow it."""
    inline_composites(module)
    with editing(module) as builder:
        _retype(builder.main, dtypes)
        retype(builder.main)
    module.operation.verify()


def _retype(operation: Any, dtypes: Mapping[torch.dtype, torch.dtype]) -> None:
    for inner in operations_in(operation):
        arguments = [each for region in inner.regions for each in region.blocks[0].arguments]
        for handle in (*inner.results, *arguments):
            if dtype := dtypes.get(dtype_of(handle)):
                if inner.name == "stablehlo.constant":
                    wrap(inner, functools.partial(hlo.convert, dtype=dtype))
                else:
                    handle.set_type(with_dtype(handle.type, dtype))


def computed_in(dtypes: Mapping[torch.dtype, torch.dtype], operation: Any, *operands: Value) -> list[Value] | None:
    """A rewrite, once it has its `dtypes`: the op is carried out in those, and its results are cast back."""
    if dtypes.keys().isdisjoint(x.dtype for x in operands):
        return None
    results = copy_of(operation, [x.to(dtypes.get(x.dtype, x.dtype)) for x in operands], dtypes)
    return [new.to(dtype_of(old)) for new, old in zip(results, operation.results)]


def replayed(region: Any, *arguments: Value) -> list[Value]:
    """The results of a copy of the body of a `reduce` or its kin, for these arguments."""
    *body, end = region.blocks[0].operations
    copies = dict(zip(region.blocks[0].arguments, arguments, strict=True))

    def operands(operation: Any) -> list[Value]:
        return [copies[each] if each in copies else value(each) for each in operation.operands]

    for operation in body:
        copies.update(zip(operation.results, copy_of(operation, operands(operation))))
    return operands(end)


def lifted(region: Any, *arguments: Value) -> list[Value]:
    """As `replayed`, but element by element over whole tensors."""
    *body, end = region.blocks[0].operations
    copies = dict(zip(region.blocks[0].arguments, arguments, strict=True))

    def operands(operation: Any) -> list[Value]:
        return [copies[each] if each in copies else value(each) for each in operation.operands]

    for operation in (each.operation for each in body):
        name, settings = operation.name.removeprefix("stablehlo."), operation.attributes
        inputs, dtype = hlo.broadcast_together(*operands(operation)), dtype_of(operation.result)
        if all(each.rank == 0 for each in inputs):
            (copies[operation.result],) = copy_of(operation, inputs)
        else:
            copies[operation.result] = pointwise(name, inputs, dtype, **{key: settings[key] for key in settings})
    shape = hlo.broadcast_shapes(*(each.shape for each in arguments))
    return [hlo.broadcast_to(each, shape) for each in operands(end)]


def folds_by(operation: Any, name: str) -> bool:
    """Whether the body of a `reduce` or its kin is this one op."""
    return [each.name for each in operation.regions[0].blocks[0].operations][:-1] == [f"stablehlo.{name}"]


def flag(operation: Any, name: str) -> bool:
    return name in operation.attributes and operation.attributes[name].value


def with_dtype(kind: Any, dtype: torch.dtype) -> Any:
    return ir.RankedTensorType.get(kind.shape, current().type(TensorType((), dtype)).element_type)


def producer(handle: Any) -> Any:
    """The op that gives a value, or None for the argument of a block."""
    return None if isinstance(owner := handle.owner, ir.Block) else owner.operation


def made_by(handle: Any, *names: str) -> Any:
    """The op that gives a value, if it has one of these names, such as "reshape"."""
    source = producer(handle)
    return source if source is not None and source.name.removeprefix("stablehlo.") in names else None


def constant_values(handle: Any) -> np.ndarray | None:
    """The elements of a constant, less their repetitions by broadcasting, or None for any other value."""
    while (source := producer(handle)) and source.name.endswith(("broadcast_in_dim", "reshape")):
        handle = source.operands[0]
    if source is None or source.name != "stablehlo.constant" or dtype_of(handle).is_complex:  # which Python cannot read
        return None
    elements = ir.DenseElementsAttr(source.attributes["value"])
    if dtype_of(handle).itemsize < 4 and dtype_of(handle).is_floating_point:  # which have no buffer interface
        return np.array(elements.get_splat_value().value) if elements.is_splat else None
    return np.asarray(np.asarray(elements).flat[:1] if elements.is_splat else elements)


def is_outside_reductions(operation: Any) -> bool:
    """The body of a `reduce` and its kin works on single elements, and can hold little but arithmetic."""
    return operation.parent.name in ("func.func", "stablehlo.if", "stablehlo.while")


def depends_on_data(handle: Any) -> bool:
    """False for arithmetic on constants and sizes."""
    pending, seen = [handle], set()
    while pending:
        source = producer(pending.pop())
        if source is None or source.regions or source.name.endswith(("iota", "custom_call")):
            return True
        if source.name != "stablehlo.get_dimension_size" and source not in seen:
            seen.add(source)
            pending += source.operands
    return False


def inline_composites(module: Any) -> None:
    functions = ir.SymbolTable(module.operation)
    for composite in operations_in(functions["main"].operation, "stablehlo.composite"):
        replace(composite, inlined(composite, functions))
    run_passes(module, "symbol-dce")


def inlined(composite: Any, functions: Any) -> list[Any]:
    """Put the ops of a composite's decomposition before it, and give their results."""
    copy = functions[composite.attributes["decomposition"].value].clone(ir.InsertionPoint(composite)).operation
    for inner in operations_in(copy, "stablehlo.composite"):
        replace(inner, inlined(inner, functions))
    results = move_body(copy.regions[0], composite.operands, composite)
    copy.erase()
    return results


def move_body(region: Any, arguments: Sequence[Any], place: Any) -> list[Any]:
    """Put a region's ops in front of another op, with these values for its arguments. Gives its results."""
    block = region.blocks[0]
    for argument, given in zip(block.arguments, arguments, strict=True):
        argument.replace_all_uses_with(given)
    *body, end = block.operations
    for operation in body:
        operation.move_before(place)
    return list(end.operands)
