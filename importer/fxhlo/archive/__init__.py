"""Saved programs. docs/saved-programs.md describes the folder."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fxhlo.archive import folder as native
from fxhlo.archive import replacing, samples, torch_xla
from fxhlo.checking import sample_verdict
from fxhlo.options import Options
from fxhlo.program import Program

__all__ = ["load", "save"]


def load(folder: str | os.PathLike[str], *, device: Any = None, cache: str | os.PathLike[str] | None = None) -> Program:
    """Open what `Program.save` wrote. This needs none of the model's code, and runs none from the folder.

    `device` and `cache` are as for `export`.
    """
    return Program(native.read(Path(folder)).lowered, Options(device=device, cache=cache).placement)


def save(
    program: Program,
    folder: str | os.PathLike[str],
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    expected: Any,
    format: str,
    target_version: str | None,
) -> None:
    has_sample = args is not None or kwargs is not None
    if format not in ("fxhlo", "torch-xla"):
        raise ValueError(f'format must be "fxhlo" or "torch-xla", not {format!r}')
    if expected is not None and not has_sample:
        raise ValueError("expected outputs need the arguments that they are for")
    if has_sample and format == "torch-xla":
        raise ValueError("the torch-xla format has no place for a sample")
    lowered = program._snapshot()
    with replacing.drafting(Path(folder)) as draft:
        if format == "torch-xla":
            torch_xla.write(draft, lowered, target_version)
        else:
            sample = _sample(program, args, kwargs, expected) if has_sample else None
            native.write(draft, lowered, sample, target_version)


def _sample(program: Program, args: Any, kwargs: Any, expected: Any) -> samples.Sample:
    if isinstance(expected, samples.Sample):  # of an earlier save
        return expected
    sample = samples.make(program.with_weights({}), args, kwargs, expected)
    return sample._replace(evidence=sample_verdict.gather(program, sample, is_eagers=expected is not None))
