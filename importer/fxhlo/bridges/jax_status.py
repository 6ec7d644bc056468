"""Raises for a failed data check in JAX: at once if the status has a value, and else when the computation runs."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from fxhlo_maps.errors import InputError


def checked(status: Any, results: Sequence[Any], messages: Sequence[str]) -> list[Any]:
    """The results, which pass through so that JAX cannot drop the check while it uses any of them."""
    return _PRIMITIVE.bind(status, *results, messages=tuple(messages))


def _eagerly(status: Any, *results: Any, messages: Sequence[str]) -> list[Any]:
    if number := int(status):
        raise InputError(messages[number - 1])
    return list(results)


def _lower(context: Any, status: Any, *results: Any, messages: Sequence[str]) -> Sequence[Any]:
    def fail(number: Any) -> None:
        jax.debug.callback(lambda number: _eagerly(number, messages=messages), number)

    def check(number: Any) -> list[Any]:
        jax.lax.cond(number != 0, fail, lambda _: None, number)
        return []

    if not context.module_context.lowering_parameters.for_export:  # a file cannot call Python
        mlir.lower_fun(check)(context.replace(avals_in=context.avals_in[:1], avals_out=[]), status)
    return results


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], messages: Sequence[str]) -> tuple[list[Any], Any]:
    return checked(arrays[0].max(), arrays[1:], messages), axes[1:]


_PRIMITIVE = Primitive("fxhlo_status")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_abstract_eval(lambda status, *results, messages: results)
_PRIMITIVE.def_impl(_eagerly)
mlir.register_lowering(_PRIMITIVE, _lower)
batching.primitive_batchers[_PRIMITIVE] = _batched
