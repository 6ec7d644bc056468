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


def load(call: argparse.Namespace, terminal: Terminal, **given: Any) -> tuple["fxhlo.Program", "Sample | None"]:
    """`--size` fixes named sizes. The sample is given if it still applies."""
    for flag in ("dynamic", "dtype", *options.IMPORT_FLAGS):
        if getattr(call, flag):
            raise UsageError(f"{call.model} is already imported, so --{flag} cannot change it")
    with terminal.progress(f"Loading {call.model}"):
        import fxhlo
        from fxhlo.archive import folder
        from fxhlo.options import Options
        from fxhlo.runtime import Runtime

        try:
            saved = folder.read(Path(call.model))
            chosen = fxhlo.backends.chosen_by(Options(**options.from_call(call) | given))
            program = fxhlo.Program(Runtime(saved.modules[0], chosen))
            if sizes := {str(name): size for given in call.size for name, size in given.items()}:
                return program.specialize(**sizes), None
        except (fxhlo.ArchiveError, fxhlo.InputError) as error:
            raise UsageError(str(error)) from error
    return program, saved.sample
