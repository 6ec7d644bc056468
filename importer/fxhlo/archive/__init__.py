"""Saved programs. docs/saved-programs.md describes the folder."""

from collections.abc import Sequence
from pathlib import Path

from fxhlo.archive import folder as native
from fxhlo.archive import replacing, torch_xla
from fxhlo.archive.folder import Saved, read
from fxhlo.archive.samples import Sample
from fxhlo.lowering import Lowered

__all__ = ["Saved", "check_format", "read", "save", "write"]


def check_format(format: str, has_sample: bool) -> None:
    if format not in ("fxhlo", "torch-xla"):
        raise ValueError(f'format must be "fxhlo" or "torch-xla", not {format!r}')
    if has_sample and format == "torch-xla":
        raise ValueError("the torch-xla format has no place for a sample")


def save(
    folder: Path, modules: Lowered | Sequence[Lowered], sample: Sample | None, format: str, target_version: str | None
) -> None:
    """One program. Its modules share their weights by name."""
    modules = [modules] if isinstance(modules, Lowered) else modules
    if format == "fxhlo":
        write(folder, Saved({None: modules}, sample), target_version)
        return
    if len(modules) != 1:
        raise ValueError(f"the torch-xla format holds one module, and this program has {len(modules)}")
    with replacing.drafting(folder) as draft:
        torch_xla.write(draft, modules[0], target_version)


def write(folder: Path, saved: Saved, target_version: str | None) -> None:
    with replacing.drafting(folder) as draft:
        native.write(draft, saved, target_version)
