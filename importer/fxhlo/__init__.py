"""Import PyTorch programs to pure StableHLO, run them on XLA, and check the numbers."""

from fxhlo import backends, hlo, testing
from fxhlo.api import export, import_graph, import_program
from fxhlo.archive import load
from fxhlo.checking import Report, check
from fxhlo.marks import StableHLOCompositeBuilder
from fxhlo.options import rule
from fxhlo.program import Program
from fxhlo.training import export_gradients, export_training_step
from fxhlo_maps.errors import ArchiveError, Error, InputError, UnsupportedError
from fxhlo_maps.targets import Target

__all__ = [
    "ArchiveError",
    "Error",
    "InputError",
    "Program",
    "Report",
    "StableHLOCompositeBuilder",
    "Target",
    "UnsupportedError",
    "backends",
    "check",
    "export",
    "export_gradients",
    "export_training_step",
    "hlo",
    "import_graph",
    "import_program",
    "load",
    "rule",
    "testing",
]
