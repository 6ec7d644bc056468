"""The ways in."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxhlo import archive, backends, capture, submodules
from fxhlo.archive.folder import is_entry_name
from fxhlo.backends.protocol import Backend
from fxhlo.bundle import Bundle
from fxhlo.checking import checker
from fxhlo.checking.report import Report
from fxhlo.entry_points import Method, import_methods, method_of
from fxhlo.generation.generator import Generator
from fxhlo.generation.layout import CHUNK
from fxhlo.options import Options
from fxhlo.pipeline import import_captured
from fxhlo.program import Program, TrainingStep
from fxhlo.retracing import Changes, Traces
from fxhlo.runtime import Runtime, variants
from fxhlo.signature.structure import as_call
from fxhlo.strategies import capture_graph, capture_model
from fxhlo.training.algorithms import algorithm_for
from fxhlo.training.joint import capture_one_training_path, capture_training
from fxhlo.training.optimizers import TracedOptimizer


def export(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    module: str | None = None,
    **options: Any,
) -> Program:
    """Capture a module or a function, then import it.

    `dynamic_shapes` is torch's, and also takes a plain name for an axis, as in `{0: "batch"}`. With `module`, a path
    such as "encoder.layer.0", only that submodule is imported, for the inputs that it gets in this call of the model.
    """
    settings = Options(**options)
    model, args, kwargs, dynamic_shapes = submodules.cut(model, args, kwargs, dynamic_shapes, module, settings)
    runtime = import_captured(capture_model(model, args, kwargs, dynamic_shapes, settings), settings)
    return Program(runtime, Traces(runtime, model, (args, kwargs), dynamic_shapes, settings))


def import_program(exported_program: ExportedProgram, **options: Any) -> Program:
    """Import a program from `torch.export.export` or `torch.export.load`. It is left as it was."""
    if not isinstance(exported_program, ExportedProgram):
        raise TypeError(f"expected an ExportedProgram, not a {type(exported_program).__name__}; see fxhlo.export")
    return Program(import_captured(capture.from_exported(exported_program), Options(**options)))


def import_graph(graph_module: GraphModule, example_args: Sequence[Any], **options: Any) -> Program:
    """Import a graph from `make_fx`, Dynamo or `symbolic_trace`. Axes that it holds as symbols stay dynamic."""
    if not isinstance(graph_module, GraphModule):
        raise TypeError(f"expected a GraphModule, not a {type(graph_module).__name__}; see fxhlo.export")
    settings = Options(**options)
    return Program(import_captured(capture_graph(graph_module, example_args, settings), settings))


def export_methods(
    model: torch.nn.Module,
    methods: Mapping[str, Sequence[Any]],
    kwargs: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    dynamic_shapes: Mapping[str, Any] | None = None,
    **options: Any,
) -> Bundle:
    """Import several methods of a model, or submodules of it, as programs over one set of weights and state.

    `methods` has each one's example arguments by its name. `kwargs` and `dynamic_shapes` go by the same names.
    """
    if not (isinstance(methods, Mapping) and methods and all(map(is_entry_name, methods))):
        raise TypeError('expected example arguments by the names of methods, such as {"encode": (x,)}')
    kwargs, shapes, settings = kwargs or {}, dynamic_shapes or {}, Options(**options)
    for option, given in (("kwargs", kwargs), ("dynamic_shapes", shapes)):
        if not isinstance(given, Mapping) or given.keys() - methods.keys():
            raise ValueError(f"{option} is a dict by the names of the methods, which are {', '.join(methods)}")
    calls = {
        name: Method(method_of(_module(model), name), *as_call(args, kwargs.get(name)), shapes.get(name))
        for name, args in methods.items()
    }
    imported, changes = import_methods(model, calls, settings), Changes()

    def traces(name: str, runtime: Runtime) -> Traces:
        function, *example, dynamic_shapes = calls[name]
        return Traces(runtime, function, example, dynamic_shapes, settings, changes=changes)

    return Bundle({name: [lowered] for name, lowered in imported.items()}, backends.chosen_by(settings), traces)


def export_generator(
    model: Any,
    *,
    batch: int = 1,
    max_length: int = 256,
    chunk: int = CHUNK,
    max_source_length: int | None = None,
    **options: Any,
) -> Generator:
    """Import a `transformers` model as static modules that generate, with the cache as their state.

    A call takes up to `batch` rows, which may grow to `max_length` tokens. A prompt goes in `chunk` tokens at a time.
    An encoder takes up to `max_source_length` tokens, by default `max_length`.
    """
    from fxhlo.generation import exporting  # it imports transformers

    settings = Options(**options)
    sizes = dict(batch=batch, max_length=max_length, chunk=chunk, max_source_length=max_source_length)
    proven, modules = exporting.import_model(model, settings, **sizes)
    description = exporting.description_of(model) | dataclasses.asdict(proven.layout)
    return Generator({name: [each] for name, each in modules.items()}, backends.chosen_by(settings), description, {})


def export_gradients(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Program:
    """Import a model that returns a scalar loss, as a program that gives `(loss, {parameter name: gradient})`.

    A parameter whose `.grad` would stay None has no entry.
    """
    settings = Options(**options)
    runtime = import_captured(capture_training(_module(model), args, kwargs, dynamic_shapes, settings), settings)
    captures = capture_training, capture_one_training_path
    return Program(runtime, Traces(runtime, model, (args, kwargs), dynamic_shapes, settings, captures))


def export_training_step(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> TrainingStep:
    """Import the forward pass, the backward pass and the update as one program, which gives the loss.

    It trains its own copy of the weights, and reads the learning rate from `optimizer` at each call.
    """
    settings = Options(**options)
    traced = TracedOptimizer(optimizer, algorithm_for(optimizer), _module(model))
    captured = capture_training(model, args, kwargs, dynamic_shapes, settings, traced)
    return TrainingStep(import_captured(captured, settings), traced)


def check(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    module: str | None = None,
    more_inputs: Sequence[tuple[Sequence[Any], Mapping[str, Any] | None]] = (),
    backend: Any = None,
    every_node: bool = False,
    precision: str | None = None,
    gradients: bool = False,
    timeout: float | None = None,
    bounds: Mapping[str, int | Sequence[int]] | None = None,
    **options: Any,
) -> Report:
    """Import a module, a function or an exported program, run it, and compare what it gives with eager PyTorch.

    `more_inputs` holds an (args, kwargs) pair for each further call of the same module. `backend` is what runs it: see
    `fxhlo.backends.run`. With `every_node`, the nodes are examined even if the outputs agree. A `precision` says that
    the hardware multiplies in "bfloat16" or "tf32". `gradients` adds the backward pass. With a `timeout`, the back end
    runs in a child process, and has that many seconds for each module. With `bounds`, the module is the one that
    `Program.bounded` makes of them. The other arguments are those of `fxhlo.export`.
    Eager runs in the caller's grad mode. The model and its inputs are left as they were.
    """
    if isinstance(model, Program):
        raise TypeError("check needs the model or its ExportedProgram, to run in eager, not an imported Program")
    calls = [as_call(args, kwargs), *map(_as_call, more_inputs)]
    settings = Options(backend=backend, **options)
    if module is not None:
        part = submodules.cut(model, args, kwargs, dynamic_shapes, module, settings)
        calls = [(part.args, part.kwargs), *(submodules.first_visit(model, call, module).call for call in calls[1:])]
        model, dynamic_shapes = part.module, part.dynamic_shapes
    return checker.check(model, calls, dynamic_shapes, settings, every_node, precision, gradients, timeout, bounds)


def load(
    folder: str | os.PathLike[str],
    *,
    device: Any = None,
    backend: Any = None,
    cache: str | os.PathLike[str] | None = None,
) -> Any:
    """Open a saved `Program`, `Bundle` or `Generator`.

    This needs none of the model's code, and runs none from the folder.
    `device`, `backend` and `cache` are as for `export`.
    """
    chosen = backends.chosen_by(Options(device=device, backend=backend, cache=cache))
    return opened(archive.read(Path(folder)), chosen)


def opened(saved: archive.Saved, backend: Backend) -> Program | Bundle:
    if saved.generation is not None:
        return Generator(saved.by_name, backend, saved.generation, saved.attachments)
    if saved.is_bundle:
        return Bundle(saved.by_name, backend)
    return Program(variants.over_one_store(saved.modules, backend))


def _module(model: Any) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, which holds the parameters, not a {type(model).__name__}")
    return model


def _as_call(call: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not (isinstance(call, list | tuple) and len(call) == 2 and isinstance(call[1], Mapping | None)):
        raise TypeError("more_inputs holds (args, kwargs) pairs, such as ((x,), {}), and kwargs is a dict or None")
    return as_call(*call)
