"""`fxhlo ops --stablehlo`: what one or several models need of a compiler."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

import fxhlo
from fxhlo.inspecting import inventory
from fxhlo.inspecting.listing import Listing
from fxhlo.transforms import large_constants
from fxhlo.transforms.legalizing.search import outside
from fxhlo_tools import listings, options
from fxhlo_tools.errors import FAILURE, SUCCESS, describe
from fxhlo_tools.terminal import BOLD, Terminal, shortened, table

Row = dict[str, Any]
_SHOWN = 6


def run(call: argparse.Namespace, names: Sequence[str], terminal: Terminal) -> int:
    """A model that cannot be imported does not cost the others their inventory."""
    uses: dict[str, inventory.Uses] = {}
    missing: dict[str, set[str]] = {}
    for each in listings.calls_for(call, names, ignored=["--ops"]):
        try:
            found, missing[each.model] = _load(each, terminal)
        except fxhlo.UnsupportedError as error:
            if len(names) == 1:
                raise
            terminal.error(f"{each.model}: {describe(error)}")
            continue
        for listing in found:
            inventory.add(uses, each.model, listing)
    is_ranked = len(names) > 1 or call.ops is not None
    order = inventory.unlocking_order(missing) if is_ranked else {}
    ops = dict.fromkeys([*order, *sorted(uses, key=lambda op: (-uses[op].count, op))])
    rows = [
        _row(op, uses[op]) | ({"missing": op in order, "unlocks": order.get(op, [])} if is_ranked else {}) for op in ops
    ]
    text = json.dumps(rows, indent=2) if call.json else _as_text(rows, missing if is_ranked else {})
    terminal.print(text, None if call.json else {r"^stablehlo\.\w+(?=: )": BOLD})
    return SUCCESS if len(missing) == len(names) else FAILURE


def _load(call: argparse.Namespace, terminal: Terminal) -> tuple[list[Listing], set[str]]:
    """Also gives the ops that are missing: those that no rewrite avoids, or without `--ops` all of them."""
    op_set, found = options.op_set(call), list(listings.load(call, terminal, may_miss_ops=True).values())
    if op_set is None:
        return found, {op for listing in found for op in large_constants.op_counts(listing.module)}
    if listings.is_imported(call):
        return found, {each.name for listing in found for each in outside(op_set, listing.module)}
    return found, {op for listing in found for op in listing.missing}


def _row(op: str, uses: inventory.Uses) -> Row:
    return {
        "op": op,
        "count": uses.count,
        "dtypes": uses.dtypes,
        "types": [text for text, _ in uses.types.most_common()],
        "attributes": [text for text, _ in uses.attributes.most_common()],
        "sources": [{"op": aten, "source": line, "count": count} for (aten, line), count in uses.sources.most_common()],
        "models": list(uses.models),
    }


def _as_text(rows: Sequence[Row], missing: Mapping[str, set[str]]) -> str:
    """The summary comes last, where a terminal leaves it in view."""
    sections = [*map(_section, rows)]
    if not missing:
        overview = [(row["op"], str(row["count"]), " ".join(row["dtypes"])) for row in rows]
        return "\n\n".join([*sections, table([("op", "count", "dtypes"), *overview])])
    served = [model for model, ops in missing.items() if not ops]
    sections.append(
        f"{len(served)} of {len(missing)} models need no missing op{': ' * bool(served)}{', '.join(served)}"
    )
    ranked = [
        (row["op"], str(sum(row["op"] in ops for ops in missing.values())), ", ".join(row["unlocks"]))
        for row in rows
        if row["missing"]
    ]
    return "\n\n".join(
        [*sections, *[table([("missing op, in order", "needed by", "unlocks"), *ranked])] * bool(ranked)]
    )


def _section(row: Row) -> str:
    sources = [
        f"{' at '.join(filter(None, (each['op'], each['source'])))} ({each['count']})" for each in row["sources"]
    ]
    lines = [f"{row['op']}: {row['count']}"]
    for label, texts in (("types", row["types"]), ("attributes", row["attributes"]), ("from", sources)):
        shown = texts if len(texts) <= _SHOWN + 1 else [*texts[:_SHOWN], f"and {len(texts) - _SHOWN} more, in --json"]
        lines += [f"  {'' if index else label:10}  {shortened(text, 400)}" for index, text in enumerate(shown)]
    return "\n".join(lines)
