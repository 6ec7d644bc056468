"""Two views of a program through torch-mlir, which is optional and so is imported late."""

from typing import Any

from torch.export import ExportedProgram

from fxhlo_maps.errors import Error

# Linalg has no unsigned types, and the lowering leaves alone the few ops that have a simpler form.
_TO_LINALG = (
    "builtin.module(func.func(stablehlo-aggressive-simplification),"
    "stablehlo-legalize-to-linalg,stablehlo-convert-to-signless,canonicalize)"
)


def torch_dialect(program: ExportedProgram, *, locations: bool = False) -> str:
    """The program as torch-mlir's own importer reads it. None of our lowering takes part."""
    from torch_mlir import fx

    try:
        # With no decompositions the ops are the ones that our importer is given.
        functional = program.run_decompositions({})
        module = fx.export_and_import(functional, decomposition_table={}, experimental_support_mutation=True)
    except Exception as error:
        raise Error(f"torch-mlir's importer cannot import this program: {_summary(error)}") from error
    return _text(module, locations)


def linalg_dialect(stablehlo: str, *, locations: bool = False) -> str:
    """Our module, lowered to Linalg by torch-mlir. Its MLIR is not jaxlib's, so the module crosses as text."""
    from torch_mlir import ir, passmanager

    with ir.Context():
        try:
            module = ir.Module.parse(stablehlo)
            passmanager.PassManager.parse(_TO_LINALG).run(module.operation)
        except ir.MLIRError as error:
            raise Error(f"torch-mlir cannot lower this module to Linalg: {_summary(error)}") from error
        return _text(module, locations)


def _text(module: Any, locations: bool) -> str:
    return module.operation.get_asm(enable_debug_info=locations)


def _summary(error: Exception) -> str:
    diagnostics = getattr(error, "error_diagnostics", None)
    return str(diagnostics[0].message) if diagnostics else str(error).strip().partition("\n")[0]
