"""Import PyTorch programs to pure StableHLO, run them on XLA, and check the numbers."""

from fxhlo.api import export, import_graph, import_program
from fxhlo.checking import check
from fxhlo.program import Program
from fxhlo_maps.errors import ArchiveError, Error, InputError, UnsupportedError

__all__ = [
    "ArchiveError",
    "Error",
    "InputError",
    "Program",
    "UnsupportedError",
    "check",
    "export",
    "import_graph",
    "import_program",
]
