"""The private APIs of torch that this package uses."""

import importlib
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.utils._sympy import functions as size_functions

__all__ = [
    "CustomOpDef",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "decomposition_table",
    "size_functions",
]

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
has_kernel, dispatched_names = torch._C._dispatch_has_kernel, torch._C._dispatch_get_all_op_names


def schema_of(op: Any) -> Any:
    return op._schema


def overload_of(custom_op: Any) -> Any:
    return custom_op._opoverload


def define_higher_order(name: str) -> None:
    importlib.import_module(f"torch._higher_order_ops.{name.removesuffix('_impl')}")


def promoted(*examples: Any) -> torch.dtype:
    return elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH)[1]


def define_quantized_ops() -> None:
    importlib.import_module("torch.ao.quantization.fx._decomposed")
