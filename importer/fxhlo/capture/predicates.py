"""How a flat graph holds branches and loops, from the trace until `passes.regions` nests them.

Each node names the sides of the decisions that it lies under. Where one of them is not taken the node does not run,
and later nodes read zeros for it. `torch.where` on a decision joins two sides.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

WHEN = "fxhlo_when"  # the key in a node's metadata


class Side(NamedTuple):
    number: int  # of a decision or a loop
    taken: bool | None  # None for the body of a loop


When = tuple[Side, ...]


def when(node: Node) -> When:
    return node.meta.get(WHEN, ())


def is_within(inner: When, outer: When) -> bool:
    return inner[: len(outer)] == outer


def decision(condition: torch.Tensor, number: int) -> torch.Tensor:
    return condition.clone()


def loop_start(first: torch.Tensor) -> torch.Tensor:
    """What a loop carries, as its body sees it. The first of a loop says whether the body is to run."""
    return first.clone()


def loop_end(carried: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    """The same after the loop. It takes the `loop_start`, and what the body leaves for its next run."""
    return following.clone()


def number(expression: Any, *readers: Any) -> Any:
    """A number that comes from data, with the nodes that read its symbols."""
    return expression


def joined_decision(node: Any) -> int | None:
    """If this is a join, the number of its decision."""
    is_where = isinstance(node, Node) and node.target is torch.ops.aten.where.self
    return node.args[0].args[1] if is_where and getattr(node.args[0], "target", None) is decision else None
