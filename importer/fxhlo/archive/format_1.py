"""Format 1 has no module of data checks. Its manifest lists the rows of the embedding that an input indexes."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fxhlo.lowering import Lowered
from fxhlo.transforms import checks, editing, modules
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.hlo.checks import mark_check


def upgraded(lowered: Lowered, manifest: Mapping[str, Any]) -> Lowered:
    signature, limits = lowered.signature, manifest["id_limits"]
    if not limits or signature.has_status:
        return lowered
    positions = {slot.name: index for index, slot in enumerate(signature.inputs, len(signature.stored))}
    marked = modules.clone(lowered.template)
    with editing.editing(marked) as builder, editing.before(builder.top.block.operations[0]):
        for name, rows in limits.items():
            holds = functools.partial(_within, editing.value(builder.top.block.arguments[positions[name]]), int(rows))
            mark_check(holds, f"{name}: an id is out of range for an embedding of {rows} rows")
    return replace(lowered, checks=checks.for_runtime(marked, signature.updates))


def _within(ids: Value, rows: int) -> Value:
    return (ids >= 0) & (ids.to(hlo.INDEX) < rows)
