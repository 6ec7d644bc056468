"""Saved programs. docs/saved-programs.md describes the folder."""

from pathlib import Path

from fxhlo.archive import folder as native
from fxhlo.archive import replacing, torch_xla
from fxhlo.archive.folder import read
from fxhlo.archive.samples import Sample
from fxhlo.lowering import Lowered

__all__ = ["check_format", "read", "save"]


def check_format(format: str, has_sample: bool) -> None:
    if format not in ("fxhlo", "torch-xla"):
        raise ValueError(f'format must be "fxhlo" or "torch-xla", not {format!r}')
    if has_sample and format == "torch-xla":
        raise ValueError("the torch-xla format has no place for a sample")


def save(folder: Path, lowered: Lowered, sample: Sample | None, format: str, target_version: str | None) -> None:
    with replacing.drafting(folder) as draft:
        if format == "torch-xla":
            torch_xla.write(draft, lowered, target_version)
        else:
            native.write(draft, lowered, sample, target_version)
