"""A program as a pure JAX function and its weights."""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch

from fxhlo import signature
from fxhlo.adapters.torch_internals import pytree
from fxhlo.backends import exact
from fxhlo.backends.pjrt import Pjrt
from fxhlo.bridges import jax_primitive, jax_sizes, jax_status
from fxhlo.bridges.sharding import Mesh
from fxhlo.runtime import Runtime
from fxhlo.runtime.caches import EXECUTABLES_KEPT, BoundedCache
from fxhlo.signature import Slot, guards
from fxhlo.signature.structure import child_keys
from fxhlo.transforms import checks, large_constants, modules
from fxhlo_maps import hlo
from fxhlo_maps.errors import InputError, UnsupportedError
from fxhlo_maps.hlo import TensorType
from fxhlo_maps.hlo.dtypes import numpy_dtype

_TURN_ON_X64 = 'which JAX has turned off; call jax.config.update("jax_enable_x64", True) first'
_NARROWER = {np.dtype(np.int64): np.dtype(np.int32), np.dtype(np.uint64): np.dtype(np.uint32)}


def to_jax(runtime: Runtime) -> tuple[dict[str, Any], "JaxFunction"]:
    if runtime.signature.bounds is not None:
        raise UnsupportedError("JAX compiles for each shape itself; call to_jax on the program before it is bounded")
    if runtime.signature.measured:
        raise UnsupportedError("a size in this program depends on data, and JAX needs every shape before it runs")
    if runtime.signature.has_status:
        raise UnsupportedError("a JAX function has no status to give; import the program without checks=True")
    store, weights = runtime.store, {}
    with runtime.lock:
        for name in (slot.name for slot in runtime.signature.stored):
            if (tensor := store.current(name)).is_meta:
                raise InputError(f"{name} is on the meta device, so it has no values to give to JAX")
            array = np.array(hlo.to_numpy(tensor))
            _check_x64_setting(name, array.dtype)
            weights[name] = _placed(runtime, name, array)
    return weights, JaxFunction(runtime)


def _placed(runtime: Runtime, name: str, array: np.ndarray) -> jax.Array:
    backend = runtime.backend
    if isinstance(backend, Mesh):
        return backend.place(backend.positions[name], array)
    device = backend.device if isinstance(backend, Pjrt) and backend.choice and not backend.is_foreign else None
    with jax.enable_x64(True):  # an int64 state that was narrowed would overflow unnoticed
        return jax.device_put(array, device)


class JaxFunction:
    """`fn(weights, *args, **kwargs)`. It gives the outputs, then the new weights and the written inputs, if any."""

    def __init__(self, runtime: Runtime) -> None:
        self.__name__ = "fxhlo"  # what `jax.jit` calls its module
        self._runtime, self._signature, self._lowered = runtime, runtime.signature, runtime.lowered
        self._modules = BoundedCache(EXECUTABLES_KEPT)

    def __call__(self, weights: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        self._check_names(weights)
        inputs = signature.named_inputs(args, kwargs)
        arrays = [_array(slot, weights[slot.name]) for slot in signature.stored]
        for slot, array in zip(signature.stored, arrays):
            if array.shape != slot.sizes:
                raise InputError(f"{slot.name}: expected the shape {list(slot.sizes)}, but got {list(array.shape)}")
        inputs |= {slot.name: _array(slot, inputs[slot.name]) for slot in signature.inputs if slot.number is None}
        self._check_fixed(inputs)
        values, key = self._fit([(slot, inputs[slot.name]) for slot in signature.inputs])
        for slot in (*signature.inputs, *signature.derived_sizes):
            arrays.append(inputs[slot.name] if slot.number is None else _size(slot, values))
        # An update keeps the dtype that it came in, so that it can be passed back. An output keeps the model's.
        dtypes = {index: arrays[position].dtype for index, position in signature.updates.items()}
        types = [
            ([jax_sizes.evaluated(size, values) for size in slot.sizes], dtypes.get(index, numpy_dtype(slot.dtype)))
            for index, slot in enumerate(signature.results)
        ]
        return self._deliver(weights, self._results(arrays, types, values, key))

    def _results(self, arrays: list[Any], types: list[Any], values: jax_sizes.Dimensions, key: Hashable) -> list[Any]:
        def call(module: Any, kinds: list[Any]) -> list[Any]:
            source = functools.cache(functools.partial(self._source, module, None if key is None else dict(values)))
            made = self._modules.get((id(module), key), lambda: jax_primitive.Module(source))
            return jax_primitive.call(made, arrays, kinds)

        lowered = self._lowered
        if lowered.checks is None:
            return call(lowered.template, types)
        *results, status = call(lowered.checks, [*types * checks.gives_all(lowered.checks), ((), np.dtype(np.int32))])
        return jax_status.checked(status, results or call(lowered.template, types), checks.messages_of(lowered.checks))

    def _source(self, module: Any, values: signature.Sizes | None, platform: str) -> bytes:
        """JAX compiles with the user's options, and fixes symbolic sizes itself once it knows them."""
        module = self._runtime.static_module(module, values)
        module = large_constants.written_out(module, self._lowered.weights.tensors)
        exact.prepare(module, platform, has_simplifier=True)
        return modules.to_bytes(module)

    def _check_names(self, weights: Any) -> None:
        if not isinstance(weights, Mapping):
            raise InputError(f"expected the weights from to_jax() first, but got a {type(weights).__name__}")
        names = {slot.name for slot in self._signature.stored}
        if missing := names - weights.keys():
            raise InputError(f"the weights lack {min(missing)}")
        if unknown := weights.keys() - names - self._lowered.weights.unread:
            raise InputError(f"the program takes no weight named {min(unknown)}")

    def _check_fixed(self, inputs: Mapping[str, Any]) -> None:
        rules = self._signature.input_rules
        for name, fixed in rules.fixed.items():
            if isinstance(inputs[name], jax.core.Tracer):
                raise InputError(f"{name} is fixed at {fixed!r} in this program, so make it static for jax.jit")
        signature.InputRules(rules.fixed).check(inputs)

    def _fit(self, given: list[tuple[Slot, Any]]) -> tuple[jax_sizes.Dimensions, Hashable]:
        """The named sizes, and what tells their module from others: None if they are symbolic."""
        shapes = [(slot, x.shape if slot.number is None else [x]) for slot, x in given]
        for slot, x in given:
            if slot.number is not None and isinstance(x, jax.core.Tracer):
                raise InputError(f"{slot.name} is a Python int in this program, so make it static for jax.jit")
        if any(jax.export.is_symbolic_dim(size) for _, shape in shapes for size in shape):
            values, key = jax_sizes.solve(self._signature, shapes), None
        else:
            metas = [
                (slot, x if slot.number is not None else torch.empty(x.shape, dtype=slot.model_dtype, device="meta"))
                for slot, x in given
            ]
            values = guards.solve_sizes(self._signature, metas)
            key = frozenset(values.items())
        return values, key

    def _deliver(self, weights: Mapping[str, Any], results: list[Any]) -> Any:
        signature = self._signature
        computed, state, written = (
            {name: results[index] for name, index in side.items()}
            for side in (signature.outputs, signature.state, signature.written)
        )
        known = {**signature.fixed_outputs, **computed}
        outputs = _unflatten(signature.structure.outputs, map(known.get, signature.structure.output_names()))
        extras = ([{**weights, **state}] if state else []) + ([written] if written else [])
        return (outputs, *extras) if extras else outputs


def _size(slot: Slot, values: jax_sizes.Dimensions) -> Any:
    size = jax_sizes.evaluated(slot.number, values)
    if jax.export.is_symbolic_dim(size):
        return jax.numpy.array(size)
    return _within_x64_setting(slot.name, np.array(size, numpy_dtype(slot.dtype)))


def _array(slot: Slot, given: Any) -> Any:
    """Checks the dtype and the rank. JAX's usual int32 serves for int64, and the module widens it."""
    expected, dtype = f"{slot.name}: expected {TensorType(slot.sizes, slot.dtype)}", numpy_dtype(slot.dtype)
    if not isinstance(given, jax.Array | np.ndarray | np.generic):
        raise InputError(f"{expected}, a JAX or NumPy array, but got a {type(given).__name__}")
    _check_x64_setting(slot.name, dtype)
    if given.dtype not in (dtype, _NARROWER.get(dtype, dtype)) or given.ndim != len(slot.sizes):
        raise InputError(f"{expected}, but got {given.dtype}{list(given.shape)}")
    return given if isinstance(given, jax.Array) else _within_x64_setting(slot.name, np.asarray(given))


def _check_x64_setting(name: str, dtype: np.dtype) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype and dtype not in _NARROWER:
        raise InputError(f"{name} needs all 64 bits of {dtype}, {_TURN_ON_X64}")


def _within_x64_setting(name: str, array: np.ndarray) -> np.ndarray:
    """With x64 off, JAX would narrow a NumPy array of integers without a word. It may if they lose nothing."""
    if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return array
    if not np.array_equal(narrow := array.astype(_NARROWER[array.dtype]), array):
        raise InputError(f"{name} needs all 64 bits of {array.dtype}, {_TURN_ON_X64}")
    return narrow


def _unflatten(tree: pytree.TreeSpec, leaves: Iterator[Any]) -> Any:
    """A container that only torch knows, such as a `transformers` output, becomes a dict of its fields."""
    if tree.is_leaf():
        return next(leaves)
    children = [_unflatten(child, leaves) for child in tree.children()]
    if tree.type in (tuple, list):
        return tree.type(children)
    if hasattr(tree.context, "_fields"):
        return tree.context(*children)
    keys = child_keys(tree)
    if isinstance(keys, range):
        return tuple(children)
    return (OrderedDict if tree.type is OrderedDict else dict)(zip(keys, children))
