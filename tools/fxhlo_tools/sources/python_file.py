"""`file.py:function`, where the function returns a module and its example inputs."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib import util
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from fxhlo.adapters.torch_internals import pytree
from fxhlo_tools.errors import CommandError, UsageError
from fxhlo_tools.flags import Place
from fxhlo_tools.model import Axis, Model, default_name, signature_of
from fxhlo_tools.sources import pt2

RETURNS = "(module, args), (module, args, kwargs) or (module, args, kwargs, dynamic_shapes)"


def find(path: Path, name: str, files_run: dict[Path, ModuleType]) -> Any:
    """What the file calls `name`. It runs once for each command, so that a model and a target can share its ops."""
    if path.resolve() not in files_run:
        files_run[path.resolve()] = _run(path)
    module = files_run[path.resolve()]
    if not hasattr(module, name):
        functions = {key: value for key, value in vars(module).items() if inspect.isfunction(value)}
        own = [key for key, function in functions.items() if function.__module__ == module.__name__]
        raise UsageError(f"{path} defines no {name}" + (f"; its functions are {', '.join(own)}" if own else ""))
    return getattr(module, name)


def _run(path: Path) -> ModuleType:
    torch.manual_seed(0)  # so that random weights and inputs, and with them the verdict, are the same on each run
    # As for a script, its neighbours can be imported, now or in the middle of `forward`.
    sys.path.insert(0, str(path.resolve().parent))
    # Dataclasses and pickle look a class's module up by name. A file called random.py must not replace the real one.
    module_name = f"fxhlo_source_{path.stem}".replace(".", "_")
    loader = SourceFileLoader(module_name, str(path.resolve()))  # importlib would find none for NET.PY
    spec = util.spec_from_file_location(module_name, loader.path, loader=loader)
    assert spec is not None
    module = sys.modules[module_name] = util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [str(path)]  # our flags are not for its argparse
    try:
        loader.exec_module(module)
    except SystemExit as error:
        raise CommandError(f"{path} exits when it is imported; put that under `if __name__ == '__main__'`") from error
    finally:
        sys.argv = arguments
    return module


def load(path: Path, name: str, dtype: str | None, files_run: dict[Path, ModuleType]) -> Model:
    function = find(path, name, files_run)
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise UsageError(f"{path}:{name} must be a function of no arguments that returns {RETURNS}") from None
    result = function()
    if isinstance(result, ExportedProgram):
        return pt2.from_program(result)
    model = _unpack(result, f"{path}:{name}")
    if dtype:
        model = _cast(model, getattr(torch, dtype))
    axes = _declared_axes(model)
    return replace(model, axes=axes, dynamic=frozenset(axis.name for axis in axes.values()))


def _unpack(result: Any, source: str) -> Model:
    parts = list(result) if isinstance(result, tuple | list) else [result]
    found = ", ".join(type(part).__name__ for part in parts)
    mistake = UsageError(f"{source} must return {RETURNS}, but it returned ({found})")
    if not (2 <= len(parts) <= 4 and callable(parts[0])):
        raise mistake
    module, args, kwargs, dynamic_shapes = parts + [None] * (4 - len(parts))
    if isinstance(args, torch.Tensor):
        args = (args,)
    elif isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise mistake
    try:
        signature_of(module).bind(*args, **kwargs or {})
    except TypeError as error:
        raise UsageError(f"the inputs from {source} do not fit the model: {error}") from None
    return Model(module, tuple(args), dict(kwargs or {}), dynamic_shapes)


def _cast(model: Model, dtype: torch.dtype) -> Model:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, cast, (model.args, model.kwargs))
    if isinstance(model.module, torch.nn.Module):
        model.module.to(dtype)
    return replace(model, args=args, kwargs=kwargs)


def _declared_axes(model: Model) -> dict[Place, Axis]:
    """The axes that the function's own `dynamic_shapes` names, for `--size` and `--at`."""
    if model.dynamic_shapes is None:
        return {}
    inputs = signature_of(model.module).bind(*model.args, **model.kwargs).arguments
    names = {id(tensor): name for name, tensor in model.tensors().items()}
    axes = {}

    def visit(value: Any, spec: Any) -> None:
        """A spec that does not fit is passed over: torch.export explains that better."""
        if isinstance(value, torch.Tensor) and isinstance(spec, dict | list | tuple):
            for index, dim in spec.items() if isinstance(spec, dict) else enumerate(spec):
                if index in range(value.ndim) and (axis := _axis(dim, place := Place(names[id(value)], index))):
                    axes[place] = axis
        elif isinstance(value, Mapping) and isinstance(spec, Mapping):
            for key in value.keys() & spec.keys():
                visit(value[key], spec[key])
        elif isinstance(spec, list | tuple):
            children = pytree.tree_leaves(value, is_leaf=lambda child: child is not value)
            for child, child_spec in zip(children, spec):
                visit(child, child_spec)

    visit(dict(inputs), model.dynamic_shapes)
    return axes


def _axis(dim: Any, place: Place) -> Axis | None:
    if isinstance(dim, str):
        return Axis(dim)
    if dim is None or isinstance(dim, int) or dim == Dim.STATIC:
        return None
    if hasattr(dim, "root"):  # derived, such as 2 * n
        return Axis(dim.root.__name__, dim.fn(1) - dim.fn(0), dim.fn(0))
    return Axis(getattr(dim, "__name__", default_name(place)))  # Dim.AUTO and Dim.DYNAMIC have no name
