"""`Target`: what one kind of hardware wants of an import."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.fx import Graph

from fxhlo_maps.schemas import Op
from fxhlo_maps.targets.op_set import Ops


@dataclass(frozen=True, kw_only=True)
class Target:
    """A bundle of import options, with graph passes. An option that is given beside it wins."""

    rules: Mapping[Op, Callable[..., Any]] = field(default_factory=dict)
    decompositions: Mapping[Op, Callable[..., Any]] = field(default_factory=dict)
    composites: Sequence[Any] = ()
    custom_calls: Sequence[Op] = ()
    weights: Literal["arguments", "constants"] = "arguments"
    quantization: Literal["arithmetic", "types"] = "arithmetic"
    # The StableHLO ops that the compiler has. With None it has them all.
    ops: Ops | None = None
    # Of every convolution. With None, each is emitted in whatever form is fastest.
    layout: Literal["nchw", "nhwc"] | None = None
    # Each edits the graph that it is given, or returns another.
    passes: Sequence[Callable[[Graph], Graph | None]] = ()
    # Whether every 64-bit type becomes its 32-bit kin.
    narrow: bool = False
