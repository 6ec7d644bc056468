"""Gives a module the large constants that it only names: see `lowering.constants`."""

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
    ours = [call for call in calls if call.attributes["call_target_name"].value == constants.LARGE_CONSTANT]
    return {call: call.attributes["backend_config"]["name"].value for call in ours}


def op_counts(module: Any) -> Counter[str]:
    """As they are once the constants are written out."""
    count = len(named_in(module))
    return (
        modules.op_counts(module) + Counter({"stablehlo.constant": count}) - Counter({"stablehlo.custom_call": count})
    )


def dumped(lowered: Lowered) -> Any:
    """The module as users and their compilers get it."""
    return written_out(lowered.template, lowered.weights.tensors)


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
