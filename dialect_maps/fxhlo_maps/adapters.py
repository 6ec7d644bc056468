"""The private APIs of torch that this package uses."""

import importlib
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.symbol import SymT, symbol_is_type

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


def is_unbacked(symbol: Any) -> bool:
    """Whether torch made this symbol for a number that comes from data."""
    return symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))


def schema_of(op: Any) -> Any:
    return op._schema


def overload_of(custom_op: Any) -> Any:
    return custom_op._opoverload


def body_of(op: Any) -> Any:
    """The Python function that eager runs on the CPU for a `torch.library.custom_op`, or None for any other op."""
    definition = OPDEFS.get(op.name()) if isinstance(op, OpOverload) else None
    if definition is None:
        return None
    kernels = definition._backend_fns
    return definition._init_fn if None in kernels and "cpu" not in kernels else kernels.get("cpu")


def define_higher_order(name: str) -> None:
    importlib.import_module(f"torch._higher_order_ops.{name.removesuffix('_impl')}")


def promoted(*examples: Any) -> torch.dtype:
    return elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH)[1]


def define_quantized_ops() -> None:
    importlib.import_module("torch.ao.quantization.fx._decomposed")
