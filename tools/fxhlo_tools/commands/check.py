"""`fxhlo check`"""

import argparse

from fxhlo_tools import flags, options, sources
from fxhlo_tools.errors import FAILURE, SUCCESS, UsageError
from fxhlo_tools.terminal import GREEN, RED, Terminal

SUMMARY = "run a model on XLA and compare it with eager PyTorch"
EXAMPLES = """\
examples:
  fxhlo check model.pt2
  fxhlo check hf:microsoft/resnet-50
  fxhlo check net.py:build --dynamic x:0=batch --at batch=1 --at batch=7
  fxhlo check hf:openai-community/gpt2 --dynamic batch,length --at batch=3,length=40"""

VERDICTS = {r"\b(?:PASS|PASSED|OK|ok)\b": GREEN, r"\b(?:FAIL|FAILED)\b": RED}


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


def run(call: argparse.Namespace, terminal: Terminal) -> int:
    model = sources.load(call, terminal)
    if not model.has_example:
        raise UsageError(f"{call.model} holds no example inputs to run; set its example_inputs and save it again")
    more_inputs = [*model.more_inputs, *map(model.inputs_at, call.at)]
    with terminal.tracing(f"Checking {call.model}"):
        import fxhlo

        report = fxhlo.check(
            model.module,
            model.args,
            model.kwargs,
            dynamic_shapes=model.dynamic_shapes,
            more_inputs=more_inputs,
            **options.from_call(call),
        )
    terminal.print(str(report), VERDICTS)
    if model.dynamic and not more_inputs:
        example = ",".join(f"{name}={size + 1}" for name, size in model.dynamic_sizes().items())
        terminal.note(f"Only the example's sizes were run. To try others, add for instance: --at {example}")
    return SUCCESS if report.ok else FAILURE
