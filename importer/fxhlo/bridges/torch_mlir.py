"""Two views of a program through torch-mlir, which is optional and so is imported late."""

import subprocess
import sys

from torch.export import ExportedProgram

from fxhlo_maps.errors import Error


def torch_dialect(program: ExportedProgram, *, locations: bool = False) -> str:
    """The program as torch-mlir's own importer reads it. None of our lowering takes part."""
    from torch_mlir import fx

    try:
        # With no decompositions the ops are the ones that our importer is given, and in a stateless graph the weights
        # are arguments, as in our module. Otherwise they would be printed: a gigabyte for GPT-2.
        module = fx.stateless_fx_import(program.run_decompositions({}).graph_module)
    except Exception as error:
        raise Error(f"torch-mlir's importer cannot import this program: {_first_line(error)}") from error
    return module.operation.get_asm(enable_debug_info=locations)


def linalg_dialect(stablehlo: str, *, locations: bool = False) -> str:
    """Our module, lowered to Linalg by torch-mlir. The few ops that it has no lowering for stay as they are."""
    # Only the command-line tool has the StableHLO dialect; torch-mlir's Python bindings do not.
    command = [sys.executable, "-P", "-m", "torch_mlir.tools.opt", "--stablehlo-legalize-to-linalg", "--canonicalize"]
    command += ["--mlir-print-debuginfo"] if locations else []
    result = subprocess.run(command, input=stablehlo, capture_output=True, encoding="utf-8")
    if result.returncode:
        raise Error(f"torch-mlir cannot lower this module to Linalg: {_first_line(result.stderr)}")
    return result.stdout.rstrip() + "\n"


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]
