"""`fxhlo ops`"""

import argparse

from fxhlo_tools import options, sources
from fxhlo_tools.errors import SUCCESS, UsageError
from fxhlo_tools.terminal import RED, Terminal, table

SUMMARY = "list the supported ops, or those of one model, and how each is lowered"
EXAMPLES = """\
examples:
  fxhlo ops | grep pool
  fxhlo ops model.pt2
  fxhlo ops hf:openai-community/gpt2 --dynamic batch,length"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser, optional=True)
    options.add_arguments(parser)


def run(call: argparse.Namespace, terminal: Terminal) -> int:
    if call.model is not None:
        _list_model(call, terminal)
    elif call.dynamic or call.size or call.dtype or options.from_call(call):
        raise UsageError("these flags apply to a model, so name one")
    else:
        with terminal.progress("Loading torch"):
            from fxhlo.lowering import inventory

            kinds = inventory.built_in()
        terminal.print(table([("op", "lowered by"), *kinds.items()]))
    return SUCCESS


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
        (name, str(count), "UNSUPPORTED" if name in refused else kinds[name]) for name, count in counts.most_common()
    ]
    terminal.print(table([("op", "nodes", "lowered by"), *rows]), {"UNSUPPORTED": RED})
    if refusal:
        raise refusal
