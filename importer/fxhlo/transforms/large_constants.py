"""Gives a module the large constants that it only names: see `lowering.constants`."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from jax.extend.mlir import ir
from jax.interpreters import mlir

from fxhlo.lowering import Lowered, constants
from fxhlo.signature import attributes
from fxhlo.transforms import editing, modules
from fxhlo.transforms.modules import operations_in, retype
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType


def named_in(module: Any) -> dict[Any, str]:
    """The ops that stand for constants, each with the name of its tensor."""
    calls = operations_in(module.operation, "stablehlo.custom_call")
    return {call: name for call in calls if (name := name_of(call))}


def name_of(operation: Any) -> str | None:
    """Of the tensor that this op stands for, if it does."""
    given = operation.attributes
    is_ours = "call_target_name" in given and given["call_target_name"].value == constants.LARGE_CONSTANT
    return given["backend_config"]["name"].value if is_ours else None


def op_counts(module: Any) -> Counter[str]:
    """As they are once the constants are written out."""
    count = len(named_in(module))
    return (
        modules.op_counts(module) + Counter({"stablehlo.constant": count}) - Counter({"stablehlo.custom_call": count})
    )


def dumped(lowered: Lowered) -> Any:
    """The module as users and their compilers get it."""
    require_its_ops(lowered)
    return written_out(lowered.template, lowered.weights.tensors)


def require_its_ops(lowered: Lowered) -> None:
    if lowered.refusal is not None:
        raise copy.copy(lowered.refusal)


def written_out(module: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """A copy that has its constants, or the module itself if it lacks none."""
    if not named_in(module):
        return module
    module = modules.clone(module)
    with editing.editing(module):
        for call, name in named_in(module).items():
            with editing.before(call):
                editing.replace(call, [hlo.constant(tensors[name], tensors[name].dtype).handle])
    return module


def taken_out(module: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """The converse, for a module that was read from a file."""
    large = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.nbytes >= constants.LARGE_BYTES and not tensor.is_meta
    }
    if not large:
        return module
    with editing.editing(module) as builder:
        names = {mlir.ir_attribute(hlo.to_numpy(tensor)): name for name, tensor in large.items()}
        for operation in operations_in(builder.main, "stablehlo.constant"):
            if name := names.get(operation.attributes["value"]):
                with editing.before(operation):
                    editing.replace(operation, [constants.constant(name, large[name]).handle])
    return modules.parse(modules.to_bytes(module))  # a context never frees an attribute


def make_arguments(module: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """Give `@main` one more argument for each of these."""
    with editing.editing(module) as builder:
        arguments = {name: builder.argument(TensorType(tuple(x.shape), x.dtype)) for name, x in tensors.items()}
        for call, name in named_in(module).items():
            editing.replace(call, [arguments[name].handle])
        labels = attributes.read(builder.main, "arg_attrs") + [ir.DictAttr.get({})] * len(arguments)
        builder.main.attributes["arg_attrs"] = ir.ArrayAttr.get(labels)
        retype(builder.main)
