"""How each tool gets from an exported program to a module, and from that to a function of one tensor."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram

Function = Callable[[torch.Tensor], torch.Tensor]


class Contender(NamedTuple):
    package: str
    convert: Callable[[ExportedProgram], Any]
    start: Callable[[Any], Function]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _fxhlo_convert(program: ExportedProgram, **options: Any) -> Any:
    import fxhlo

    imported = fxhlo.import_program(program, **options)
    imported.text()
    return imported


def _torch_mlir_convert(program: ExportedProgram) -> Any:
    """XLA refuses torch-mlir's own form of weights, and its importer misses non-persistent buffers: help with both."""
    from torch_mlir import fx, ir
    from torch_mlir.extras.fx_importer import FxImporterHooks

    class DenseWeights(FxImporterHooks):
        def resolve_literal(self, importer: Any, literal: Any, info: Any = None) -> Any:
            if not isinstance(literal, torch.Tensor) or literal.dtype == torch.bool:
                return None
            values = ir.DenseElementsAttr.get(literal.detach().contiguous().numpy(), signless=False)
            kind = importer._cc.tensor_to_vtensor_type(literal)
            return ir.Operation.create("torch.vtensor.literal", [kind], attributes={"value": values}).result

    table = fx.get_decomposition_table()
    program = program.run_decompositions(table)
    for name in program.graph_signature.non_persistent_buffers:
        program.state_dict[name] = program.constants[name]
    return fx.export_and_import(program, output_type="stablehlo", hooks=DenseWeights(), decomposition_table={})


def _torch_mlir_start(module: Any) -> Function:
    import io

    import jax
    from jax.extend import backend

    module.operation.write_bytecode(code := io.BytesIO())
    client = backend.get_backend()
    executable = client.compile_and_load(code.getvalue(), client.local_devices()[:1], backend.get_compile_options(1, 1))

    def run(x: torch.Tensor) -> torch.Tensor:
        with jax.enable_x64(True):
            return torch.from_dlpack(executable.execute([jax.device_put(x.numpy())])[0])

    return run


def _torchax_convert(program: ExportedProgram) -> Any:
    from torchax import export

    return export.exported_program_to_stablehlo(program)


def _torchax_start(converted: Any) -> Function:
    import jax

    weights, module = converted
    call, dtype = jax.jit(module.call), module.in_avals[-1].dtype
    return lambda x: torch.from_dlpack(call(weights, ([np.asarray(x, dtype)],))[0])


IMPORTERS = {
    "fxhlo": Contender("fxhlo", _fxhlo_convert, lambda program: program),
    "torch-mlir": Contender("torch_mlir", _torch_mlir_convert, _torch_mlir_start),
    "torchax": Contender("torchax", _torchax_convert, _torchax_start),
}
PEERS = ("torch-mlir", "torchax")
# These run the model itself.
BASELINES: dict[str, Callable[[torch.nn.Module], Function]] = {
    "eager": lambda model: model,
    "torch.compile": torch.compile,
}
