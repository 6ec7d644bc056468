"""Where a model comes from: one module for each way to name one. They load torch, so they are imported late."""

import argparse
import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING

from fxhlo_tools import extras, flags, options
from fxhlo_tools.errors import UsageError
from fxhlo_tools.sources import generation, hub_location, saved
from fxhlo_tools.terminal import Terminal

if TYPE_CHECKING:
    from fxhlo_tools.model import Model

FORMS = "a .pt2 file, a saved folder, file.py:function, hf:NAME or timm:NAME"


def add_arguments(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    group = parser.add_argument_group("the model")
    group.add_argument(
        "model",
        metavar="MODEL",
        nargs="?" if optional else None,
        help="a .pt2 file from torch.export.save, or file.pt2:name if it holds several; a folder from fxhlo export; "
        "file.py:function, which returns a module and its example inputs; "
        "hf:NAME[/SUBFOLDER][@REVISION], a model of transformers or diffusers on the Hugging Face Hub or in a folder; "
        "or timm:NAME",
    )
    group.add_argument(
        "--dynamic",
        metavar="AXES",
        type=flags.axes,
        action="extend",
        default=[],
        help="axes whose size may vary: batch,length names the leading axes of the inputs, x:0=batch names one",
    )
    group.add_argument(
        "--size",
        metavar="SIZES",
        type=flags.sizes,
        action="append",
        default=[],
        help="change the example's sizes, such as batch=4,length=128 or x:0=4",
    )
    group.add_argument(
        "--bound",
        metavar="BOUNDS",
        type=flags.bounds,
        nargs="?",
        const={},
        help="make one static module for every size up to these, such as batch=8,length=512; "
        "length=128/512 makes one for each; alone, it takes the bounds from the ranges and the data",
    )
    group.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32", "float64"],
        help="cast the weights and the floating-point inputs (default: as they are)",
    )
    generation.add_arguments(parser)


def load(call: argparse.Namespace, terminal: Terminal) -> "Model":
    """The model that the call names, with `--dtype`, `--dynamic`, `--size` and `--module` applied."""
    if saved.is_named(call):
        raise UsageError(f"{call.model} is a saved program, which holds no PyTorch model; dump, export and run take it")
    options.target(call)  # first, since its file may define ops that the model holds
    options.op_set(call)  # so that a wrong file is refused before the long work
    if generation.is_wanted(call):
        return generation.entry_point(call, terminal)
    model = dataclasses.replace(_open(call, terminal), bounds=call.bound)
    if call.dynamic:
        if model.dynamic_shapes is not None:
            raise UsageError(f"{call.model} returns its own dynamic shapes, so leave out --dynamic")
        model = model.with_dynamic(call.dynamic)
    for sizes in call.size:
        model = model.with_sizes(sizes)
    model = model.with_dynamic_shapes() if call.dynamic else model
    if call.module is None:
        return model
    from fxhlo.options import Options

    with terminal.tracing(f"Finding the inputs of {call.module}"):
        return model.layer(call.module, Options(**options.from_call(call)))


def _open(call: argparse.Namespace, terminal: Terminal) -> "Model":
    if call.model.startswith("hf:"):
        return _from_hub(call.model.removeprefix("hf:"), call.dtype, terminal)
    if call.model.startswith("timm:"):
        extras.require("timm", extra="timm", needed_by=call.model)
        with terminal.progress("Loading torch and timm"):
            from fxhlo_tools.sources import timm_models
        return timm_models.load(call.model.removeprefix("timm:"), call.dtype, terminal)

    if match := re.fullmatch(r"(.+\.py)(?::(\w*))?", call.model, re.DOTALL | re.IGNORECASE):
        path = _existing_file(match[1])
        if not match[2]:
            raise UsageError(f"{path}: name the function that returns the model, as in {path}:build")
        with terminal.progress(f"Loading {call.model}"):
            from fxhlo_tools.sources import python_file

            model = python_file.load(path, match[2], call.dtype, call.files_run)
    else:
        match = re.fullmatch(r"(.+\.pt2):([^/]+)", call.model, re.DOTALL | re.IGNORECASE)
        path = _existing_file(match[1] if match else call.model)
        with terminal.progress(f"Loading {call.model}"):
            from fxhlo_tools.sources import pt2

            model = pt2.load(path, match[2] if match else None)

    from torch.export import ExportedProgram

    if isinstance(model.module, ExportedProgram):
        for flag in ("dynamic", "size", "dtype"):
            if getattr(call, flag):
                raise UsageError(f"{call.model} is already exported, so --{flag} cannot change it")
    return model


def _from_hub(name: str, dtype: str | None, terminal: Terminal) -> "Model":
    location, config = hub_location.located(name)
    if "_class_name" in config:
        extras.require("diffusers", extra="diffusers", needed_by=f"hf:{name}")
        with terminal.progress("Loading torch and diffusers"):
            from fxhlo_tools.sources import diffusion
        return diffusion.load(name, location, config, dtype, terminal)
    extras.require("transformers", extra="transformers", needed_by=f"hf:{name}")
    with terminal.progress("Loading torch and transformers"):
        from fxhlo_tools.sources import hub
    return hub.load(name, location, dtype, terminal)


def _existing_file(name: str) -> Path:
    path = Path(name)
    try:
        if path.is_dir():
            if (path / "config.json").is_file():
                raise UsageError(f"{name} is a folder; if it holds a Hugging Face model, name it as hf:{name}")
            raise UsageError(f"{name} is a folder; a model is {FORMS}")
        with path.open("rb") as file:
            if not file.read(1):
                raise UsageError(f"{name} is empty")
    except FileNotFoundError:
        hint = "" if path.suffix.lower() in (".py", ".pt2") else f"; a model is {FORMS}"
        raise UsageError(f"{name}: no such file{hint}") from None
    except OSError as error:
        raise UsageError(f"{name}: {error.strerror}") from None
    return path
