"""`fxhlo suite`"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fxhlo_tools import extras, flags, options, sources, suite
from fxhlo_tools.errors import SUCCESS, CommandError, UsageError
from fxhlo_tools.terminal import Terminal, shortened

if TYPE_CHECKING:
    from fxhlo_tools.suite.cases import Recipe
    from fxhlo_tools.suite.folder import Writer

SUMMARY = "turn a model, or every PyTorch operator, into test cases for a back end"
EXAMPLES = """\
examples:
  fxhlo suite net.py:build -o cases                  one case for each distinct op, shapes and arguments
  fxhlo suite hf:openai-community/gpt2 --by module --ops ours.txt -o layers
  fxhlo suite --all-ops --dtypes float32,int64 -k "linalg.*" -o linalg
  fxhlo run cases --backend mine.py:run --junit results.xml"""

_SAMPLES = 3
_LEFT_OUT_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser, optional=True)
    options.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", type=Path, required=True, help="a new or empty folder, or an earlier suite"
    )
    parser.add_argument("--by", choices=["op", "module"], help="module: cut the model at its layers (default: op)")
    parser.add_argument(
        "-k", metavar="PATTERN", action="append", default=[], help="only the ops or modules that match; repeatable"
    )
    parser.add_argument(
        "--precision", choices=["float32", "tf32", "bfloat16"], help="what the hardware multiplies float32 matrices in"
    )
    parser.add_argument("--target-version", metavar="X.Y.Z", help="write bytecode for this older StableHLO")
    group = parser.add_argument_group("in place of a model")
    group.add_argument("--all-ops", action="store_true", help="every entry of PyTorch's operator database")
    group.add_argument("--dtypes", metavar="NAMES", help="such as float32,int64 (default: one for each entry)")
    group.add_argument("--samples", metavar="N", type=flags.count, help=f"for each entry (default: {_SAMPLES})")


def run(call: argparse.Namespace, terminal: Terminal) -> int:
    _check_flags(call)
    with terminal.progress("Loading torch"):
        from fxhlo.transforms import serializing
        from fxhlo_tools.suite import folder
    folder.check_destination(call.output)
    try:
        serializing.check_version(call.target_version or serializing.newest_version())
    except ValueError as error:
        raise UsageError(str(error)) from error
    recipes = [each for each in _recipes(call, terminal) if suite.is_chosen(call.k, each.op, each.module)]
    if not recipes:
        raise UsageError(f"nothing matches -k {', '.join(call.k)}" if call.k else "there is no op to make a case of")
    precision = None if call.precision == "float32" else call.precision
    with folder.writing(call.output, precision, call.target_version) as writer:
        with terminal.counting("Writing cases", len(recipes)) as advance, terminal.without_partial_graphs():
            for recipe in recipes:
                _write(recipe, writer)
                advance(f"{len(writer.cases)} cases")
        for each in writer.left_out[:_LEFT_OUT_SHOWN]:
            terminal.note(f"Left out {each.module or each.op}: {shortened(each.reason, 200)}")
        if not writer.cases:
            raise CommandError("no case could be made")
    if writer.without_check:
        terminal.note(f"{writer.without_check} of the cases have no {folder.CHECK}, being too large or beyond XLA.")
    left_out = f", and left out {len(writer.left_out)}, which {suite.INDEX} lists" * bool(writer.left_out)
    terminal.print(f"Wrote {len(writer.cases)} case{'s' * (len(writer.cases) > 1)} to {call.output}{left_out}")
    return SUCCESS


def _check_flags(call: argparse.Namespace) -> None:
    if call.all_ops == (call.model is not None):
        raise UsageError("give either a model or --all-ops")
    for flag in (
        ("by", "dynamic", "size", "module", "task", "max_length", "entry") if call.all_ops else ("dtypes", "samples")
    ):
        if getattr(call, flag):
            raise UsageError(f"--{flag.replace('_', '-')} applies to {'a model' if call.all_ops else '--all-ops'} only")
    if call.bound is not None:
        raise UsageError("a case runs at one size, so --bound does not apply; choose that size with --size")
    if call.all_ops:
        extras.require("expecttest", extra="expecttest", needed_by="--all-ops")


def _recipes(call: argparse.Namespace, terminal: Terminal) -> list["Recipe"]:
    from fxhlo.options import Options
    from fxhlo_maps import hlo
    from fxhlo_tools.suite import cases

    # Eager goes first and raises for bad data, so a case needs no checks that were not asked for.
    settings = replace(Options(**options.from_call(call)), checks=bool(call.checks))
    if call.all_ops:
        known = {hlo.dtype_name(dtype): dtype for dtype in hlo.DTYPES}
        names = dict.fromkeys(filter(None, [call.dtype, *(call.dtypes or "").split(",")]))
        if unknown := names.keys() - known.keys():
            raise UsageError(f"--dtypes: there is no dtype {min(unknown)}; the dtypes are {', '.join(known)}")
        with terminal.progress("Loading the operator database"):
            from fxhlo_tools.suite import operators
        return operators.recipes([known[name] for name in names], call.samples or _SAMPLES, settings)
    model = sources.load(call, terminal)
    if not model.has_example:
        raise UsageError(f"{call.model} holds no example inputs to run; set its example_inputs and save it again")
    if settings.ops is not None and model.dynamic_shapes is not None:
        terminal.note("Dynamic sizes need ops of their own, so with an op set the cases have the example's sizes.")
        model = replace(model, dynamic_shapes=None)
    with terminal.tracing(f"Running {call.model} in eager"):
        return (cases.by_module if call.by == "module" else cases.by_op)(model, settings)


def _write(recipe: "Recipe", writer: "Writer") -> None:
    """One op that cannot be imported must not cost all the others."""
    from fxhlo.lowering.diagnostics import describe
    from fxhlo_maps.errors import UnsupportedError
    from fxhlo_tools.suite.folder import LeftOut

    try:
        for example in recipe.make():
            writer.add(recipe, example)
    except OSError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split()) if isinstance(error, UnsupportedError) else describe(error)
        writer.left_out.append(LeftOut(recipe.op, recipe.module, reason))
