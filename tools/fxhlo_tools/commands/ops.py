"""`fxhlo ops`"""

import argparse
import json
from typing import Any

from fxhlo_tools import options, sources
from fxhlo_tools.errors import SUCCESS, UsageError
from fxhlo_tools.terminal import RED, Terminal, table

SUMMARY = "list the supported ops, those of one model, or the StableHLO ops that models need"
EXAMPLES = """\
examples:
  fxhlo ops | grep pool
  fxhlo ops model.pt2
  fxhlo ops hf:openai-community/gpt2 --dynamic batch,length
  fxhlo ops net.py:build --stablehlo
  fxhlo ops a.pt2 b.pt2 c.pt2 --stablehlo --ops ours.txt     which op to write next"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser, optional=True)
    parser.add_argument("others", metavar="MODEL", nargs="*", help="with --stablehlo: more models, or .mlir files")
    options.add_arguments(parser)
    parser.add_argument(
        "--stablehlo", action="store_true", help="list the ops of the module, with their types, attributes and sources"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(call: argparse.Namespace, terminal: Terminal) -> int:
    if call.model is None:
        if call.stablehlo or call.device or options.given_for_a_model(call):
            raise UsageError("these flags apply to a model, so name one")
        with terminal.progress("Loading torch"):
            from fxhlo.lowering import inventory

            kinds = inventory.built_in()
        _print([{"op": op, "lowered_by": kind} for op, kind in kinds.items()], ("op", "lowered by"), call, terminal)
    elif call.stablehlo:
        with terminal.progress("Loading torch"):
            from fxhlo_tools import inventory as needs
        return needs.run(call, list(dict.fromkeys([call.model, *call.others])), terminal)
    elif call.others or call.bound is not None:
        raise UsageError(f"{'several models need' if call.others else '--bound needs'} --stablehlo")
    else:
        _list_model(call, terminal)
    return SUCCESS


def _print(rows: list[dict[str, Any]], titles: tuple[str, ...], call: argparse.Namespace, terminal: Terminal) -> None:
    if call.json:
        terminal.print(json.dumps(rows, indent=2))
    else:
        terminal.print(table([titles, *([*map(str, row.values())] for row in rows)]), {"UNSUPPORTED": RED})


def _list_model(call: argparse.Namespace, terminal: Terminal) -> None:
    """The model is really imported, since an op that has a lowering can still be refused for its arguments."""
    model = sources.load(call, terminal)
    refusal = None
    with terminal.tracing(f"Importing {call.model}"):
        import fxhlo
        from fxhlo.lowering import inventory
        from fxhlo.options import Options
        from fxhlo.pipeline import import_captured

        captured = model.captured(settings := Options(**options.from_call(call)))
        try:
            import_captured(captured, settings)
        except fxhlo.UnsupportedError as error:
            refusal = error
    counts, kinds = inventory.of_graph(captured.graph)
    refused = refusal.ops if refusal else ()
    rows = [
        {"op": name, "count": count, "lowered_by": "UNSUPPORTED" if name in refused else kinds[name]}
        for name, count in counts.most_common()
    ]
    _print(rows, ("op", "nodes", "lowered by"), call, terminal)
    if refusal:
        raise refusal
