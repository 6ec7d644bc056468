"""Works out an op's fake result once for each kind of call, since a model's layers repeat themselves.

Torch's own cache builds each result afresh from its sizes, which for symbols is dozens of steps in sympy, and it leaves
out the views. Here a result is a shallow copy of the first one, put on the memory that it should have.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

from fxhlo.adapters.storage import storage_identity

aten = torch.ops.aten

_PLAIN = {type(None), int, str, torch.dtype, torch.device, torch.layout, torch.memory_format}
_NOT_BY_TYPE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_META = torch.device("meta")


class _Unlike(Exception):
    """No later call is known to go as this one does."""


class _Result(NamedTuple):
    layout: torch.Tensor  # on the meta device
    device: torch.device
    viewed: int | None  # among the call's tensors
    size: Any  # of its own memory, in bytes


def remember(mode: FakeTensorMode) -> "Memo":
    """The guards that the first call of a kind adds stay in the mode's environment, so they hold for the others."""
    mode._cached_dispatch_impl = memo = Memo(mode, mode._cached_dispatch_impl)
    return memo


class Memo:
    def __init__(self, mode: FakeTensorMode, dispatch: Callable[..., Any]) -> None:
        self._mode, self._dispatch = mode, dispatch
        self._results: dict[Hashable, tuple[type | None, list[_Result]]] = {}
        self._descriptions: dict[Hashable, Any] = {}

    def __call__(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        tensors: list[FakeTensor] = []
        try:
            key = self._key(op, args, kwargs, tensors)
        except _Unlike:
            key = None
        if known := self._results.get(key):
            sequence, made = known[0], [self._again(each, tensors) for each in known[1]]
            return sequence(made) if sequence else made[0]
        # Torch's cache outlives the mode, but only for static sizes.
        is_symbolic = key is not None and any(x._has_symbolic_sizes_strides for x in tensors)
        given = (self._mode._dispatch_impl if is_symbolic else self._dispatch)(op, types, args, kwargs)
        if key is not None:
            with contextlib.suppress(_Unlike):
                sequence = type(given) if type(given) in (list, tuple) else None
                self._results[key] = sequence, self._noted(given if sequence else [given], tensors)
        return given

    def described(self, describe: Callable[[torch.Tensor], Any], x: torch.Tensor) -> Any:
        """`describe(x)`, which goes by the type and the strides."""
        try:
            with torch._C.DisableTorchFunction():
                key = self._kind(x, []), x.requires_grad
        except _Unlike:
            return describe(x)
        if key not in self._descriptions:
            self._descriptions[key] = describe(x)
        return self._descriptions[key]

    def _key(self, op: Any, args: Any, kwargs: Any, tensors: list[FakeTensor]) -> Hashable:
        if not _goes_by_types(op):
            raise _Unlike
        env = self._mode.shape_env
        settings = torch.get_default_dtype(), torch.is_inference_mode_enabled(), env and env._suppress_guards_tls()
        return op, settings, *kwargs, self._kind((*args, *kwargs.values()), tensors)

    def _kind(self, x: Any, tensors: list[FakeTensor]) -> Hashable:
        kind = type(x)
        if kind in _PLAIN:
            return x
        if kind in (bool, float):  # 1, 1.0 and True are not alike
            return kind.__name__, x
        if kind is torch.SymInt and type(x.node).__name__ == "SymNode" and x.node._hint is not None:
            return x.node._expr
        if isinstance(x, list | tuple):
            return tuple([each if type(each) is int else self._kind(each, tensors) for each in x])
        if not self._is_ordinary(x):
            raise _Unlike
        tensors.append(x)
        return x.dtype, x.fake_device, self._kind((*x.shape, *x.stride(), x.storage_offset()), tensors)

    def _is_ordinary(self, x: Any) -> bool:
        if type(x) is not FakeTensor or x.fake_mode is not self._mode or x.constant is not None:
            return False
        return x.layout == torch.strided and not (x.is_conj() or x.is_neg() or x.is_quantized or x._is_zerotensor())

    def _noted(self, given: Any, tensors: list[FakeTensor]) -> list[_Result]:
        memories, results, new = [*map(storage_identity, tensors)], [], set[int]()
        for x in given:
            self._kind(x, [])
            if type(x) is not FakeTensor or x.requires_grad or any(x is each for each in tensors):
                raise _Unlike
            if (memory := storage_identity(x)) in new or memories.count(memory) > 1:
                raise _Unlike
            viewed = memories.index(memory) if memory in memories else None
            new |= {memory} if viewed is None else set()
            with in_kernel_invocation_manager(self._mode):
                layout = torch.Tensor._make_subclass(torch.Tensor, x)
            layout.numel()  # which each copy would work out again
            results.append(_Result(layout, x.fake_device, viewed, x.untyped_storage().nbytes()))
        return results

    def _again(self, result: _Result, tensors: list[FakeTensor]) -> FakeTensor:
        with in_kernel_invocation_manager(self._mode):
            layout = torch.Tensor._make_subclass(torch.Tensor, result.layout)
            if result.viewed is None:
                memory = torch.empty([result.size], dtype=torch.uint8, device=_META)
            else:
                memory = tensors[result.viewed]
            torch._functionalize_unsafe_set(layout, memory)
        return FakeTensor(self._mode, layout, result.device)


@functools.cache
def _goes_by_types(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or op._schema.is_mutable:
        return False
    return _NOT_BY_TYPE.isdisjoint(op.tags) and op not in (aten.lift_fresh.default, aten.lift_fresh_copy.default)
