"""Import PyTorch programs to pure StableHLO, run them on XLA, and check the numbers."""

from fxhlo import backends, hlo, testing
from fxhlo.api import (
    check,
    export,
    export_generator,
    export_gradients,
    export_methods,
    export_training_step,
    import_graph,
    import_program,
    load,
)
from fxhlo.bundle import Bundle
from fxhlo.capture.marks import StableHLOCompositeBuilder
from fxhlo.checking.report import Report
from fxhlo.generation.generator import Generator
from fxhlo.options import rule
from fxhlo.program import Program
from fxhlo_maps.errors import ArchiveError, Error, InputError, UnsupportedError
from fxhlo_maps.targets import Target, read_ops

__all__ = [
    "ArchiveError",
    "Bundle",
    "Error",
    "Generator",
    "InputError",
    "Program",
    "Report",
    "StableHLOCompositeBuilder",
    "Target",
    "UnsupportedError",
    "backends",
    "check",
    "export",
    "export_generator",
    "export_gradients",
    "export_methods",
    "export_training_step",
    "hlo",
    "import_graph",
    "import_program",
    "load",
    "read_ops",
    "rule",
    "testing",
]
