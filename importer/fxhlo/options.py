"""The options of one import."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fxhlo_maps.schemas import Op


@dataclass(frozen=True)
class Options:
    weights: Literal["arguments", "constants"] = "arguments"
    decompositions: Mapping[Op, Callable[..., Any]] = field(default_factory=dict)
    rules: Mapping[Op, Callable[..., Any]] = field(default_factory=dict)
    checks: bool = False
    device: Any = None

    def __post_init__(self) -> None:
        if self.weights not in ("arguments", "constants"):
            raise ValueError(f'weights must be "arguments" or "constants", not {self.weights!r}')
        for name in ("decompositions", "rules"):
            for op, function in getattr(self, name).items():
                if not (callable(op) and callable(function)):
                    raise TypeError(
                        f"{name} maps ops, such as torch.ops.aten.sin, to functions; got {op!r}: {function!r}"
                    )
