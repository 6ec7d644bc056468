"""`fxhlo run`"""

import argparse
import contextlib
from collections.abc import Mapping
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

SUMMARY = "run a saved program on inputs from a file, or on its sample"
EXAMPLES = """\
examples:
  fxhlo run saved --inputs inputs.npz -o outputs.npz
  fxhlo run saved                    run the saved sample, and compare with its expected outputs
  fxhlo run saved --backend iree"""

VERDICTS = {r"^ok\b": GREEN, r"^FAIL\b": RED}
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.25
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
        help="for the sample (default: 0.001, and 0.25 in half precision)",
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
    program, sample = _program(call, terminal)
    import fxhlo
    from fxhlo.archive import samples
    from fxhlo_tools import arrays

    names = [slot.name for slot in samples.input_slots(program)]
    if call.inputs:
        inputs, expected = arrays.read(call.inputs, names), None
    elif sample:
        inputs, expected = sample
    elif names:
        raise UsageError(f"{call.model} holds no sample, so give --inputs a file that holds {', '.join(names)}")
    else:
        inputs, expected = {}, None
    try:
        with terminal.progress(f"Running {call.model}"):
            outputs = samples.run(program, inputs)
    except fxhlo.InputError as error:
        raise UsageError(str(error)) from error
    if call.output:
        write_file(call.output, arrays.encode(call.output, outputs))
    if expected:
        dtypes = {slot.dtype for slot in (*program.signature.arguments, *program.signature.results)}
        usual = _HALF_TOLERANCE if any(each.is_floating_point and each.itemsize < 4 for each in dtypes) else _TOLERANCE
        return _compare(outputs, expected, usual if call.tolerance is None else call.tolerance, terminal)
    terminal.print("\n".join(_summary(name, tensor) for name, tensor in outputs.items()))
    return SUCCESS


def _check_output(call: argparse.Namespace) -> None:
    if call.inputs and call.output.resolve() == call.inputs.resolve():
        raise UsageError(f"cannot write {call.output}: it holds the inputs")
    check_writable(call.output, call.model, holds_outputs)


def _program(call: argparse.Namespace, terminal: Terminal) -> tuple["fxhlo.Program", "Sample | None"]:
    if backend := options.backend(call):
        from fxhlo import backends

        call.device = backends.device_for(backend)
    if saved.is_named(call):
        return saved.load(call, terminal)
    model = sources.load(call, terminal)
    with terminal.tracing(f"Importing {call.model}"):
        from fxhlo.archive import samples

        program = model.program(**options.from_call(call))
    if not model.has_example:
        return program, None
    return program, samples.Sample(samples.named_inputs(program, model.args, model.kwargs), {})


def _compare(outputs: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float, terminal: Terminal) -> int:
    from fxhlo.checking.compare import compare, is_inexact, type_text

    status = SUCCESS
    for name, tensor in expected.items():
        difference = compare(outputs.get(name), tensor)
        line = f"{name}: {type_text(tensor)}, error {difference.error:.2g}"
        if difference.error <= (tolerance if is_inexact(tensor.dtype) else 0):
            terminal.print(f"ok    {line}", VERDICTS)
        else:
            terminal.print(f"FAIL  {line} ({difference})", VERDICTS)
            status = FAILURE
    return status


def _summary(name: str, tensor: Any) -> str:
    from fxhlo.checking.compare import type_text

    first = tensor.flatten()[:_ELEMENTS_SHOWN].tolist()
    shown = [f"{number:.6g}" if isinstance(number, float | complex) else str(number) for number in first]
    return f"{name}: {type_text(tensor)} = [{', '.join(shown + ['...'] * (tensor.numel() > len(first)))}]"
