"""Keeps large constants out of a module until somebody wants to see it.

MLIR, its bytecode and XLA would each hold copies. So a module names such a tensor by a custom call, which becomes
a constant when the module is dumped, and a last argument when we run it.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from jax.extend.mlir import ir
from jax.interpreters import mlir

from fxhlo import modules
from fxhlo.refinement import operations_in, retype
from fxhlo.transforms import editing
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value

LARGE_BYTES = 2**26
_CONSTANT = "fxhlo.constant"


def constant(name: str, tensor: torch.Tensor) -> Value:
    if tensor.nbytes < LARGE_BYTES or hlo.stored(tensor.dtype) != tensor.dtype:
        return hlo.constant(tensor, tensor.dtype)
    return hlo.custom_call(_CONSTANT, [], [TensorType(tuple(tensor.shape), tensor.dtype)], {"name": name})[0]


def named_in(module: Any) -> dict[Any, str]:
    """The ops that stand for constants, each with the name of its tensor."""
    calls = operations_in(module.operation, "stablehlo.custom_call")
    ours = [call for call in calls if call.attributes["call_target_name"].value == _CONSTANT]
    return {call: call.attributes["backend_config"]["name"].value for call in ours}


def op_counts(module: Any) -> Counter[str]:
    """As they are once the constants are written out."""
    count = len(named_in(module))
    return (
        modules.op_counts(module) + Counter({"stablehlo.constant": count}) - Counter({"stablehlo.custom_call": count})
    )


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
    large = {name: tensor for name, tensor in tensors.items() if tensor.nbytes >= LARGE_BYTES and not tensor.is_meta}
    if not large:
        return module
    with editing.editing(module) as builder:
        names = {mlir.ir_attribute(hlo.to_numpy(tensor)): name for name, tensor in large.items()}
        for operation in operations_in(builder.main, "stablehlo.constant"):
            if name := names.get(operation.attributes["value"]):
                with editing.before(operation):
                    editing.replace(operation, [constant(name, large[name]).handle])
    return modules.parse(modules.to_bytes(module))  # a context never frees an attribute


def make_arguments(module: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """Give `@main` one more argument for each of these."""
    with editing.editing(module) as builder:
        arguments = {name: builder.argument(TensorType(tuple(x.shape), x.dtype)) for name, x in tensors.items()}
        for call, name in named_in(module).items():
            editing.replace(call, [arguments[name].handle])
        labels = modules.labels_of(builder.main, "arg_attrs") + [ir.DictAttr.get({})] * len(arguments)
        builder.main.attributes["arg_attrs"] = ir.ArrayAttr.get(labels)
        retype(builder.main)
