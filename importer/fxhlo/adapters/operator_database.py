"""PyTorch's operator database, and its samples as plain functions of tensors.

Importing this takes seconds, needs `expecttest` and changes settings of torch, so nothing in `fxhlo` itself does.
"""

import copy
import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as invocations
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ForeachFuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

SAMPLE_LIMIT = 60
# Eager's results hold whatever was in memory: always, or for the second kind where the tensor grows.
_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_RESIZING = {"resize_", "resize_as_"}

# The database reseeds around random ops, which would hide from us that a sample draws random numbers.
invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def _by_name(entries: Iterable[Any]) -> dict[str, Any]:
    return {".".join(filter(None, [entry.name, entry.variant_test_name])): entry for entry in entries}


OPERATORS = _by_name(invocations.op_db)
FOREACH = _by_name(
    itertools.chain.from_iterable(
        getattr(invocations, f"foreach_{kind}_op_db") for kind in ("unary", "binary", "pointwise", "reduce", "other")
    )
)


def is_pointwise(entry: Any) -> bool:
    return isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo)


@dataclass(frozen=True)
class Case:
    """One call. Every tensor among its arguments is an input of the program, and all else is fixed."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return tuple({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> Self:
        new = {id(old): tensor for old, tensor in zip(self.tensors, tensors, strict=True)}
        return self.map(torch.Tensor, lambda old: new[id(old)])

    def map(self, kind: type, change: Callable[[Any], Any]) -> Self:
        """The same call with each argument of this type changed."""

        def is_leaf(value: Any) -> bool:  # pytree would turn a torch.Size into a tuple, and may open up a slice
            return isinstance(value, torch.Size | slice)

        args, kwargs = pytree.tree_map_only(kind, change, (self.args, self.kwargs), is_leaf=is_leaf)
        return replace(self, args=args, kwargs=kwargs)

    def fresh_tensors(self) -> tuple[torch.Tensor, ...]:
        """Copies that a call may write to. Unlike `clone`, `deepcopy` keeps strides, offsets and shared storage."""
        return copy.deepcopy(self.tensors)

    def __call__(self, *tensors: torch.Tensor) -> Any:
        call = self.with_tensors(tensors)
        return self.function(*call.args, **call.kwargs)

    def module(self) -> torch.nn.Module:
        case = self

        class Call(torch.nn.Module):
            def forward(self, *tensors: torch.Tensor) -> Any:
                return case(*tensors)

        return Call()

    def __str__(self) -> str:
        call = self.map(torch.Tensor, lambda x: _Text(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"))
        arguments = [*map(repr, call.args), *(f"{name}={value!r}" for name, value in call.kwargs.items())]
        return f"({', '.join(arguments)[:200]})"


class _Text(str):
    __repr__ = str.__str__


def cases(entry: Any, dtype: torch.dtype) -> list[Case]:
    """The entry's first samples, the same on every run."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    if isinstance(entry, ForeachFuncInfo):
        function, options = entry.method_variant, {"num_input_tensors": [2], "allow_higher_dtype_scalars": True}
    else:
        function, options = entry.op, {}
    samples = itertools.islice(entry.sample_inputs_func(entry, "cpu", dtype, False, **options), SAMPLE_LIMIT)
    found = [Case(function, (sample.input, *sample.args), sample.kwargs) for sample in samples]
    return [case.with_tensors([tensor.detach() for tensor in case.tensors]) for case in found]


def spread(count: int, samples: int) -> list[int]:
    """So many positions among `count`, evenly from the first to the last."""
    return sorted({min(i * count // max(samples - 1, 1), count - 1) for i in range(samples)} - {-1})


def why_incomparable(entry: Any, case: Case, result: Any = None) -> str | None:
    """For a call whose tensors have no values to compare. Some show it only in eager's `result`."""
    results = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
    has_grown = entry.name in _RESIZING and results and results[0].numel() > case.tensors[0].numel()
    if entry.name in _UNINITIALISED or has_grown:
        return "uninitialised"
    return "sparse" if any(x.layout != torch.strided for x in (*case.tensors, *results)) else None
