"""A folder that `fxhlo export` or `Program.save` wrote."""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxhlo_tools import options
from fxhlo_tools.errors import UsageError
from fxhlo_tools.terminal import Terminal

if TYPE_CHECKING:
    import fxhlo
    from fxhlo.archive.samples import Sample


def is_named(call: argparse.Namespace) -> bool:
    """A folder that has lost its manifest counts too, so that the error says what is missing."""
    path = Path(call.model)
    try:
        if not path.exists() and any(path.parent.glob(".*.fxhlo-previous")):
            from fxhlo.archive.replacing import located

            path = located(path)
        return any((path / name).is_file() for name in ("manifest.json", "module.mlirbc"))
    except (OSError, ValueError):
        return False


def refuse_overwriting(output: Path) -> None:
    """A saved program whose files have changed no longer loads."""
    for path in (output, output.resolve()):  # its files may be links, and so may the name that leads to one
        if not (path.is_file() and path.with_name("manifest.json").is_file()):
            continue
        import fxhlo
        from fxhlo.archive import manifest

        with contextlib.suppress(fxhlo.ArchiveError, OSError):  # it is some other manifest
            if path.name in (manifest.NAME, *manifest.peek(path.parent)["files"]):
                raise UsageError(f"cannot write {output}: it is part of a saved program")


def read(call: argparse.Namespace, terminal: Terminal, **given: Any) -> tuple[Any, "Sample | None"]:
    """The program, bundle or generator, and its sample."""
    for flag in ("dynamic", "dtype", "max_length", *options.IMPORT_FLAGS):
        if getattr(call, flag, None):
            raise UsageError(f"{call.model} is already imported, so --{flag.replace('_', '-')} cannot change it")
    with terminal.progress(f"Loading {call.model}"):
        import fxhlo
        from fxhlo import api, archive
        from fxhlo.options import Options

        try:
            saved = archive.read(Path(call.model))
            found = api.opened(saved, fxhlo.backends.chosen_by(Options(**options.from_call(call) | given)))
        except (fxhlo.ArchiveError, fxhlo.InputError) as error:
            raise UsageError(str(error)) from error
    if getattr(call, "task", None) == "generate" and not isinstance(found, fxhlo.Generator):
        raise UsageError(f"{call.model} is already imported, so --task cannot change it")
    return found, saved.sample


def load(call: argparse.Namespace, terminal: Terminal, **given: Any) -> tuple["fxhlo.Program", "Sample | None"]:
    return program_in(*read(call, terminal, **given), call, terminal)


def program_in(
    found: Any, sample: "Sample | None", call: argparse.Namespace, terminal: Terminal
) -> tuple["fxhlo.Program", "Sample | None"]:
    """With `--entry`, `--size` and `--bound` applied. The sample is given if it still applies."""
    import fxhlo

    program = found
    if isinstance(found, fxhlo.Bundle):
        program = found[chosen_entry(call, list(found), terminal)]
    elif call.entry:
        raise UsageError(f"{call.model} holds one program, so --entry does not apply")
    try:
        if sizes := {str(name): size for given in call.size for name, size in given.items()}:
            program = program.specialize(**sizes)
        if call.bound is not None:
            program = program.bounded(**call.bound)
    except fxhlo.InputError as error:
        raise UsageError(str(error)) from error
    return program, None if sizes else sample


def chosen_entry(call: argparse.Namespace, names: list[str], terminal: Terminal) -> str:
    if call.entry in names:
        return call.entry
    if call.entry is None and ("decode" in names or len(names) == 1):
        name = "decode" if "decode" in names else names[0]
        terminal.note(f"This is {name}. --entry chooses among {', '.join(names)}.")
        return name
    raise UsageError(f"{call.model} has the entry points {', '.join(names)}; choose one with --entry")
