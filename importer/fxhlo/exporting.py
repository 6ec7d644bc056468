"""Calls `torch.export` on a user's model."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from fxhlo import assignments, capture, graphs, places
from fxhlo import torch_internals as internals
from fxhlo.structure import as_call, leaf_names
from fxhlo.torch_internals import pytree
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes

aten = torch.ops.aten
# For each flat input and axis, the name that `dynamic_shapes` gives it. An int input has the axis None.
_AxisNames = dict[tuple[int, int | None], str]


def capture_model(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> capture.Captured:
    exported, names = _export(model, args, kwargs, dynamic_shapes)
    captured = capture.from_exported(exported)
    inputs = [graphs.type_of(source.example) for source in captured.sources if source.role == "input"]
    for (index, axis), name in names.items():
        size = inputs[index] if axis is None else inputs[index].shape[axis]
        if (linear := sizes.as_linear(size)) and size == linear.symbol:
            captured.facts.names.setdefault(size, name)
    captured.model = model
    return captured


def export_model(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> ExportedProgram:
    return _export(model, args, kwargs, dynamic_shapes)[0]


def _export(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> tuple[ExportedProgram, _AxisNames]:
    if isinstance(model, ExportedProgram):
        raise TypeError("this is an ExportedProgram already; see fxhlo.import_program")
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"expected a torch.nn.Module or a function, not {given}")
    module = model if isinstance(model, torch.nn.Module) else _as_module(model)
    # Export takes one tensor given twice for one input, and the program would then ignore the other.
    args, kwargs = _distinct(as_call(args, kwargs))
    shapes, is_nest = dynamic_shapes, bool(dynamic_shapes) and isinstance(dynamic_shapes, dict | list | tuple)
    try:
        with places.recording_lines(module), internals.sparing_real_tensors(module), contextlib.ExitStack() as stack:
            if dynamic_shapes:
                stack.enter_context(internals.shapes_from(_RECURRENT))
            if is_nest:
                dynamic_shapes = _by_parameter(module, args, kwargs, dynamic_shapes)
                shapes = graphs.map_leaves(lambda dim: Dim.DYNAMIC if isinstance(dim, str) else dim, dynamic_shapes)
                stack.enter_context(_naming_keywords(module, kwargs))
                signature = inspect.signature(module.forward)
            exported = assignments.export_with_state(
                module, lambda: torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
            )
    except Exception as error:
        raise UnsupportedError(f"torch.export cannot capture the model: {type(error).__name__}: {error}") from error
    places.name_modules_in_bodies(exported.graph_module, module)
    return exported, _axis_names(signature, args, kwargs, dynamic_shapes) if is_nest else {}


def _by_parameter(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    """By name, with an entry for each keyword that `**kwargs` takes. Torch reads a list in two different orders."""
    signature = inspect.signature(module.forward)
    bound = signature.bind(*args, **kwargs).arguments
    starred = next((name for name in bound if signature.parameters[name].kind is Parameter.VAR_KEYWORD), "")
    if not isinstance(dynamic_shapes, dict):
        spread = [*(name for name in bound if name != starred), *bound.get(starred, ())]
        last = dynamic_shapes[-1]
        is_nested = len(dynamic_shapes) == len(bound) and (
            last is None or (isinstance(last, dict) and last.keys() == set(bound.get(starred, ())))
        )
        if len(dynamic_shapes) != len(spread) and not is_nested:
            return dynamic_shapes  # torch says what is wrong
        dynamic_shapes = dict(zip(bound if is_nested else spread, dynamic_shapes))
    specs = dict(dynamic_shapes)
    if starred in specs and starred not in kwargs:
        specs |= specs.pop(starred) or dict.fromkeys(bound[starred])
    return specs


@contextlib.contextmanager
def _naming_keywords(module: torch.nn.Module, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Torch fails on dynamic shapes if `**kwargs` takes anything. So it is shown a `forward` that names each."""
    signature, own = inspect.signature(module.forward), vars(module)
    named = {name: each for name, each in signature.parameters.items() if each.kind is not Parameter.VAR_KEYWORD}
    extra = [Parameter(name, Parameter.KEYWORD_ONLY) for name in kwargs if name not in named]
    if not extra:
        yield
        return
    before, shown = own.get("forward"), functools.update_wrapper(functools.partial(module.forward), module.forward)
    vars(shown)["__signature__"] = signature.replace(parameters=[*named.values(), *extra])
    own["forward"] = shown
    try:
        yield
    finally:
        del own["forward"]
        if before is not None:
            own["forward"] = before


def _recurrent_results(original: Callable[..., Any], x: torch.Tensor, *rest: Any) -> Any:
    """Torch finds a recurrent layer's shapes by running every step, which fixes the length. One step tells them."""
    time = 1 if rest[-1] else 0  # the last argument is `batch_first`
    if not isinstance(x.shape[time], torch.SymInt):
        return original(x, *rest)
    first, *state = original(x.narrow(time, 0, 1), *rest)
    return first.new_empty(x.shape[time], x.shape[1 - time], first.shape[2]).transpose(0, time), *state


_RECURRENT = dict.fromkeys(
    (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), _recurrent_results
)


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


def _axis_names(signature: inspect.Signature, args: Any, kwargs: Any, specs: Mapping[str, Any]) -> _AxisNames:
    """Also refuses what torch passes over: an axis that an input lacks would leave the program static."""
    examples, tree = pytree.tree_flatten((args, kwargs))
    # `dynamic_shapes` follows the parameters of `forward`, and the graph's inputs follow the call.
    positions, keywords = tree.unflatten(range(len(examples)))
    bound = signature.bind(*positions, **keywords).arguments
    names: _AxisNames = {}
    first: dict[str, tuple[str, int]] = {}
    for parameter, nest in bound.items():
        indices, tree = pytree.tree_flatten(nest)
        for index, path, spec in zip(indices, leaf_names(parameter, tree), _leaf_specs(tree, specs.get(parameter))):
            for axis, size, name in _axes(path, examples[index], spec):
                if not isinstance(name, str):
                    continue
                if not name.isidentifier():
                    raise ValueError(f"dynamic_shapes: {name!r} is not a name; for a formula, use torch.export.Dim")
                where = path if axis is None else f"axis {axis} of {path}"
                other, expected = first.setdefault(name, (where, size))
                if size != expected:
                    raise ValueError(f"dynamic_shapes: {name} is {expected} for {other}, but {size} for {where}")
                names[index, axis] = name
    return names


def _axes(path: str, example: Any, spec: Any) -> list[tuple[int | None, int, Any]]:
    """Each axis that `spec` mentions, with the example's size and what it says."""
    if not isinstance(example, torch.Tensor):
        return [(None, example, spec)]
    axes = spec if isinstance(spec, dict) else dict(enumerate(spec or ()))
    if unknown := [axis for axis, dim in axes.items() if dim is not None and axis not in range(example.dim())]:
        raise ValueError(
            f"dynamic_shapes: {path} has no axis {unknown[0]!r}; its shape is {list(example.shape)}, "
            "and axes count from 0"
        )
    return [(axis, example.shape[axis], dim) for axis, dim in axes.items() if dim is not None]


def _leaf_specs(tree: Any, spec: Any) -> list[Any]:
    if tree.is_leaf() or spec is None:
        return [spec] * tree.num_leaves
    children = [spec[key] for key in tree.context] if isinstance(spec, dict) else spec
    return [leaf for child, part in zip(tree.children(), children) for leaf in _leaf_specs(child, part)]
