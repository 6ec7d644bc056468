"""Calls `torch.export` on a user's model."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from fxhlo import capture, graphs, places
from fxhlo.torch_internals import pytree
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes


def capture_model(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> capture.Captured:
    captured = capture.from_exported(export_model(model, args, kwargs, dynamic_shapes))
    name_axes(captured, dynamic_shapes)
    captured.model = model
    return captured


def export_model(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> ExportedProgram:
    if not callable(model):
        raise TypeError(f"expected a torch.nn.Module or a function, not a {type(model).__name__}")
    module = model if isinstance(model, torch.nn.Module) else _as_module(model)
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if isinstance(dynamic_shapes, dict | list | tuple):
        dynamic_shapes = graphs.map_leaves(lambda dim: Dim.DYNAMIC if isinstance(dim, str) else dim, dynamic_shapes)
    # Export takes one tensor given twice for one input, and the program would then ignore the other.
    args, keywords = _distinct((args, dict(kwargs or {})))
    try:
        with places.recording_lines(module):
            exported = torch.export.export(module, args, keywords, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise UnsupportedError(f"torch.export cannot capture the model: {type(error).__name__}: {error}") from error
    places.name_modules_in_bodies(exported.graph_module, module)
    return exported


def _as_module(function: Callable[..., Any]) -> torch.nn.Module:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    module = torch.nn.Module()
    module.forward = forward
    if isinstance(function, types.FunctionType):
        # Source lines are kept from the first frame that is named `forward` on.
        code, closure = function.__code__.replace(co_name="forward"), function.__closure__
        module.forward = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
        module.forward.__kwdefaults__ = function.__kwdefaults__
        vars(module.forward).update(vars(function))
    elif not inspect.isbuiltin(function):
        module.forward = functools.wraps(function)(forward)
    return module


def _distinct(arguments: Any) -> Any:
    seen: set[int] = set()

    def once(tensor: torch.Tensor) -> torch.Tensor:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone() if repeated else tensor

    return pytree.tree_map_only(torch.Tensor, once, arguments)


def name_axes(captured: capture.Captured, dynamic_shapes: Any) -> None:
    """Record the plain names in `dynamic_shapes`. Axes of one name must then have one size."""
    if not any(isinstance(dim, str) for dim in graphs.leaves(dynamic_shapes)):
        return
    trees = captured.structure.parameters
    specs = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(trees, dynamic_shapes))
    per_input = [spec for name, tree in trees.items() for spec in _leaf_specs(tree, specs.get(name))]
    for source, spec in zip([source for source in captured.sources if source.role == "input"], per_input, strict=True):
        kind = graphs.type_of(source.example)
        axes = spec if isinstance(spec, dict) else dict(enumerate(spec)) if isinstance(spec, list | tuple) else {}
        named = [(kind, spec)] if isinstance(spec, str) else [(kind.shape[axis], dim) for axis, dim in axes.items()]
        for size, name in named:
            if isinstance(name, str) and (linear := sizes.as_linear(size)) and size == linear.symbol:
                captured.facts.names.setdefault(size, name)


def _leaf_specs(tree: Any, spec: Any) -> list[Any]:
    if tree.is_leaf() or spec is None:
        return [spec] * tree.num_leaves
    children = [spec[key] for key in tree.context] if isinstance(spec, dict) else spec
    return [leaf for child, part in zip(tree.children(), children) for leaf in _leaf_specs(child, part)]
