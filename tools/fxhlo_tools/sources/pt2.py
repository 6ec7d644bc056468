"""A `.pt2` file, as `torch.export.save` writes it."""

import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath

import torch
from torch.export import ExportedProgram

from fxhlo import capture
from fxhlo.adapters import pt2
from fxhlo.capture import graphs
from fxhlo_maps.hlo.sizes import as_linear
from fxhlo_tools.errors import CommandError, UsageError, first_line
from fxhlo_tools.flags import Place
from fxhlo_tools.model import Axis, Model, default_name
from fxhlo_tools.sources import FORMS


def load(path: Path, name: str | None = None) -> Model:
    name = _chosen(path, name, _model_names(path))
    try:
        with path.open("rb") as file:
            program = pt2.load_model(file, name)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if op := re.search(r"failed to resolve (\S+) to an operator", str(cause)):
            raise CommandError(
                f"{path} uses {op[1]}, which is not defined here; "
                "import the op and return torch.export.load(...) from a file.py:function"
            ) from error
        raise UsageError(f"{path}: torch {torch.__version__} cannot load it: {first_line(cause)}") from error
    return from_program(program)


def _chosen(path: Path, name: str | None, names: list[str]) -> str:
    if not names:
        raise UsageError(f"{path} holds no exported program, as when AOTInductor wrote it; use torch.export.save")
    name = name or (names[0] if len(names) == 1 else "model")
    if name not in names:
        raise UsageError(f"{path} holds {', '.join(names)}; name one, as in {path}:{names[0]}")
    return name


def from_program(program: ExportedProgram) -> Model:
    """The program with the example inputs that it keeps, and its dynamic axes."""
    if program.example_inputs is None:
        return Model(program, (), has_example=False)
    args, kwargs = program.example_inputs
    model = Model(program, tuple(args), dict(kwargs))
    captured = capture.from_exported(program)
    linear = {
        Place(source.name, index): size
        for source in captured.sources
        if source.is_input and isinstance(source.example, torch.Tensor)
        for index, size in enumerate(map(as_linear, graphs.type_of(source.example).shape))
        if size
    }
    names = dict(captured.facts.names)
    for place in sorted(linear, key=lambda place: linear[place][1:] != (1, 0)):  # a plain size lends its name first
        names.setdefault(linear[place].symbol, default_name(place))
    axes = {place: Axis(names[size.symbol], size.scale, size.offset) for place, size in linear.items()}
    return replace(model, axes=axes, dynamic=frozenset(axis.name for axis in axes.values()))


def _check_members(path: Path, archive: zipfile.ZipFile) -> None:
    """torch reads damaged weights without a word. A checksum of 0 means that the writer computed none."""
    if any(member.CRC for member in archive.infolist()):
        try:
            damaged = archive.testzip()
        except (zlib.error, EOFError) as error:
            raise UsageError(f"{path} is damaged: {first_line(error)}") from None
        if damaged:
            raise UsageError(f"{path} is damaged: {damaged!r} does not match its checksum")


def _model_names(path: Path) -> list[str]:
    """Raises with what is wrong, if the file is not one to load."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {PurePosixPath(name).name for name in archive.namelist()}
            if names & {"archive_format", "serialized_exported_program.json"}:
                _check_members(path, archive)
                return pt2.model_names(archive)
    except zipfile.BadZipFile:
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                raise UsageError(f"{path} is truncated or damaged: its zip directory cannot be read") from None
        raise UsageError(f"{path} was not written by torch.export.save; a model is {FORMS}") from None
    if "constants.pkl" in names:
        raise UsageError(f"{path} holds TorchScript; export the model with torch.export and torch.export.save")
    if "data.pkl" in names:
        raise UsageError(f"{path} was written by torch.save and holds no graph; use torch.export.save")
    raise UsageError(f"{path} is a zip file, but not one written by torch.export.save")
