"""`fxhlo diff`"""

import argparse

from fxhlo_tools import listings, options, sources
from fxhlo_tools.errors import FAILURE, SUCCESS
from fxhlo_tools.terminal import CYAN, GREEN, RED, Terminal

SUMMARY = "compare the StableHLO of two models, saved folders or .mlir files, by structure"
EXAMPLES = """\
examples:
  fxhlo diff net.py:before net.py:after
  fxhlo diff golden.mlir net.py:build --layout nchw     the flags apply to whichever is a model
  fxhlo diff saved-yesterday saved-today

Exit status: 0 if the modules are alike, 1 if not."""

STYLES = {r"^@@.*": CYAN, r"^-.*": RED, r"^\+.*": GREEN}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser)
    parser.add_argument(
        "other", metavar="OTHER", help="the newer one, named in the same way; either may be a .mlir file"
    )
    options.add_arguments(parser)


def run(call: argparse.Namespace, terminal: Terminal) -> int:
    old, new = (listings.load(each, terminal) for each in listings.calls_for(call, [call.model, call.other]))
    from fxhlo.inspecting import diff

    sections = []
    for name in old | new:
        if name not in old or name not in new:
            module = f"the module {name}" if name else "a lone module"
            sections.append(f"Only {call.model if name in old else call.other} has {module}")
        elif changes := diff.changes(old[name], new[name]):
            heads = [f"--- {call.model} {name}".rstrip(), f"+++ {call.other} {name}".rstrip()]
            sections.append("\n".join([*heads, diff.as_text(changes)]))
    if sections:
        terminal.print("\n\n".join(sections), STYLES)
    return FAILURE if sections else SUCCESS
