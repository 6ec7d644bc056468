"""The built-in rules, and the decorators that add to them."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from fxhlo_maps.calling import Rule
from fxhlo_maps.schemas import Op, overloads

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Op, Rule] = {}


def _register(ops: tuple[Op, ...], **conversions: Any) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        lowering = Rule(function, **conversions)
        for op in (overload for given in ops for overload in overloads(given)):
            if RULES.setdefault(op, lowering) is not lowering:
                raise ValueError(f"{op} has two rules: {RULES[op].function.__name__} and {function.__name__}")
        return function

    return decorate


def rule(*ops: Op, promote: str = "", widen: str = "") -> Callable[[Function], Function]:
    """Register a rule for these overloads. `aten.sin` stands for all its overloads that write to no argument.

    `promote` names the parameters that are converted to the result's dtype. `widen` names those that then go from
    float16 or bfloat16 to float32; the results of such a rule are narrowed again.
    """
    return _register(ops, promote=promote.split(), widen=widen.split())


def elementwise(
    *ops: Op, widen: bool | Literal["for_scalars"] = True, dtype: Literal["result", "common"] = "result"
) -> Callable[[Function], Function]:
    """Register a rule whose parameters annotated `Value` are operands, be they tensors or numbers.

    They arrive as values of one dtype: the result's, or with `dtype="common"` the one that they promote to among
    themselves, as for a comparison. Pass `widen=False` where half precision is exact, and "for_scalars" for a single
    correctly rounded step, which float32 improves only by keeping a number's digits.
    """
    return _register(ops, operands=dtype, widen_operands=widen)
