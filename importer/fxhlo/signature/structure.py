"""How a model's nested arguments and outputs map to flat lists."""

import functools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from fxhlo.adapters.torch_internals import pytree
from fxhlo.signature import objects
from fxhlo_maps.errors import InputError, UntracedError

_DICTS = (dict, OrderedDict, defaultdict)


@dataclass(frozen=True)
class Structure:
    parameters: Mapping[str, pytree.TreeSpec]  # of the model's `forward`, as the example call gave them
    positional: int  # how many of them the example gave by position
    outputs: pytree.TreeSpec

    def input_names(self) -> list[str]:
        return [name for parameter, tree in self.parameters.items() for name in leaf_names(parameter, tree)]

    def output_names(self) -> list[str]:
        return list(leaf_names("output", self.outputs))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if kwargs or len(args) != self.positional or len(args) != len(self.parameters):
            args = self._in_order(args, kwargs)
        flat = []
        for (name, tree), argument in zip(self.parameters.items(), args):
            if tree.is_leaf():
                flat.append(argument)
                continue
            try:
                flat += self.leaves_of(tree, objects.boxed(argument) if self._takes_objects else argument)
            except (ValueError, TypeError) as error:
                expected = ", ".join(leaf_names(name, tree)) or "nothing"
                kind = getattr(tree.context, "kind", tree.type).__name__
                raise InputError(f"{name}: expected a {kind} that holds {expected}. {error}") from None
        return flat

    @functools.cached_property
    def _takes_objects(self) -> bool:
        return any(map(objects.has_boxes, self.parameters.values()))

    @functools.cached_property
    def _takes_dicts(self) -> bool:
        return any(map(_has_keys, self.parameters.values()))

    def require_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """`flatten` goes by keys, but a model that iterates over a dict sees their order."""
        given = objects.boxed(self._in_order(args, kwargs)) if self._takes_dicts else ()
        if given and not all(map(_keeps_order, self.parameters.values(), map(pytree.tree_structure, given))):
            raise UntracedError("the keys of a dict among the arguments are in another order than in the trace")

    def leaves_of(self, tree: pytree.TreeSpec, argument: Any) -> list[Any]:
        return tree.flatten_up_to(argument)

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = list(self.parameters)
        given = dict(zip(names, args))
        problems = [f"got {len(args)} positional arguments"] if len(args) > self.positional else []
        problems += [f"got an unknown argument {name}" for name in kwargs if name not in names]
        problems += [f"got {name} twice" for name in kwargs if name in given]
        problems += [f"{name} is missing" for name in names if name not in given and name not in kwargs]
        if problems:
            keywords = ["*", *names[self.positional :]] if len(names) > self.positional else []
            raise InputError(
                f"expected the arguments ({', '.join(names[: self.positional] + keywords)}), but {problems[0]}"
            )
        return [given[name] if name in given else kwargs[name] for name in names]

    def nested(self, leaves: Iterable[Any]) -> dict[str, Any]:
        """The converse of `flatten`: each argument by its parameter."""
        return objects.unboxed(self.boxed(leaves))

    def as_example(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The same call, with its arguments by position and by name as the example had them."""
        given = self._in_order(args, kwargs)
        return given[: self.positional], dict([*zip(self.parameters, given)][self.positional :])

    def boxed(self, leaves: Iterable[Any]) -> dict[str, Any]:
        given = iter(leaves)
        return {name: tree.unflatten(list(islice(given, tree.num_leaves))) for name, tree in self.parameters.items()}

    @property
    def unflatten(self) -> Callable[[Sequence[Any]], Any]:
        rebuild = (
            functools.partial(_in_traced_order, self.outputs) if _reorders(self.outputs) else self.outputs.unflatten
        )
        if objects.has_boxes(self.outputs):
            return lambda leaves: objects.unboxed(rebuild(leaves))
        return operator.itemgetter(0) if self.outputs.is_leaf() else rebuild


def _has_keys(tree: pytree.TreeSpec) -> bool:
    return (tree.type in _DICTS and tree.num_children > 1) or any(map(_has_keys, tree.children()))


def _keeps_order(tree: pytree.TreeSpec, given: pytree.TreeSpec) -> bool:
    if tree.type in _DICTS and given.type in _DICTS and (keys := _keys(tree)) != _keys(given):
        return {*keys} != {*_keys(given)}  # other keys are for `flatten` to refuse
    return all(map(_keeps_order, tree.children(), given.children()))


def _keys(tree: pytree.TreeSpec) -> list[Any]:
    return tree.context[1] if tree.type is defaultdict else tree.context


def _has_own_order(tree: pytree.TreeSpec) -> bool:
    """The constructor of such a mapping, as of `ModelOutput`, may order its keys otherwise than the model left them."""
    return tree.type is not OrderedDict and isinstance(tree.type, type) and issubclass(tree.type, OrderedDict)


def _reorders(tree: pytree.TreeSpec) -> bool:
    return _has_own_order(tree) or any(map(_reorders, tree.children()))


def _in_traced_order(tree: pytree.TreeSpec, leaves: Sequence[Any]) -> Any:
    def reorder(tree: pytree.TreeSpec, nest: Any) -> None:
        if _has_own_order(tree) and isinstance(tree.context, list):
            for key in filter(nest.__contains__, tree.context):
                nest.move_to_end(key)
        if any(map(_reorders, tree.children())):
            for child, item in zip(tree.children(), pytree.tree_leaves(nest, is_leaf=lambda each: each is not nest)):
                reorder(child, item)

    reorder(tree, outputs := tree.unflatten(leaves))
    return outputs


def as_call(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of an example call. A lone tensor serves as `args`."""
    args = (args,) if isinstance(args, torch.Tensor) else () if args is None else args
    if not isinstance(args, Sequence) or isinstance(args, str):
        hint = "; arguments by name go in kwargs" if isinstance(args, Mapping) else ""
        raise TypeError(f"args is a tuple of the model's arguments, such as (x,), not a {type(args).__name__}{hint}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs is a dict of the model's arguments by name, not a {type(kwargs).__name__}")
    return tuple(args), dict(kwargs or {})


def output_leaves(outputs: Any) -> list[Any]:
    return pytree.tree_leaves(objects.boxed(outputs))


def leaf_names(name: str, tree: pytree.TreeSpec) -> Iterator[str]:
    """Dotted paths, such as `batch.ids` and `output.0`."""
    if tree.is_leaf():
        yield name
        return
    for key, child in zip(child_keys(tree), tree.children()):
        yield from leaf_names(f"{name}.{key}", child)


def child_keys(tree: pytree.TreeSpec) -> Sequence[Any]:
    """A container's keys or fields, or else a range."""
    keys = getattr(tree.context, "_fields", tree.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # a dataclass: its fields, and those that are None
    return keys if isinstance(keys, list | tuple) and len(keys) == tree.num_children else range(tree.num_children)
