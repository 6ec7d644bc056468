"""Reads `dynamic_shapes`, which may name sizes by strings, and puts it in the form that `torch.export` takes."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch.export import Dim

from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import graphs
from fxhlo.signature.objects import Box
from fxhlo.signature.structure import leaf_names

# For each flat input and axis, the name that `dynamic_shapes` gives it. An int input has the axis None.
AxisNames = dict[tuple[int, int | None], str]

_LEAF = pytree.tree_structure(0)


class ShapeSpecs:
    """A dict, list or tuple of dynamic shapes, matched with one call of a module."""

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], specs: Any) -> None:
        signature = inspect.signature(module.forward)
        self._examples, tree = pytree.tree_flatten((args, kwargs))
        # `dynamic_shapes` follows the parameters of `forward`, and the graph's inputs follow the call.
        positions, keywords = tree.unflatten(range(len(self._examples)))
        bound = signature.bind(*positions, **keywords).arguments
        starred = next((name for name in bound if signature.parameters[name].kind is Parameter.VAR_KEYWORD), "")
        self._positions = {name: nest for name, nest in bound.items() if name != starred} | bound.get(starred, {})
        gathered = next((name for name in bound if signature.parameters[name].kind is Parameter.VAR_POSITIONAL), "")
        self._specs = _by_parameter(bound, gathered, starred, specs)
        if isinstance(self._specs, dict):
            self._specs = {name: _for_boxes(self._positions.get(name), spec) for name, spec in self._specs.items()}

    def for_torch(self) -> Any:
        return graphs.map_leaves(lambda dim: Dim.DYNAMIC if isinstance(dim, str) else dim, self._specs)

    def axis_names(self) -> AxisNames:
        """Also refuses what torch passes over: an axis that an input lacks would leave the program static."""
        names: AxisNames = {}
        first: dict[str, tuple[str, int]] = {}
        for index, path, spec in self._inputs():
            for axis, size, name in _axes(path, self._examples[index], spec):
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

    def small_axes(self) -> Iterator[tuple[int, int, int]]:
        """Where a dynamic size is 0 or 1 in the example: the flat input, its axis, and what that is for a size of 2."""
        for index, path, spec in self._inputs() if isinstance(self._specs, dict) else ():
            for axis, size, dim in _axes(path, self._examples[index], spec):
                of_root, root = getattr(dim, "fn", lambda n: n), getattr(dim, "root", dim)
                is_dynamic = isinstance(dim, str) or dim is Dim.DYNAMIC or (isinstance(dim, Dim) and root.max >= 2)
                if axis is not None and is_dynamic and size in (of_root(0), of_root(1)):
                    yield index, axis, of_root(2)

    def without(self, axes: Collection[tuple[int, int]]) -> dict[str, Any]:
        """The specs by parameter, with these axes of flat inputs static."""
        specs = {
            index: {axis: dim for axis, _, dim in _axes(path, self._examples[index], spec) if (index, axis) not in axes}
            if isinstance(self._examples[index], torch.Tensor)
            else spec
            for index, path, spec in self._inputs()
        }
        return {
            name: _nested(pytree.tree_structure(nest), map(specs.get, pytree.tree_leaves(nest)))
            for name, nest in self._positions.items()
        }

    def _inputs(self) -> Iterator[tuple[int, str, Any]]:
        """The position, the path and the spec of each flat input."""
        for parameter, nest in self._positions.items():
            indices, tree = pytree.tree_flatten(nest)
            yield from zip(indices, leaf_names(parameter, tree), _leaf_specs(tree, self._specs.get(parameter)))


def idle_module(function: Any) -> torch.nn.Module:
    """One that takes what a function takes, and does nothing."""

    def forward(*args: Any, **kwargs: Any) -> None:
        pass

    module = torch.nn.Module()
    module.forward = forward
    with contextlib.suppress(ValueError, TypeError):  # a built-in or scripted function has no signature
        forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return module


def _small_axes(model: Any, example: Any, shapes: Any) -> tuple[ShapeSpecs | None, list[tuple[int, int, int]]]:
    if not (shapes and isinstance(shapes, dict | list | tuple)):
        return None, []
    try:
        specs = ShapeSpecs(idle_module(getattr(model, "forward", model)), example[0], example[1], shapes)
        return specs, [*specs.small_axes()]
    except (TypeError, ValueError, LookupError):  # the export says what is wrong
        return None, []


def with_general_sizes(model: Any, example: Any, shapes: Any) -> Any:
    """A trace fixes a size that is 0 or 1 in its example. So there the example's rows are repeated."""
    if not (axes := _small_axes(model, example, shapes)[1]):
        return example
    flat, tree = pytree.tree_flatten(example)
    for index, axis, size in axes:
        x = flat[index].detach()
        x = x if x.shape[axis] else x.new_zeros(*x.shape[:axis], 1, *x.shape[axis + 1 :])
        rows = torch.arange(size, device=x.device) % x.shape[axis]
        flat[index] = x.index_select(axis, rows).requires_grad_(flat[index].requires_grad)
    return tree.unflatten(flat)


def with_small_sizes_fixed(model: Any, example: Any, shapes: Any) -> Any:
    specs, axes = _small_axes(model, example, shapes)
    return specs.without({each[:2] for each in axes}) if specs and axes else shapes


def _nested(tree: Any, specs: Iterator[Any]) -> Any:
    """Torch takes a list for any container but a dict or a tuple."""
    if tree.is_leaf():
        return next(specs)
    children = [_nested(child, specs) for child in tree.children()]
    is_plain = tree.type in (dict, tuple, collections.OrderedDict, collections.namedtuple)
    return (
        pytree.TreeSpec(tree.type, tree.context, [_LEAF] * len(children)).unflatten(children) if is_plain else children
    )


def _for_boxes(nest: Any, spec: Any) -> Any:
    """An object's spec may name just the attributes or keys that have a dynamic axis."""
    if type(nest) is Box and isinstance(spec, Mapping):
        if unknown := spec.keys() - {*nest.layout._fields}:
            raise ValueError(f"dynamic_shapes: a {nest.layout.kind.__name__} has no tensor named {min(unknown)}")
        return [_for_boxes(value, spec.get(key)) for key, value in zip(nest.layout._fields, nest.values)]
    if type(nest) is Box and spec is None:
        return [_for_boxes(value, None) for value in nest.values]
    return spec


def dynamic_axes(traced: Any) -> Any:
    """The spec that keeps the symbols of an input that was traced."""
    if isinstance(traced, torch.Tensor):
        return {axis: Dim.AUTO for axis, size in enumerate(traced.shape) if isinstance(size, torch.SymInt)}
    return Dim.AUTO if isinstance(traced, torch.SymInt) else None


def _by_parameter(bound: Mapping[str, Any], gathered: str, starred: str, dynamic_shapes: Any) -> Any:
    """By name, with an entry for each keyword that `**kwargs` takes. Torch reads a list in two different orders."""
    if not isinstance(dynamic_shapes, dict):
        spread = [*(name for name in bound if name != starred), *bound.get(starred, ())]
        if (count := len(bound.get(gathered, ()))) and len(dynamic_shapes) == len(spread) - 1 + count > len(spread):
            # One for each argument of the call, though `*inputs` takes several.
            first, flat = [*bound].index(gathered), [*dynamic_shapes]
            dynamic_shapes = [*flat[:first], tuple(flat[first : first + count]), *flat[first + count :]]
        last = dynamic_shapes[-1]
        is_nested = len(dynamic_shapes) == len(bound) and (
            last is None or (isinstance(last, dict) and last.keys() == set(bound.get(starred, ())))
        )
        if len(dynamic_shapes) != len(spread) and not is_nested:
            return dynamic_shapes  # torch says what is wrong
        dynamic_shapes = dict(zip(bound if is_nested else spread, dynamic_shapes))
    specs = dict(dynamic_shapes)
    if starred and starred in specs and starred not in bound[starred]:
        specs |= specs.pop(starred) or dict.fromkeys(bound[starred])
    return specs


@contextlib.contextmanager
def naming_keywords(module: torch.nn.Module, kwargs: Mapping[str, Any]) -> Iterator[None]:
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
