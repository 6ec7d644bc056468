"""PyTorch's operator database, and its samples as plain functions of tensors."""

import copy
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as invocations
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ForeachFuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

SAMPLE_LIMIT = 60

# The database reseeds around random ops, which would hide from us that a sample draws random numbers.
invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def _by_name(entries):
    return {".".join(filter(None, [entry.name, entry.variant_test_name])): entry for entry in entries}


OPERATORS = _by_name(invocations.op_db)
FOREACH = _by_name(
    itertools.chain.from_iterable(
        getattr(invocations, f"foreach_{kind}_op_db") for kind in ("unary", "binary", "pointwise", "reduce", "other")
    )
)


def is_pointwise(entry):
    return isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo)


@dataclass(frozen=True)
class Case:
    """One call. Every tensor among its arguments is an input of the program, and all else is fixed."""

    function: Callable
    args: tuple
    kwargs: dict

    @property
    def tensors(self):
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return tuple({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())

    def with_tensors(self, tensors):
        new = {id(old): tensor for old, tensor in zip(self.tensors, tensors, strict=True)}
        return self.map(torch.Tensor, lambda old: new[id(old)])

    def map(self, kind, change):
        """The same call with each argument of this type changed."""

        def is_leaf(value):  # pytree would turn a torch.Size into a tuple, and may open up a slice
            return isinstance(value, torch.Size | slice)

        args, kwargs = pytree.tree_map_only(kind, change, (self.args, self.kwargs), is_leaf=is_leaf)
        return replace(self, args=args, kwargs=kwargs)

    def fresh_tensors(self):
        """Copies that a call may write to. Unlike `clone`, `deepcopy` keeps strides, offsets and shared storage."""
        return copy.deepcopy(self.tensors)

    def __call__(self, *tensors):
        call = self.with_tensors(tensors)
        return self.function(*call.args, **call.kwargs)

    def module(self):
        case = self

        class Call(torch.nn.Module):
            def forward(self, *tensors):
                return case(*tensors)

        return Call()

    def __str__(self):
        call = self.map(torch.Tensor, lambda x: _Text(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"))
        arguments = [*map(repr, call.args), *(f"{name}={value!r}" for name, value in call.kwargs.items())]
        return f"({', '.join(arguments)[:200]})"


def joined(calls):
    """One call that makes all of these, each with tensors of its own."""

    def each(*groups):
        return [call(*tensors) for call, tensors in zip(calls, groups)]

    return Case(each, tuple(call.fresh_tensors() for call in calls), {})


class _Text(str):
    __repr__ = str.__str__


def cases(entry, dtype):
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
