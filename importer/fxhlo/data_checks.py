"""Checks of a call's data: token ids on the host, and the status of a module built with `checks=True`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fxhlo import graphs, modules
from fxhlo.capture import Source
from fxhlo_maps.errors import InputError

aten = torch.ops.aten

STATUS = "status"
MESSAGES = "fxhlo.checks"  # the attribute of the status result that says what each number means, from 1 on
# These keep every element of a tensor of ids, as it is.
_REARRANGING = {aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.squeeze, aten.unsqueeze, aten.t}
_REARRANGING |= {aten.transpose, aten.permute, aten.contiguous, aten.clone, aten.detach, aten.alias}
_CASTS = {aten.to, aten._to_copy}


def id_limits(graph: Graph, sources: Sequence[Source]) -> dict[str, int]:
    """The inputs that go straight to an embedding, each with the rows of its smallest table."""
    inputs = {node: source.name for node, source in zip(graphs.placeholders(graph), sources) if source.role == "input"}
    limits: dict[str, int] = {}
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default):
        table, ids = node.args[:2]
        while _keeps_ids(ids):
            ids = ids.args[0]
        rows = (table.meta["val"] if isinstance(table, Node) else table).shape[0]
        if ids in inputs and type(rows) is int:
            limits[inputs[ids]] = min(rows, limits.get(inputs[ids], rows))
    return limits


def _keeps_ids(node: Any) -> bool:
    packet = getattr(getattr(node, "target", None), "overloadpacket", None)
    if packet not in _REARRANGING | _CASTS or not isinstance(node.args[0], Node):
        return False
    before, after = node.args[0].meta["val"].dtype, node.meta["val"].dtype
    return before == after or (packet in _CASTS and (before, after) == (torch.int32, torch.int64))


def raise_failed_check(module: Any, status: int) -> None:
    *_, labels = modules.main_of(module).attributes["res_attrs"]
    raise InputError(labels[MESSAGES][status - 1].value)
