"""`torch.tensor` and its kin, of arrays and numbers that are being traced."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.patching import intercepted
from fxhlo.capture.graphs import leaves
from fxhlo.tracing import numpy_floats
from fxhlo.tracing.arrays import Array
from fxhlo.tracing.joining import NUMBERS
from fxhlo.tracing.questions import Questions


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(intercepted(internals.FakeTensor, "new_tensor", _new_tensor))
        for name in ("from_numpy", "as_tensor", "tensor"):
            undo.enter_context(intercepted(torch, name, functools.partial(_to_tensor, name)))
        yield


def _new_tensor(original: Any, x: torch.Tensor, data: Any, **kwargs: Any) -> torch.Tensor:
    if not any(isinstance(leaf, (Array, *internals.SYMBOLIC)) for leaf in leaves(data)):
        return original(x, data, **kwargs)
    return _to_tensor("tensor", torch.tensor, data, **{"dtype": x.dtype} | kwargs)


def _to_tensor(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    given = leaves(args[:1])
    is_list = bool(args) and isinstance(args[0], list | tuple)
    if not any(type(x) is Array or isinstance(x, internals.TRACED if is_list else internals.SYMBOLIC) for x in given):
        return original(*args, **kwargs)
    dtype = kwargs.get("dtype") or functools.reduce(torch.promote_types, map(_dtype_of, given))
    tensor = _stacked(args[0], dtype).to(device=kwargs.get("device"))
    return tensor.clone().requires_grad_(kwargs.get("requires_grad", False)) if name == "tensor" else tensor


def _dtype_of(leaf: Any) -> torch.dtype:
    if numpy_floats.is_numpys(leaf):
        return torch.float64
    if type(leaf) in NUMBERS:
        return torch.get_default_dtype() if NUMBERS[type(leaf)].is_floating_point else NUMBERS[type(leaf)]
    return leaf.tensor.dtype if type(leaf) is Array else torch.as_tensor(leaf).dtype


def constructed(paths: Questions, kind: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """For `torch.Tensor`, `torch.LongTensor` and their kin, which would read each value on the host."""
    is_data = len(args) == 1 and (type(args[0]) in (list, tuple) or (type(args[0]) is Array and args[0].ndim))
    if kwargs or not (is_data and any(isinstance(leaf, (Array, *internals.TRACED)) for leaf in leaves(args))):
        return kind(*args, **kwargs)
    return _stacked(args[0], torch.get_default_dtype() if kind is torch.Tensor else kind.dtype)


def _stacked(data: Any, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(each, dtype) for each in data]) if data else torch.zeros(0, dtype=dtype)
    if isinstance(data, torch.Tensor):  # which counts as its one number
        return data.detach().reshape(()).to(dtype)
    if isinstance(data, internals.SYMBOLIC):
        return torch.scalar_tensor(data, dtype=dtype)
    return data.tensor.to(dtype) if type(data) is Array else torch.tensor(data, dtype=dtype)
