"""`fxhlo export`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxhlo_tools import options, sources
from fxhlo_tools.errors import SUCCESS, UsageError
from fxhlo_tools.sources import generation, saved
from fxhlo_tools.terminal import Terminal

if TYPE_CHECKING:
    import fxhlo
    from fxhlo_tools.model import Model

SUMMARY = "save a model's StableHLO and weights to a folder"
EXAMPLES = """\
examples:
  fxhlo export model.pt2 -o saved
  fxhlo export hf:openai-community/gpt2 --dynamic batch,length --sample -o gpt2
  fxhlo export gpt2 --size batch=1,length=128 --target-version 1.0.0 -o gpt2-static
  fxhlo export hf:openai-community/gpt2 --task generate --max-length 512 -o gpt2-generator
  fxhlo export net.py:build --format torch-xla -o for-torch-xla"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser)
    options.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", type=Path, required=True, help="a new or empty folder, or an earlier save"
    )
    parser.add_argument(
        "--format", choices=["fxhlo", "torch-xla"], default="fxhlo", help="torch-xla: what torch_xla's loader reads"
    )
    parser.add_argument("--target-version", metavar="X.Y.Z", help="write bytecode for this older StableHLO")
    parser.add_argument("--sample", action="store_true", help="also save the example inputs and eager's outputs")


def run(call: argparse.Namespace, terminal: Terminal) -> int:
    if call.sample and (call.format != "fxhlo" or saved.is_named(call)):
        raise UsageError("--sample needs a PyTorch model, and the fxhlo format")
    with terminal.progress("Loading torch"):
        import fxhlo
        from fxhlo.archive.replacing import check_destination
        from fxhlo.transforms import serializing
    try:
        check_destination(call.output)
        if call.target_version is not None:
            serializing.check_version(call.target_version)
    except (fxhlo.ArchiveError, ValueError) as error:
        raise UsageError(str(error)) from error

    sample: dict[str, Any] = {}
    found, kept = saved.read(call, terminal) if saved.is_named(call) else (None, None)
    if not call.entry and (isinstance(found, fxhlo.Bundle) or (found is None and generation.is_wanted(call))):
        return _save_bundle(found, call, terminal)
    if isinstance(found, fxhlo.Bundle) and call.output.resolve() == Path(call.model).resolve():
        raise UsageError(f"cannot save one entry point over {call.model}, which would lose the others")
    if found is not None:
        program, kept = saved.program_in(found, kept, call, terminal)
        if kept and call.format == "fxhlo":
            from fxhlo.archive import samples

            sample = {"kwargs": samples.arguments(program.signature, kept.inputs), "expected": kept}
    else:
        model = sources.load(call, terminal)
        if call.sample and not model.has_example:
            raise UsageError(f"{call.model} holds no example inputs to save")
        with terminal.tracing(f"Importing {call.model}"):
            program = model.program(**options.from_call(call))
            if call.sample:
                sample = {"args": model.args, "kwargs": model.kwargs, "expected": _eager_outputs(model, program)}
    with terminal.progress(f"Saving {call.output}"):
        program.save(call.output, **sample, format=call.format, target_version=call.target_version)
    return SUCCESS


def _save_bundle(loaded: "fxhlo.Bundle | None", call: argparse.Namespace, terminal: Terminal) -> int:
    if call.sample or call.format != "fxhlo" or (loaded is not None and (call.size or call.bound is not None)):
        raise UsageError("--sample, --format, --size and --bound apply to one program; choose one with --entry")
    bundle = loaded
    if bundle is None:
        bundle = generation.export(call, terminal)
        if not generation.has_tokenizer(bundle):
            terminal.note(f"{call.model} has no tokenizer, so the folder takes token ids and no text.")
    with terminal.progress(f"Saving {call.output}"):
        bundle.save(call.output, target_version=call.target_version)
    return SUCCESS


def _eager_outputs(model: "Model", program: "fxhlo.Program") -> Any:
    """None for a model that draws random numbers: the module draws others, so its own outputs are saved."""
    from torch.export import ExportedProgram

    from fxhlo.checking import eager

    if program.signature.draws:
        return None
    module = model.module.module() if isinstance(model.module, ExportedProgram) else model.module
    args, kwargs = eager.arguments((model.args, model.kwargs))
    return eager.cloned(module(*args, **kwargs))
