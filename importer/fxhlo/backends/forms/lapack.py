"""LAPACK's kernels, by way of JAX, in place of the loops that `fxhlo_maps.numerics` names.

A kernel takes and gives what its loop carries. If either is not finite, the loop runs after all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.lax import linalg

from fxhlo.transforms import editing, modules
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.hlo.builder import current
from fxhlo_maps.numerics.matrices import ALGORITHM

_FEWEST_ROWS = 24  # below that the loop, which takes a whole batch at once, is as quick


def _adjoint(a: Any) -> Any:
    return jnp.conj(a.mT)


def _with_diagonal(values: Any, like: Any) -> Any:
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, like.shape[-2] - values.shape[-1])])
    return jnp.where(jnp.eye(*like.shape[-2:], dtype=bool), padded[..., None], 0).astype(like.dtype)


def _lu(a: Any, _: Any) -> Sequence[Any]:
    packed, pivots, _ = linalg.lu(a)
    return packed, pivots[..., None]


def _qr(a: Any, _: Any) -> Sequence[Any]:
    packed, taus = jnp.linalg.qr(a, mode="raw")
    return packed.mT, taus[..., None]


def _q_times(b: Any, packed: Any, taus: Any, adjoint: bool) -> Sequence[Any]:
    return linalg.ormqr(packed[..., : taus.shape[-2]], taus[..., 0], b, transpose=adjoint), packed, taus


def _eigh(busy: Any, a: Any, _: Any) -> Sequence[Any]:
    vectors, values = linalg.eigh(a, symmetrize_input=False)
    return busy, _with_diagonal(values, a), _adjoint(vectors)


def _svd(busy: Any, a: Any, _: Any) -> Sequence[Any]:
    u, values, vh = linalg.svd(a, full_matrices=a.shape[-2] > a.shape[-1])
    return busy, jnp.zeros_like(a).at[..., : values.shape[-1], :].set(values[..., None] * vh), _adjoint(u)


def _singular_values(busy: Any, a: Any, rotations: Any) -> Sequence[Any]:
    return busy, _with_diagonal(linalg.svd(a, compute_uv=False), a), rotations


def _schur(t: Any, q: Any) -> Sequence[Any]:
    """It does the work of the loop that follows too, which then finds none left."""
    return linalg.schur(t)


_KERNELS: dict[str, Callable[..., Sequence[Any]]] = {
    "lu": _lu,
    "cholesky": lambda a, failed: (linalg.cholesky(a, symmetrize_input=False), failed),
    "qr": _qr,
    "q times": functools.partial(_q_times, adjoint=False),
    "adjoint of q times": functools.partial(_q_times, adjoint=True),
    "eigh": _eigh,
    "svd": _svd,
    "singular values": _singular_values,
    "hessenberg": _schur,
}


def kernel(loop: Any, counter: Value, *carried: Value) -> list[Value] | None:
    name = loop.attributes[ALGORITHM].value if ALGORITHM in loop.attributes else None
    matrix = next((x for x in carried if x.rank >= 2), None)
    if name not in _KERNELS or matrix is None or matrix.shape[-2] < _FEWEST_ROWS or any(0 in x.shape for x in carried):
        return None
    if matrix.dtype.itemsize < 4 or next(iter(loop.results[0].uses), None):
        return None
    is_finite = _all_finite(carried)
    results = _called(_KERNELS[name], [hlo.select(is_finite, x, 0) for x in carried])
    return hlo.cond(
        is_finite & _all_finite(results),
        lambda: [counter, *results],
        lambda: editing.copy_of(loop, [counter, *carried]),
        [x.type for x in (counter, *carried)],
    )


def _all_finite(values: Sequence[Value]) -> Value:
    return functools.reduce(hlo.bitwise_and, [hlo.reduce_all(hlo.is_finite(x), range(x.rank)) for x in values])


def _called(function: Callable[..., Sequence[Any]], operands: Sequence[Value]) -> list[Value]:
    """The ops that JAX lowers a function to, whose results have its operands' types."""
    builder = current()
    source = ir.Module.parse(_lowered(function, tuple(x.type for x in operands)), builder.context)
    functions = ir.SymbolTable(source.operation)
    while calls := modules.operations_in(functions["main"].operation, "func.call"):
        for call in calls:
            editing.replace(call, _inlined(functions[call.attributes["callee"].value], call.operands, call))
    place = hlo.barrier(operands)[0].handle.owner.operation
    results = _inlined(functions["main"], [x.handle for x in operands], place)
    place.erase()
    return [*map(editing.value, results)]


def _inlined(function: Any, arguments: Sequence[Any], place: Any) -> list[Any]:
    copy = function.clone(ir.InsertionPoint(place)).operation
    results = editing.move_body(copy.regions[0], arguments, place)
    copy.erase()
    return results


@functools.lru_cache(256)
def _lowered(function: Callable[..., Sequence[Any]], types: tuple[TensorType, ...]) -> str:
    def conformed(*arrays: Any) -> list[Any]:
        return [result.astype(array.dtype) for result, array in zip(function(*arrays), arrays, strict=True)]

    arrays = [jax.ShapeDtypeStruct(kind.shape, hlo.numpy_dtype(kind.dtype)) for kind in types]
    with jax.enable_x64(True):
        return jax.jit(conformed, keep_unused=True).trace(*arrays).lower(lowering_platforms=("cpu",)).as_text()
