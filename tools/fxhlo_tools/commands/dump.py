"""`fxhlo dump`"""

import argparse
import re
from pathlib import Path
from typing import Any

from fxhlo_tools import extras, options, sources
from fxhlo_tools.errors import SUCCESS, UsageError
from fxhlo_tools.overwriting import check_writable, is_dump
from fxhlo_tools.sources import saved
from fxhlo_tools.terminal import MLIR, Terminal, write_file

SUMMARY = "print a model as StableHLO"
EXAMPLES = """\
examples:
  fxhlo dump model.pt2 -o model.mlir
  fxhlo dump net.py:build --dynamic x:0=batch --locations
  fxhlo dump hf:openai-community/gpt2 --size batch=1,length=128
  fxhlo dump net.py:build --target tiled --weights constants --elide
  fxhlo dump net.py:build --dialect linalg"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser)
    options.add_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="write to FILE, not to standard output")
    parser.add_argument("--locations", action="store_true", help="give each op its module path and source line")
    parser.add_argument("--elide", action="store_true", help="leave out the values of large constants")
    parser.add_argument(
        "--dialect",
        choices=["stablehlo", "torch", "linalg"],
        default="stablehlo",
        help="torch: the program as torch-mlir's own importer sees it; linalg: our StableHLO lowered by torch-mlir",
    )


def run(call: argparse.Namespace, terminal: Terminal) -> int:
    to_file = call.output not in (None, Path("-"))
    if to_file:
        check_writable(call.output, call.model, is_dump)
    if call.dialect != "stablehlo":
        extras.require("torch_mlir", extra="torch-mlir", needed_by=f"--dialect {call.dialect}")
    if call.elide and call.dialect != "stablehlo":
        raise UsageError("--elide applies to the stablehlo dialect only")
    program: Any = saved.load(call, terminal)[0] if saved.is_named(call) and call.dialect != "torch" else None
    model = None if program else sources.load(call, terminal)
    with terminal.tracing(f"Importing {call.model}"):
        from fxhlo.bridges import torch_mlir

        if model and call.dialect == "torch":
            text = torch_mlir.torch_dialect(model.exported(), locations=call.locations)
        else:
            program = model.program(**options.from_call(call)) if model else program
            text = program.text(locations=call.locations, elide=call.elide)
        if call.dialect == "linalg":
            text = torch_mlir.linalg_dialect(text, locations=call.locations)
    if call.dialect == "linalg" and (left := sorted(set(re.findall(r"\bstablehlo\.\w+(?=[ (\"])", text)))):
        terminal.note(f"torch-mlir has no Linalg for {', '.join(left)}, which stay as they are.")
    if to_file:
        write_file(call.output, text)
    else:
        terminal.print(text, MLIR)
    return SUCCESS
