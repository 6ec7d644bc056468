"""A JAX primitive whose lowering is a finished StableHLO module."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import ad, batching, mlir

from fxhlo.transforms import modules
from fxhlo_maps.errors import UnsupportedError


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    """JAX hashes and prints a primitive's parameters, and a module may be large."""

    source: Callable[[str], bytes]  # for a platform

    def __repr__(self) -> str:
        return "@main"


def call(module: Module, arrays: Sequence[Any], results: Sequence[tuple[Any, Any]]) -> list[Any]:
    """Call `@main`, given each result's shape and dtype. Those that differ from the module's are converted."""
    return _PRIMITIVE.bind(*arrays, module=module, results=tuple((tuple(shape), dtype) for shape, dtype in results))


def _types(*arrays: Any, module: Module, results: Any) -> list[Any]:
    return [jax.core.ShapedArray(shape, dtype) for shape, dtype in results]


def _lower(platform: str, context: Any, *operands: Any, module: Module, results: Any) -> list[Any]:
    outer = context.module_context
    inner = ir.Module.parse(module.source(platform), outer.context)
    main = modules.main_of(inner)
    for labels in ("arg_attrs", "res_attrs"):  # which buffers are reused is now the caller's choice
        if labels in main.attributes:
            del main.attributes[labels]
    kind = ir.FunctionType(main.attributes["function_type"].value)
    name = mlir.merge_mlir_modules(outer.module, "fxhlo_main", inner, dst_symtab=outer.symbol_table)
    operands = tuple(map(_as_type, operands, kind.inputs))
    values = func.CallOp(kind.results, ir.FlatSymbolRefAttr.get(name), operands).results
    return [_as_type(value, _type_of(each)) for value, each in zip(values, context.avals_out, strict=True)]


def _type_of(result: Any) -> Any:
    shape = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in result.shape]
    return ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(result.dtype))


def _as_type(value: Any, kind: Any) -> Any:
    return value if value.type == kind else stablehlo.convert(kind, value)


def _eagerly(*arrays: Any, module: Module, results: Any) -> list[Any]:
    with jax.disable_jit(False):
        return _jitted(arrays, module, results)


def _one_by_one(arrays: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> tuple[list[Any], list[int]]:
    """The module has no axis for `vmap`, so it runs in a loop."""

    def one(slices: Sequence[Any]) -> list[Any]:
        given = [whole if part is None else part for whole, part in zip(arrays, slices)]
        return _PRIMITIVE.bind(*given, **parameters)

    mapped = [None if axis is None else jax.numpy.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes)]
    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


def _no_derivative(*args: Any, **parameters: Any) -> Any:
    raise UnsupportedError(
        "JAX cannot differentiate an imported module; import its gradient with fxhlo.export_gradients"
    )


_PRIMITIVE = Primitive("fxhlo")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_abstract_eval(_types)
_PRIMITIVE.def_impl(_eagerly)
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(_PRIMITIVE, functools.partial(_lower, _platform or ""), _platform)
batching.primitive_batchers[_PRIMITIVE] = _one_by_one
ad.primitive_jvps[_PRIMITIVE] = _no_derivative
_jitted = jax.jit(
    lambda arrays, module, results: _PRIMITIVE.bind(*arrays, module=module, results=results), static_argnums=(1, 2)
)
