"""The format "stablehlo" for `transformers.exporters`. To import this module is to register it."""

import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from transformers import exporters

from fxhlo import api, backends
from fxhlo.options import Options
from fxhlo.program import Program
from fxhlo.signature.structure import output_leaves

__all__ = ["StableHLOConfig", "StableHLOExporter", "StableHLORunner"]

FORMAT = "stablehlo"


@dataclass
class StableHLOConfig(exporters.DynamoConfig):
    export_format: str = FORMAT
    options: dict[str, Any] = field(default_factory=dict)  # those of `fxhlo.export`


class StableHLOExporter(exporters.DynamoExporter):
    """Each component is a `fxhlo.Program`. Its file is a saved folder, as a ZIP archive."""

    export_format, config_class, program_suffix = FORMAT, StableHLOConfig, ".stablehlo.zip"
    requires_trust_remote_code = False

    def export_program(self, model: Any, sample_inputs: Any, config: StableHLOConfig) -> tuple[Program, Any]:
        exported, metadata = super().export_program(model, sample_inputs, config)
        return api.import_program(exported, **config.options), metadata

    @classmethod
    def save_program(cls, program: Program, path: str | Path) -> None:
        with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(path, "w") as packed:
            program.save(folder := Path(scratch, "saved"))
            for file in sorted(folder.rglob("*")):
                packed.write(file, file.relative_to(folder))

    @classmethod
    def load_program(cls, path: str | Path) -> Program:
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as packed:
            packed.extractall(folder)
            return api.load(folder)


class StableHLORunner(exporters.ModelRunner):
    def __init__(self, program: Program, metadata: Any, device: torch.device) -> None:
        super().__init__(metadata)
        self.program, self._device = program, device

    @property
    def device(self) -> torch.device:
        return self._device

    @classmethod
    def from_program(cls, program: Program, metadata: Any, device: Any = None) -> Self:
        if device is not None:
            chosen = backends.chosen_by(Options(device=str(device)))
            program = Program(program._runtime.derived(backend=chosen))
        return cls(program, metadata, torch.device(device or "cpu"))

    def __call__(self, share_inputs: bool = True, share_outputs: bool = False, **kwargs: Any) -> Any:
        """A loaded program knows the nesting of a cache, and `transformers` knows its class."""
        return self.out_spec.unflatten(output_leaves(self.program(**self.metadata.in_constants | kwargs)))


exporters.register_backend(StableHLOExporter, StableHLORunner)
