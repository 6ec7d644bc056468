"""What happens around every rule: binding its arguments, converting their dtypes, and checking its results."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, TypeAlias

import sympy
import torch

from fxhlo_maps import hlo, schemas
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import TensorType, Value, sizes
from fxhlo_maps.schemas import Op

# An axis of the rule's first tensor, never negative. As in torch, a 0-d tensor has an axis 0: the rule sees a vector.
Axis: TypeAlias = Annotated[int, "axis"]
# Axes of the rule's first tensor, never negative. Empty for a 0-d tensor.
Axes: TypeAlias = Annotated[list[int], "axes"]
# The same, where None or an empty list means every axis.
ReducedAxes: TypeAlias = Annotated[list[int], "reduced axes"]

# Where and how a tensor is stored has no bearing on its values.
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}
_ANNOTATIONS = {
    Axis: "axis",
    Axis | None: "axis",
    Axes: "axes",
    ReducedAxes: "reduced axes",
    Value: "operand",
    Value | None: "operand",
}


class Rule:
    """A function over `Value`s that takes an op's arguments and gives its results.

    It takes the op's positional arguments in order, under any names, and its keyword-only arguments by name. An
    argument that it leaves out is refused unless it has its default value. A keyword-only parameter `out` gets the
    type of the node's result (a list of types if there are several), and with it the op's `dtype` argument.
    Returning NotImplemented leaves a call to the op's decomposition.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        promote: Sequence[str] = (),
        widen: Sequence[str] = (),
        operands: str | None = None,
        widen_operands: bool | str = False,
    ) -> None:
        self.function = function
        self.promote, self.widen, self.operands, self.widen_operands = promote, widen, operands, widen_operands
        declared = inspect.signature(function, eval_str=True).parameters.values()
        self.names = {each.name for each in declared}
        self.positional = [each.name for each in declared if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.variadic = any(each.kind is each.VAR_POSITIONAL for each in declared)
        self.open_keywords = any(each.kind is each.VAR_KEYWORD for each in declared)
        self.kinds = {each.name: _ANNOTATIONS[each.annotation] for each in declared if each.annotation in _ANNOTATIONS}

    def __call__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], expected: Any) -> Any:
        bound, extra = self._bind(op, args, kwargs)
        as_vector = self._wrap_axes(bound)
        self._convert(bound, expected)
        if "out" in self.names:
            bound["out"] = expected
        leading = [bound.pop(name) for name in self.positional] if extra else []
        results = self.function(*leading, *extra, **bound)
        if results is NotImplemented:
            return results
        return conform(results, expected, narrow=bool(self.widen or self.widen_operands), reshape=as_vector)

    def _bind(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        if not schemas.has_schema(op):
            return dict(zip(self.positional, args), **kwargs), list(args[len(self.positional) :])
        bound, extra, free = {}, [], iter(self.positional)
        for parameter, value in zip(schemas.parameters(op), schemas.bind(op, args, kwargs).values()):
            if parameter.name == "layout" and value not in (None, torch.strided):
                raise UnsupportedError(f"StableHLO has no {value} layout")
            if parameter.name in _PLACEMENT:
                continue
            if parameter.keyword_only:
                name = parameter.name if parameter.name in self.names or self.open_keywords else None
            else:
                name = next(free, None)
            if name is not None:
                bound[name] = value
            elif self.variadic and not parameter.keyword_only:
                extra.append(value)
            elif parameter.name == "dtype" and "out" in self.names:
                continue
            elif isinstance(value, Value) or value != parameter.default:
                raise UnsupportedError(f"the argument {parameter.name}={value!r} is not supported")
        return bound, extra

    def _wrap_axes(self, bound: dict[str, Any]) -> bool:
        """Returns whether 0-d arguments were made vectors."""
        names = [name for name, kind in self.kinds.items() if kind != "operand"]
        if not names:
            return False
        firsts = (value[0] if isinstance(value, list | tuple) and value else value for value in bound.values())
        rank = next(value.rank for value in firsts if isinstance(value, Value))
        as_vector = False
        for name in names:
            given, kind = bound.get(name), self.kinds[name]
            if kind == "axis":
                if given is not None:
                    bound[name], as_vector = given % max(rank, 1), rank == 0
            else:
                axes = [given] if isinstance(given, int) else given or (range(rank) if kind == "reduced axes" else [])
                bound[name] = [axis % rank for axis in axes] if rank else []
        if as_vector:
            bound |= {name: hlo.reshape(x, [1]) for name, x in bound.items() if isinstance(x, Value) and x.rank == 0}
        return as_vector

    def _convert(self, bound: dict[str, Any], expected: Any) -> None:
        result = expected[0] if isinstance(expected, list) and expected else expected
        for name, argument in bound.items():
            if name in self.promote:
                bound[name] = _each(argument, partial(_promoted, dtype=result.dtype, widen=name in self.widen))
            elif name in self.widen:
                bound[name] = _each(argument, lambda x: hlo.widen(x) if isinstance(x, Value) else x)
        if self.operands:
            operands = {name: x for name, x in bound.items() if self.kinds.get(name) == "operand" and x is not None}
            dtype = result.dtype if self.operands == "result" else common_dtype(*operands.values())
            widen = bool(self.widen_operands)
            if self.widen_operands == "for_scalars":
                widen = any(_is_scalar(x, dtype) for x in operands.values())
            bound |= {name: _promoted(x, dtype, widen) for name, x in operands.items()}


def _each(argument: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_each(item, convert) for item in argument]
    return None if argument is None else convert(argument)


def _is_scalar(operand: Any, dtype: torch.dtype) -> bool:
    """Eager reads a number, or a 0-d tensor of another dtype, straight into the dtype that it computes in."""
    return not isinstance(operand, Value) or (operand.rank == 0 and operand.dtype != dtype)


def _promoted(operand: Any, dtype: torch.dtype, widen: bool) -> Value:
    computed = hlo.widened(dtype) if widen else dtype
    return hlo.as_value(operand if _is_scalar(operand, dtype) else operand.to(dtype), computed)


def common_dtype(*operands: hlo.Operand) -> torch.dtype:
    """The dtype that torch promotes these values and numbers to."""
    return schemas.common_dtype(*((x.dtype, x.rank > 0) if isinstance(x, Value) else number_type(x) for x in operands))


def number_type(number: hlo.Scalar) -> type:
    if not isinstance(number, sympy.Basic):
        return type(number)
    return bool if not isinstance(number, sympy.Expr) else int if number.is_integer else float


def conform(result: Any, expected: Any, narrow: bool = False, reshape: bool = False) -> Any:
    """Check a lowering's results against what torch says the node gives, and give them torch's names for the sizes."""
    if isinstance(expected, list):
        results = [result] if isinstance(result, Value) else result
        if len(results) != len(expected):
            raise UnsupportedError(f"the lowering gave {len(results)} results, where torch gives {len(expected)}")
        return [conform(*pair, narrow, reshape) for pair in zip(results, expected)]
    if not isinstance(expected, TensorType):
        return _conform_number(result, expected)
    if result is None:
        return None  # a result that the op was told not to compute
    if not isinstance(result, Value):
        raise UnsupportedError(f"the lowering gave {result!r}, where torch gives {expected}")
    if narrow and result.dtype == hlo.widened(expected.dtype):
        result = result.to(expected.dtype)
    if reshape and result.rank != len(expected.shape):
        result = hlo.reshape(result, expected.shape)
    if result.shape == expected.shape and result.dtype == expected.dtype:
        return result
    pairs = list(zip(result.shape, expected.shape))
    differs = any(ours != theirs for ours, theirs in pairs if sizes.is_static((ours, theirs)))
    if differs or result.dtype != expected.dtype or result.rank != len(expected.shape):
        raise UnsupportedError(f"the lowering gave {result.type}, where torch gives {expected}")
    for ours, theirs in pairs:
        if isinstance(theirs, sympy.Symbol) and not hlo.is_defined(theirs):
            hlo.define(theirs, ours)
    return hlo.with_shape(result, expected.shape)


def _conform_number(result: Any, expected: Any) -> Any:
    """A number read from data is a new symbol in the expression that torch gives for it."""
    unknown = [symbol for symbol in sizes.symbols_in(expected) if not hlo.is_defined(symbol)]
    if not unknown or result is expected:
        return expected
    (symbol,) = unknown
    if isinstance(result, Value):
        result = hlo.reshape(result, []).to(torch.int64 if symbol.is_integer else torch.float64)
    elif number_type(result) is bool:
        result = hlo.as_value(result, torch.int64)
    elif type(result) is float:
        result = hlo.as_value(result, torch.float64)
    hlo.define(symbol, result)
    return expected
