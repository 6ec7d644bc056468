"""What torch declares about an op."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from fxhlo_maps import adapters
from fxhlo_maps.adapters import CustomOpDef, HigherOrderOperator, OpOverload, OpOverloadPacket, schema_of

# An overload such as `aten.add.Tensor`, a higher-order op such as `cond`, or a Python function.
Op: TypeAlias = Any


class Parameter(NamedTuple):
    name: str
    type: str
    default: Any
    keyword_only: bool
    written: bool
    list_length: int | None


def higher_order(name: str) -> Op:
    """An op that takes graphs, such as "cond". Torch defines each one only when its module is imported."""
    adapters.define_higher_order(name)
    return getattr(torch.ops.higher_order, name)


def has_schema(op: Op) -> bool:
    return isinstance(op, OpOverload)


def can_be_in_graph(op: Any) -> bool:
    """False for a module class, `torch.sin` and `F.gelu`, which are ops by then. A pass may add any other function."""
    if isinstance(op, OpOverload | OpOverloadPacket | HigherOrderOperator | CustomOpDef):
        return True
    package = (getattr(op, "__module__", None) or "torch").partition(".")[0]  # a method of Tensor names none
    return callable(op) and not isinstance(op, type | torch.nn.Module) and package != "torch"


def op_name(op: Op) -> str:
    if isinstance(op, OpOverload | OpOverloadPacket | str):
        return str(op)
    return f"{op.__module__.lstrip('_')}.{op.__name__}" if hasattr(op, "__name__") else repr(op)


@functools.cache
def parameters(op: Op) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(
            argument.name,
            str(argument.type),
            argument.default_value,
            argument.kwarg_only,
            argument.alias_info is not None and argument.alias_info.is_write,
            argument.N,
        )
        for argument in schema_of(op).arguments
    )


def bind(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call by name, in the schema's order, with defaults filled in."""
    bound = {}
    for index, parameter in enumerate(parameters(op)):
        value = args[index] if index < len(args) else kwargs.get(parameter.name, parameter.default)
        if parameter.list_length and isinstance(value, int) and not isinstance(value, bool):
            value = [value] * parameter.list_length
        bound[parameter.name] = value
    return bound


@functools.cache
def writes(op: Op) -> bool:
    return has_schema(op) and schema_of(op).is_mutable


def updates_statistics(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """The norms write to their running statistics in training, although their schemas do not say so."""
    if not has_schema(op) or not _keeps_statistics(op):
        return False
    arguments = bind(op, args, kwargs)
    return arguments["running_mean"] is not None and arguments.get("training", arguments.get("use_input_stats", False))


@functools.cache
def _keeps_statistics(op: Op) -> bool:
    return (
        op.namespace == "aten"
        and {"running_mean", "momentum"} <= {each.name for each in parameters(op)}
        and not op.name().endswith("functional")
    )


def returns_view(op: Op) -> bool:
    return has_schema(op) and any(result.alias_info is not None for result in schema_of(op).returns)


@functools.cache
def is_composite(op: Op) -> bool:
    """Whether eager itself runs this op as a sequence of other ops."""
    key = adapters.COMPOSITE
    return has_schema(op) and (key in op.py_kernels or (_is_dispatched(op) and op.has_kernel_for_dispatch_key(key)))


def _is_dispatched(op: Op) -> bool:
    """False for TorchScript's own overloads, such as `aten.add.int`."""
    return adapters.has_kernel(op.name())


def overloads(op: Op) -> list[Op]:
    """The op itself, or for a packet such as `aten.add` its overloads that write to no argument."""
    if isinstance(op, CustomOpDef):  # what `torch.library.custom_op` makes of a function
        return [adapters.overload_of(op)]
    if not isinstance(op, OpOverloadPacket):
        return [op]
    every = [overload for overload in map(functools.partial(getattr, op), op.overloads()) if _is_dispatched(overload)]
    return [overload for overload in every if not writes(overload)] or every


def if_present(name: str) -> list[Op]:
    """The ATen op of this name, or nothing in a version of torch that lacks it."""
    return [getattr(torch.ops.aten, name)] if hasattr(torch.ops.aten, name) else []


def all_overloads(*namespaces: str) -> list[Op]:
    """Every overload that the dispatcher has in these namespaces."""
    found = []
    for namespace, name in (full.split("::") for full in adapters.dispatched_names()):
        if namespace in namespaces:
            packet, _, overload = name.partition(".")
            found.append(getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default"))
    return found


@functools.cache
def functional_form(op: Op) -> Op | None:
    """The overload that returns what an in-place or `out=` overload writes."""
    if _keeps_statistics(op) or any(each.written and not each.keyword_only for each in parameters(op)[1:]):
        return None
    if op is torch.ops.prims.copy_to.default:
        return torch.ops.aten.copy.default
    namespace, name = schema_of(op).name.split("::")
    if name.startswith("__i"):
        name = f"__{name[3:]}"
    elif not name.endswith("__"):
        name = name.removesuffix("_")

    def inputs(overload: Op) -> list[tuple[str, bool]]:
        return [(each.type, each.keyword_only) for each in parameters(overload) if not is_out(each)]

    def matches(overload: Op) -> bool:
        # The `out=` form of a factory takes its dtype and placement from `out`.
        placement = ("dtype", "layout", "device", "pin_memory") if any(map(is_out, parameters(op))) else ()
        named = {each.name for each in parameters(op)}
        implied = [each.name in placement and each.name not in named for each in parameters(overload)]
        return inputs(op) == [kind for kind, skip in zip(inputs(overload), implied) if not skip]

    packets = [getattr(getattr(torch.ops, namespace), each, None) for each in (name, f"{name}_functional")]
    candidates = [overload for packet in packets if packet is not None for overload in overloads(packet)]
    return next((overload for overload in candidates if not writes(overload) and matches(overload)), None)


def is_out(parameter: Parameter) -> bool:
    return parameter.written and parameter.keyword_only


@functools.cache
def _common_dtype(operands: tuple[Any, ...], default: torch.dtype) -> torch.dtype:
    examples = [
        operand() if isinstance(operand, type) else torch.empty([1] * operand[1], dtype=operand[0], device="meta")
        for operand in operands
    ]
    return adapters.promoted(*examples)


def common_dtype(*operands: type | tuple[torch.dtype, bool]) -> torch.dtype:
    """Torch's promotion of Python number types and of tensors, each given as (dtype, whether it has axes)."""
    return _common_dtype(operands, torch.get_default_dtype())
