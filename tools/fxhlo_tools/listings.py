"""The modules that a name stands for, be it a model, a saved folder or a file of MLIR."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxhlo_tools import options, sources
from fxhlo_tools.errors import UsageError
from fxhlo_tools.sources import generation, saved
from fxhlo_tools.terminal import Terminal

if TYPE_CHECKING:
    from fxhlo.inspecting.listing import Listing
    from fxhlo.lowering import Lowered

_SUFFIXES = (".mlir", ".mlirbc")


def calls_for(call: argparse.Namespace, names: Sequence[str], ignored: Sequence[str] = ()) -> list[argparse.Namespace]:
    """One for each name. The flags apply to those that are not imported yet."""
    calls = [argparse.Namespace(**vars(call) | {"model": name}) for name in names]
    flags = [flag for flag in options.given_for_a_model(call) if flag not in ("--entry", *ignored)]
    if flags and all(map(is_imported, calls)):
        raise UsageError(f"{names[0]} is already imported, so {flags[0]} cannot change it")
    return calls


def is_imported(call: argparse.Namespace) -> bool:
    return call.model.lower().endswith(_SUFFIXES) or saved.is_named(call)


def load(call: argparse.Namespace, terminal: Terminal, may_miss_ops: bool = False) -> dict[str, "Listing"]:
    """By entry point and number, where there are several."""
    with terminal.progress("Loading torch"):
        import fxhlo
        from fxhlo.inspecting.listing import Listing, sites_in
        from fxhlo.options import Options
        from fxhlo.transforms.legalizing import MissingOpsError
    if saved.is_named(call):
        with terminal.progress(f"Loading {call.model}"):
            try:
                entry_points = fxhlo.archive.read(Path(call.model)).entry_points
            except fxhlo.ArchiveError as error:
                raise UsageError(str(error)) from error
        if call.entry and call.entry not in entry_points:
            raise UsageError(f"{call.model} has no entry point {call.entry}")
        return dict(_named({None: entry_points[call.entry]} if call.entry else entry_points))
    if is_imported(call):
        return {"": Listing(_parsed(Path(call.model)))}
    model = None if generation.is_wanted(call) and not call.entry else sources.load(call, terminal)
    try:
        if model is None:
            return dict(_named(generation.export(call, terminal)._saved().entry_points))
        with terminal.tracing(f"Importing {call.model}"):
            variants = model.program(**options.from_call(call)).variants
            return dict(_named({None: [each._runtime.lowered for each in variants]}))
    except MissingOpsError as error:
        if not may_miss_ops:
            raise
        settings = Options(**options.from_call(call))
        with terminal.tracing(f"Finding the sources of {call.model}"):
            sites = sites_in(model.captured(settings), settings) if model else {}
        return {"": Listing(error.module, sites, error.ops)}


def _named(entry_points: Mapping[str | None, Sequence["Lowered"]]) -> Iterator[tuple[str, "Listing"]]:
    from fxhlo.inspecting.listing import Listing

    for name, modules in entry_points.items():
        for number, lowered in enumerate(modules):
            yield "/".join(filter(None, (name, str(number) * (len(modules) > 1)))), Listing.of(lowered)


def _parsed(path: Path) -> Any:
    from fxhlo.transforms import modules, serializing

    try:
        data = path.read_bytes()
        module = serializing.from_portable(data) if b"StableHLO_v" in data[:32] else modules.parse(data)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except (ValueError, modules.MLIRError) as error:
        cause = " ".join(str(error).splitlines()[:2])[:300]
        raise UsageError(f"{path} is not a StableHLO module: {cause}") from error
    if not len(module.body.operations):
        raise UsageError(f"{path} holds no function")
    return module
