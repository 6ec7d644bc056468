"""`fxhlo run`"""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxhlo_tools import options, sources
from fxhlo_tools.errors import FAILURE, SUCCESS, UsageError
from fxhlo_tools.overwriting import check_writable, holds_outputs
from fxhlo_tools.sources import saved
from fxhlo_tools.terminal import GREEN, RED, Terminal, write_file

if TYPE_CHECKING:
    import fxhlo
    from fxhlo.archive.samples import Sample
    from fxhlo.checking.findings import OutputResult
    from fxhlo.runtime import Runtime

SUMMARY = "run a saved program on inputs from a file, or on its sample"
EXAMPLES = """\
examples:
  fxhlo run saved --inputs inputs.npz -o outputs.npz
  fxhlo run saved                    run the saved sample, and compare with its expected outputs
  fxhlo run saved --backend iree"""

VERDICTS = {r"^ok\b": GREEN, r"^FAIL\b": RED}
_ELEMENTS_SHOWN = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser)
    options.add_arguments(parser)
    parser.add_argument(
        "-i", "--inputs", metavar="FILE", type=_array_file, help="a .npz or .safetensors file of the inputs, by name"
    )
    parser.add_argument("-o", "--output", metavar="FILE", type=_array_file, help="write the outputs to such a file")
    options.add_backend(parser)
    parser.add_argument(
        "--tolerance",
        metavar="ERROR",
        type=_tolerance,
        help="for the sample, in place of the verdict that `check` would give",
    )


def _array_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".npz", ".safetensors"):
        raise argparse.ArgumentTypeError(f"expected a .npz or .safetensors file, but got {text!r}")
    return Path(text)


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number that is not negative, such as 0.01, but got {text!r}")


def run(call: argparse.Namespace, terminal: Terminal) -> int:
    if call.output:
        _check_output(call)
    with contextlib.ExitStack() as stack:
        backend = options.backend(call) or call.device
        if timeout := options.timeout(call):
            from fxhlo.backends.child import Child

            backend = stack.enter_context(Child(backend or "cpu", timeout, call.cache))
        program, sample = _program(call, terminal, device=None, backend=backend)
        return _run(program._runtime, sample, call, terminal)


def _run(runtime: "Runtime", sample: "Sample | None", call: argparse.Namespace, terminal: Terminal) -> int:
    import fxhlo
    from fxhlo.archive import samples
    from fxhlo.checking import sample_verdict
    from fxhlo_tools import arrays

    names = [slot.name for slot in runtime.signature.inputs]
    if call.inputs:
        sample = samples.Sample(arrays.read(call.inputs, names), {})
    elif names and not sample:
        raise UsageError(f"{call.model} holds no sample, so give --inputs a file that holds {', '.join(names)}")
    rows: list[OutputResult] = []
    try:
        with terminal.progress(f"Running {call.model}"):
            if sample and (sample.outputs or sample.evidence):
                results, rows = sample_verdict.judge(runtime, sample, call.tolerance)
                outputs = {name: tensor for (name, role), tensor in results.items() if role == "output"}
            else:
                outputs = samples.run(runtime, sample.inputs if sample else {})
    except fxhlo.InputError as error:
        raise UsageError(str(error)) from error
    if call.output:
        write_file(call.output, arrays.encode(call.output, outputs))
    if rows:
        terminal.print("\n".join(map(_verdict, rows)), VERDICTS)
        return SUCCESS if all(row.ok for row in rows) else FAILURE
    terminal.print("\n".join(_summary(name, tensor) for name, tensor in outputs.items()))
    return SUCCESS


def _check_output(call: argparse.Namespace) -> None:
    if call.inputs and call.output.resolve() == call.inputs.resolve():
        raise UsageError(f"cannot write {call.output}: it holds the inputs")
    check_writable(call.output, call.model, holds_outputs)


def _program(call: argparse.Namespace, terminal: Terminal, **given: Any) -> tuple["fxhlo.Program", "Sample | None"]:
    if saved.is_named(call):
        return saved.load(call, terminal, **given)
    model = sources.load(call, terminal)
    with terminal.tracing(f"Importing {call.model}"):
        from fxhlo.archive import samples

        program = model.program(**options.from_call(call) | given)
    if not model.has_example:
        return program, None
    return program, samples.Sample(samples.named_inputs(program._runtime, model.args, model.kwargs), {})


def _verdict(row: "OutputResult") -> str:
    line = f"{row.label}: {row.type}, error {row.error:.2g}, allowed {row.allowed:.2g}"
    return f"ok    {line}" if row.ok else f"FAIL  {line} ({row.difference})"


def _summary(name: str, tensor: Any) -> str:
    from fxhlo.checking.compare import type_text

    first = tensor.flatten()[:_ELEMENTS_SHOWN].tolist()
    shown = [f"{number:.6g}" if isinstance(number, float | complex) else str(number) for number in first]
    return f"{name}: {type_text(tensor)} = [{', '.join(shown + ['...'] * (tensor.numel() > len(first)))}]"
