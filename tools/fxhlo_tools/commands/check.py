"""`fxhlo check`"""

import argparse
import functools
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxhlo_tools import flags, options, sources
from fxhlo_tools.errors import FAILURE, SUCCESS, CommandError, UsageError
from fxhlo_tools.overwriting import check_writable, is_report
from fxhlo_tools.sources import generation, saved
from fxhlo_tools.terminal import GREEN, RED, Terminal, write_file

if TYPE_CHECKING:
    import fxhlo

SUMMARY = "run a model on XLA, compare it with eager PyTorch, and find every fault"
EXAMPLES = """\
examples:
  fxhlo check model.pt2
  fxhlo check hf:microsoft/resnet-50
  fxhlo check net.py:build --backend iree --html report.html --reproducer bug
  fxhlo check net.py:build --dynamic x:0=batch --at batch=1 --at batch=7
  fxhlo check hf:openai-community/gpt2 --dynamic batch,length --at batch=3,length=40
  fxhlo check hf:openai-community/gpt2 --task generate --max-length 64"""

VERDICTS = {r"^PASS\b|^  ok\b": GREEN, r"^ *FAIL\b|^First node at fault.*|^Fault \d+ of .*": RED}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser)
    options.add_arguments(parser)
    parser.add_argument(
        "--at",
        metavar="SIZES",
        type=flags.sizes,
        action="append",
        default=[],
        help="also run the one module at these sizes of its dynamic axes, such as batch=3,length=40; repeatable",
    )
    options.add_backend(parser)
    parser.add_argument("--every-node", action="store_true", help="examine each node even if the outputs agree")
    parser.add_argument(
        "--precision", choices=["float32", "tf32", "bfloat16"], help="what the hardware multiplies float32 matrices in"
    )
    parser.add_argument("--gradients", action="store_true", help="check the backward pass too")
    group = parser.add_argument_group("findings")
    group.add_argument("--html", metavar="FILE", type=Path, help="write a page to explore; implies --every-node")
    group.add_argument("--json", action="store_true", help="print JSON instead of text")
    group.add_argument(
        "--reproducer", metavar="DIR", type=Path, help="where each fault is written (default: a temporary folder)"
    )


def run(call: argparse.Namespace, terminal: Terminal) -> int:
    if call.html:
        check_writable(call.html, call.model, is_report)
    if call.reproducer and call.reproducer.exists() and not call.reproducer.is_dir():
        raise UsageError(f"cannot write the reproducer to {call.reproducer}: it is not a folder")
    settings = {
        "backend": (backend := options.backend(call)),
        "every_node": call.every_node or call.html is not None,
        "precision": call.precision,
        "timeout": options.timeout(call),
    }
    is_generator = not saved.is_named(call) and generation.is_wanted(call)
    report, advice = (_check_generator if is_generator else _check_model)(call, terminal, settings)
    if call.json:
        terminal.print(report.to_json())
    else:
        terminal.print(str(report), VERDICTS)
    if call.html:
        write_file(call.html, report.to_html())
    if any(fault.reproducer for fault in report.faults):
        folder = call.reproducer or Path(tempfile.mkdtemp(prefix="fxhlo-reproducer-"))
        try:
            folders = report.write_reproducer(folder)
        except OSError as error:
            raise CommandError(f"cannot write the reproducer to {folder}: {error.strerror}") from error
        for each in folders:
            command = ["python", str(each / "reproduce.py"), *[call.backend] * callable(backend)]
            terminal.note(f"To run a fault alone: {shlex.join(command)}")
    if advice:
        terminal.note(advice)
    return SUCCESS if report.ok else FAILURE


def _check_model(call: argparse.Namespace, terminal: Terminal, settings: Any) -> tuple["fxhlo.Report", str]:
    model = sources.load(call, terminal)
    if not model.has_example:
        raise UsageError(f"{call.model} holds no example inputs to run; set its example_inputs and save it again")
    if call.gradients and type(model.module).__name__ == "ExportedProgram":
        raise UsageError(f"--gradients needs the model itself, and {call.model} is an exported program")
    more_inputs = [*model.more_inputs, *map(model.inputs_at, call.at)]
    with terminal.tracing(f"Checking {call.model}"):
        import fxhlo

        report = fxhlo.check(
            model.module,
            model.args,
            model.kwargs,
            dynamic_shapes=model.dynamic_shapes,
            more_inputs=more_inputs,
            gradients=call.gradients,
            bounds=model.bounds,
            **settings,
            **options.from_call(call),
        )
    if not model.dynamic or more_inputs:
        return report, ""
    example = ",".join(f"{name}={size + 1}" for name, size in model.dynamic_sizes().items())
    return report, f"Only the example's sizes were run. To try others, add for instance: --at {example}"


def _check_generator(call: argparse.Namespace, terminal: Terminal, settings: Any) -> tuple["fxhlo.Report", str]:
    for flag in ("at", "gradients", "entry"):
        if getattr(call, flag):
            raise UsageError(f"--{flag} does not apply to the check of a generator")
    proven = generation.prove(call, terminal)
    with terminal.tracing(f"Checking {call.model}"):
        import fxhlo
        from fxhlo.generation import checking

        return checking.check(proven, functools.partial(fxhlo.check, **settings, **options.from_call(call))), ""
