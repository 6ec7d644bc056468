"""The entry point: parse the call, run one subcommand, turn errors into a message and an exit status."""

import argparse
import atexit
import gc
import traceback
from collections.abc import Sequence
from importlib import import_module, metadata

from fxhlo_tools import errors
from fxhlo_tools.terminal import Terminal

# Each is a module in fxhlo_tools.commands; that package says what it holds.
COMMANDS = [
    "dump",
    "check",
    "export",
    "run",
    "generate",
    "ops",
    "suite",
    "diff",
]

EXAMPLES = """\
examples:
  fxhlo dump model.pt2                       print the StableHLO of a saved program
  fxhlo dump net.py:build -o net.mlir        build() returns a module and its example inputs
  fxhlo check hf:microsoft/resnet-50         run it on XLA and compare with eager PyTorch
  fxhlo check hf:openai-community/gpt2 --dynamic batch,length --at batch=3,length=40

`fxhlo COMMAND --help` says more. Exit status: 0 success, 1 a failed import or check, 2 a wrong call."""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fxhlo",
        description="Import PyTorch programs to StableHLO, run them on XLA and check the numbers.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or each new flag could break somebody's script
    )
    parser.add_argument("--version", action="version", version=f"fxhlo {metadata.version('fxhlo')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in COMMANDS:
        command = import_module(f"fxhlo_tools.commands.{name}")
        subparser = subparsers.add_parser(
            name,
            help=command.SUMMARY,
            description=f"{command.SUMMARY[0].upper()}{command.SUMMARY[1:]}.",
            epilog=command.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_arguments(subparser)
        subparser.add_argument("--debug", action="store_true", help="show tracebacks, and libraries' logs and warnings")
        subparser.set_defaults(run=command.run, files_run={})
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours
        # Torch, jax and transformers bring a million objects, which each full collection walks, as do those at exit.
        gc.set_threshold(100_000, 50, 100)
        atexit.register(gc.freeze)
    parser = build_parser()
    call = parser.parse_args(argv)
    if "run" not in call:
        parser.exit(errors.WRONG_CALL, parser.format_help())
    terminal = Terminal(call.debug)
    try:
        with terminal.quiet():
            return call.run(call, terminal)
    except KeyboardInterrupt:
        terminal.note("fxhlo: interrupted")
        return errors.INTERRUPTED
    except Exception as error:
        if call.debug:
            traceback.print_exc()
        terminal.error(errors.describe(error))
        return error.status if isinstance(error, errors.CommandError) else errors.FAILURE
