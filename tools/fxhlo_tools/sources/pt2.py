"""A `.pt2` file, as `torch.export.save` writes it."""

import zipfile
from dataclasses import replace
from pathlib import Path, PurePosixPath

import torch
from torch.export import ExportedProgram

from fxhlo_tools.errors import UsageError, first_line
from fxhlo_tools.flags import Place
from fxhlo_tools.model import Axis, Model
from fxhlo_tools.sources import FORMS


def load(path: Path) -> Model:
    _check_archive(path)
    try:
        with path.open("rb") as file:  # given a name, torch insists on the suffix
            program = torch.export.load(file)
    except Exception as error:
        raise UsageError(f"{path}: torch {torch.__version__} cannot load it: {first_line(error)}") from error
    return from_program(program)


def from_program(program: ExportedProgram) -> Model:
    """The program with the example inputs that it keeps, and its dynamic axes under torch's names for them."""
    if program.example_inputs is None:
        return Model(program, (), has_example=False)
    args, kwargs = program.example_inputs
    model = Model(program, tuple(args), dict(kwargs))
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    values = [node.meta.get("val") for node, spec in zip(placeholders, specs) if spec.kind.name == "USER_INPUT"]
    axes = {}
    for name, value in zip(model.leaves(), values):
        for index, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt) and len(symbols := size.node.expr.free_symbols) == 1:
                (symbol,) = symbols
                offset, next_size = (int(size.node.expr.subs(symbol, n)) for n in (0, 1))
                if next_size > offset:
                    axes[Place(name, index)] = Axis(symbol.name, next_size - offset, offset)
    return replace(model, axes=axes, dynamic=frozenset(axis.name for axis in axes.values()))


def _check_archive(path: Path) -> None:
    """Name what is wrong with the file. torch's loader gives one message for every cause."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {PurePosixPath(name).name for name in archive.namelist()}
            if names & {"archive_format", "serialized_exported_program.json"}:
                return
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
