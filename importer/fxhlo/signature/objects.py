"""Objects among the arguments and outputs whose classes torch does not know: dataclasses, mappings, a model's cache.

Each stands in a tree as a `Box` of its attributes, so that no class of the user's is ever registered.
"""

import collections
import enum
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.torch_internals import pytree
from fxhlo_maps.errors import UnsupportedError

_TRACED = (torch.Tensor, *internals.SYMBOLIC)
_BASES = (collections.OrderedDict, dict, list, types.SimpleNamespace, object)
_MADE_IN_PYTHON = 1 << 9  # the flag of a heap type
_VALUES = (bool, int, float, str)
_OPAQUE = (*_TRACED, torch.nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


@dataclass(frozen=True, eq=False)
class Layout:
    """An object, less the values that are leaves or hold some."""

    kind: type
    _fields: tuple[Any, ...]  # as a named tuple calls them: first the keys of its items, then its attributes
    items: int
    others: Mapping[str, Any] = field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.kind is other.kind and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash((self.kind, self._fields))

    def filled(self, values: Sequence[Any]) -> Any:
        if self.kind is torch.Size:
            return torch.Size(values)
        base: Any = next(each for each in _BASES if issubclass(self.kind, each))
        made, pairs = base.__new__(self.kind), [*zip(self._fields, values)]
        for name, value in (*pairs[self.items :], *self.others.items()):
            object.__setattr__(made, name, value)
        if isinstance(made, collections.UserDict):
            made.data = dict(pairs[: self.items])
        elif base is list:
            list.extend(made, values[: self.items])
        else:
            for key, value in pairs[: self.items]:
                base.__setitem__(made, key, value)
        return made


@dataclass(eq=False)
class Box:
    layout: Layout
    values: Sequence[Any]


pytree.register_pytree_node(
    Box,
    lambda box: (list(box.values), box.layout),
    lambda values, layout: Box(layout, list(values)),
    serialized_type_name="fxhlo.Box",
    flatten_with_keys_fn=lambda box: ([(pytree.SequenceKey(at), x) for at, x in enumerate(box.values)], box.layout),
)


def _parts(value: Any) -> tuple[dict[Any, Any], dict[str, Any]] | None:
    """Its items and its attributes, unless it is a leaf."""
    kind = type(value)
    if kind is torch.Size:
        return (dict(enumerate(value)), {}) if any(isinstance(size, torch.SymInt) for size in value) else None
    base: Any = next((each for each in kind.__mro__ if not each.__flags__ & _MADE_IN_PYTHON), object)
    if issubclass(kind, _OPAQUE) or base not in _BASES:
        return None
    if kind.__module__.startswith(("fxhlo.tracing", "fxhlo.python_state", "torch._numpy")):
        return None
    attributes = attributes_of(value)
    if isinstance(value, collections.UserDict):
        return attributes.pop("data"), attributes
    return dict(enumerate(value) if base is list else base.items(value) if issubclass(base, dict) else ()), attributes


def attributes_of(value: Any) -> dict[str, Any]:
    kind = type(value)
    slots = [name for each in kind.__mro__ for name, member in vars(each).items() if inspect.ismemberdescriptor(member)]
    attributes = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return attributes | (vars(value) if kind.__dictoffset__ else {})


def boxed(nest: Any, inside: frozenset[int] = frozenset()) -> Any:
    """The same tree if it holds no such object."""
    flat, tree = pytree.tree_flatten(nest)
    new = [leaf if isinstance(leaf, _TRACED) else _box(leaf, inside) for leaf in flat]
    return nest if all(a is b for a, b in zip(flat, new)) else tree.unflatten(new)


def _box(value: Any, inside: frozenset[int]) -> Any:
    if id(value) in inside or not (parts := _parts(value)) or not any(parts):
        return value
    items, attributes = ({key: boxed(x, inside | {id(value)}) for key, x in part.items()} for part in parts)
    kept = {name: x for name, x in attributes.items() if _is_traceable(x)}
    others = {name: x for name, x in parts[1].items() if name not in kept}
    return Box(Layout(type(value), (*items, *kept), len(items), others), [*items.values(), *kept.values()])


def _is_traceable(value: Any) -> bool:
    """Any other attribute is fixed, as a part of the layout."""
    flat = pytree.tree_leaves(value)
    return any(isinstance(leaf, _TRACED) for leaf in flat) or (bool(flat) and all(type(x) in _VALUES for x in flat))


def unboxed(nest: Any) -> Any:
    flat, tree = pytree.tree_flatten(nest, is_leaf=lambda each: type(each) is Box)
    if not any(type(leaf) is Box for leaf in flat):
        return nest
    return tree.unflatten([x.layout.filled([*map(unboxed, x.values)]) if type(x) is Box else x for x in flat])


def has_boxes(tree: pytree.TreeSpec) -> bool:
    return tree.type is Box or any(map(has_boxes, tree.children()))


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With boxes in and out, where the function itself takes and gives objects."""
    given = unboxed(boxes := (args, kwargs))
    outputs = boxed(function(*given[0], **given[1]))
    if given is not boxes:
        (before, tree), (after, now) = pytree.tree_flatten(boxes), pytree.tree_flatten(boxed(given))
        if tree != now or any(a is not b for a, b in zip(before, after)):
            raise UnsupportedError(
                "it changes an object among its arguments, which a program would leave as it was. "
                "Write to the tensors in place, or change a copy and return that"
            )
    return outputs
