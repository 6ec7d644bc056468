"""`fxhlo run`"""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxhlo_tools import options, sources, suite
from fxhlo_tools.errors import FAILURE, SUCCESS, UsageError
from fxhlo_tools.overwriting import check_writable, holds_outputs, is_junit
from fxhlo_tools.sources import saved
from fxhlo_tools.terminal import GREEN, RED, Terminal, write_file

if TYPE_CHECKING:
    import fxhlo
    from fxhlo.archive.samples import Sample
    from fxhlo.checking.findings import OutputResult
    from fxhlo.runtime import Runtime

SUMMARY = "run a saved program on inputs from a file, or on its sample; or run a suite"
EXAMPLES = """\
examples:
  fxhlo run saved --inputs inputs.npz -o outputs.npz
  fxhlo run saved                    run the saved sample, and compare with its expected outputs
  fxhlo run saved --backend iree
  fxhlo run cases --backend mine.py:run --junit results.xml    every case that fxhlo suite wrote"""

VERDICTS = {r"^(?:ok|PASS)\b": GREEN, r"^(?:FAIL|WRONG|REFUSED|CRASH|HANG|DAMAGED)\b": RED}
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
    group = parser.add_argument_group("for a suite")
    group.add_argument(
        "-k", metavar="PATTERN", action="append", default=[], help="only the cases that match; repeatable"
    )
    group.add_argument("--json", action="store_true", help="print JSON instead of a table")
    group.add_argument("--junit", metavar="FILE", type=Path, help="also write JUnit XML")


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
    is_suite = suite.is_named(call.model)
    if is_suite and (
        given := options.given_for_a_model(call) + ["-i"] * bool(call.inputs) + ["-o"] * bool(call.output)
    ):
        raise UsageError(f"{call.model} is a suite, so {given[0]} does not apply")
    if (call.k or call.json or call.junit) and not is_suite:
        raise UsageError(f"-k, --json and --junit apply to a suite, and {call.model} has no {suite.INDEX}")
    if call.output:
        _check_output(call)
    if call.junit:
        check_writable(call.junit, call.model, is_junit)
    with contextlib.ExitStack() as stack:
        backend = options.backend(call) or call.device
        if timeout := options.timeout(call):
            from fxhlo.backends.child import Child

            backend = stack.enter_context(Child(backend or "cpu", timeout, call.cache))
        if is_suite:
            return _run_suite(backend, call, terminal)
        program, sample = _program(call, terminal, device=None, backend=backend)
        return _run(program._runtime, sample, call, terminal)


def _run_suite(backend: Any, call: argparse.Namespace, terminal: Terminal) -> int:
    with terminal.progress("Starting the back end"):
        from fxhlo import backends
        from fxhlo.backends.child import Child
        from fxhlo_tools.suite import folder, running

        cases = [
            case for case in folder.read(Path(call.model)) if suite.is_chosen(call.k, case.name, case.op, case.module)
        ]
        if not cases:
            raise UsageError(f"{call.model} has no case" + f" that matches -k {', '.join(call.k)}" * bool(call.k))
        if isinstance(backend, Child):
            backend.wait_until_ready()  # one that cannot start would fail each case in turn
        found = backends.find(backend, call.cache)
    verdicts = []
    with terminal.counting("Running cases", len(cases)) as advance:
        for case in cases:
            if isinstance(backend, Child):
                backend.wait_until_ready()  # a restart is no part of the case's time
            verdicts.append(running.judge(Path(call.model), case, found, call.tolerance))
            advance(f"{sum(not each.ok for each in verdicts)} failed")
    name = call.backend or call.device or "xla"
    if call.json:
        terminal.print(running.as_json(verdicts, name))
    else:
        terminal.print(running.as_text(verdicts), VERDICTS)
    if call.junit:
        write_file(call.junit, running.as_junit(verdicts, name))
    return SUCCESS if all(verdict.ok for verdict in verdicts) else FAILURE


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
