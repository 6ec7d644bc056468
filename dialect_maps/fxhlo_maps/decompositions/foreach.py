"""The `_foreach` ops that optimizers use: one op for each tensor of a list."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxhlo_maps import schemas
from fxhlo_maps.decompositions.table import decomposition

aten = torch.ops.aten

_SAME_NAME = """abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp
lgamma log log10 log1p log2 max mm mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"""

_FOR_ONE_TENSOR: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in _SAME_NAME.split()} | {
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "copy": aten.copy,
    "zero": torch.zeros_like,
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "powsum": lambda x, order=2, dtype=None: x.to(dtype or x.dtype).abs().pow(order).sum(),
}


def _for_each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def apply(*args: Any, **kwargs: Any) -> list[Tensor]:
        count = next(len(argument) for argument in args if isinstance(argument, Sequence))
        columns = [argument if isinstance(argument, Sequence) else [argument] * count for argument in args]
        return [function(*row, **kwargs) for row in zip(*columns, strict=True)]

    return apply


def _with_tensor_of_values(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def apply(xs: Sequence[Tensor], first: Sequence[Tensor], second: Sequence[Tensor], values: Tensor) -> list[Tensor]:
        scaled = [a * values[index].to(a.dtype) for index, a in enumerate(first)]
        return _for_each(function)(xs, scaled, second)

    return apply


for _name, _function in _FOR_ONE_TENSOR.items():
    # Older versions of torch lack a few of them.
    for _op in schemas.overloads(getattr(aten, f"_foreach_{_name}")) if hasattr(aten, f"_foreach_{_name}") else []:
        _takes_values = _name in ("addcmul", "addcdiv") and schemas.parameters(_op)[-1].type == "Tensor"
        decomposition(_op)((_with_tensor_of_values if _takes_values else _for_each)(_function))
