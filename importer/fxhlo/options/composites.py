"""Lowers the ops and the regions that the user wants to see by name: as composites, or as custom calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxhlo.capture.graphs import leaves, map_leaves
from fxhlo_maps import hlo, schemas
from fxhlo_maps.calling import Rule, conform
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.schemas import Op

_PLACEMENT = ("layout", "device", "pin_memory", "memory_format")


def gives_tensors(expected: Any) -> bool:
    return any(isinstance(leaf, TensorType) for leaf in leaves(expected))


def valid_name(name: str) -> str:
    """StableHLO takes only ASCII names that start with a letter, which `__main__.Net` and `_C.norm` do not."""
    namespace, _, rest = re.sub(r"[^\w.]", "_", name, flags=re.ASCII).partition(".")
    return f"{namespace.lstrip('_0123456789').rstrip('_') or 'main'}.{rest}"


def around(
    name: str, lower: Callable[[Any], Any], inputs: Any, attributes: Mapping[str, Any], names: Sequence[str] = ()
) -> Any:
    """`lower(inputs)` inside a composite. Both may be nests, in which only the values cross its edge."""
    outputs = None

    def body(*arguments: Value) -> list[Value]:
        nonlocal outputs
        outputs = lower(_with_values(inputs, arguments))
        return _values(outputs)

    results = hlo.composite(name, body, _values(inputs), attributes, operand_names=names)
    return _with_values(outputs, results)


def around_op(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], lower: Callable[..., Any]) -> Any:
    """`lower(args, kwargs)` inside a composite, whose operands and attributes go by the schema's names and order."""
    arguments = schemas.bind(op, args, kwargs)

    def body(inner: dict[str, Any]) -> Any:
        return lower(list(inner.values())[: len(args)], {name: inner[name] for name in kwargs})

    names = [name for name, argument in arguments.items() for _ in _values(argument)]
    return around(valid_name(schemas.op_name(op)), body, arguments, _attributes(op, arguments), names)


class CustomCall(Rule):
    """The rule for an op in `custom_calls`."""

    def __init__(self) -> None:
        super().__init__(hlo.custom_call)

    def __call__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], expected: Any) -> Any:
        arguments = schemas.bind(op, args, kwargs)
        types = [kind for kind in leaves(expected) if kind is not None]
        if not all(isinstance(kind, TensorType) and all(map(hlo.is_defined, kind.shape)) for kind in types):
            raise UnsupportedError("a custom call must give tensors whose shapes follow from those of its arguments")
        results = iter(hlo.custom_call(schemas.op_name(op), _values(arguments), types, _attributes(op, arguments)))
        return conform(map_leaves(lambda kind: None if kind is None else next(results), expected), expected)


def _attributes(op: Op, arguments: Mapping[str, Any]) -> dict[str, Any]:
    def plain(argument: Any) -> Any:
        if not _values(argument):
            return argument
        # A list such as the indices of `x[:, i]` has gaps, and its operands alone do not say where.
        has_gaps = isinstance(argument, list | tuple) and any(item is None for item in argument)
        return [item is not None for item in argument] if has_gaps else None

    placement = _PLACEMENT if op.namespace == "aten" else ()
    return {
        name: str(argument) if isinstance(argument, torch.device) else plain(argument)
        for name, argument in arguments.items()
        if name not in placement
    }


def _values(nest: Any) -> list[Value]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Value)]


def _with_values(nest: Any, values: Sequence[Value]) -> Any:
    remaining = iter(values)
    return map_leaves(lambda leaf: next(remaining) if isinstance(leaf, Value) else leaf, nest)
