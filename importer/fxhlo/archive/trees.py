"""The nesting of arguments and outputs as JSON, and the stand-ins for a model's own container classes.

Nothing that a manifest names is imported. A class is used only if this process has already registered it with torch.
"""

import collections
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch

from fxhlo.adapters.torch_internals import pytree
from fxhlo.signature import Structure, objects
from fxhlo.signature.structure import child_keys
from fxhlo_maps import hlo
from fxhlo_maps.errors import ArchiveError

DTYPES = {hlo.dtype_name(dtype): dtype for dtype in hlo.DTYPES}
_LEAF = pytree.tree_structure(0)


class Record(dict[Any, Any]):
    """Stands for a dataclass or a `transformers` output. Its fields go by key, by attribute and by position."""

    def __getattribute__(self, name: str) -> Any:
        return self[name] if name in self and not name.startswith("_") else super().__getattribute__(name)

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(dict.values(self))[key]


pytree.register_pytree_node(
    Record,
    lambda record: (list(dict.values(record)), list(record)),
    lambda values, keys: Record(zip(keys, values)),
    serialized_type_name="fxhlo.Record",
    flatten_with_keys_fn=lambda record: ([(pytree.MappingKey(key), record[key]) for key in record], list(record)),
)


def _named_tuple(name: str, fields: list[str]) -> type:
    """`collections.namedtuple` would put the names in text and evaluate that."""
    if not all(field.isidentifier() and not field.startswith("__") for field in fields):
        raise ValueError(f"{fields} are not the fields of a named tuple")
    members = {field: property(operator.itemgetter(index)) for index, field in enumerate(fields)}
    methods = {
        "__slots__": (),
        "__new__": lambda cls, *values: tuple.__new__(cls, values),
        "__repr__": lambda self: f"{name}({', '.join(f'{key}={value!r}' for key, value in zip(fields, self))})",
        "_fields": tuple(fields),
        "_make": classmethod(tuple.__new__),
        "_asdict": lambda self: dict(zip(fields, self)),
    }
    return type(name, (tuple,), members | methods)


def encode_value(value: Any) -> Any:
    """A Python value that was traced into the program, or the key of a dict."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is list:
        return list(map(encode_value, value))
    if type(value) is tuple:
        return {"tuple": list(map(encode_value, value))}
    if type(value) in (float, complex, torch.device):
        return {type(value).__name__: str(value)}
    if isinstance(value, torch.dtype) and value in hlo.DTYPES:
        return {"dtype": hlo.dtype_name(value)}
    raise ArchiveError(f"the format has no place for the {type(value).__name__} {value!r} among arguments or outputs")


def decode_value(data: Any) -> Any:
    if not isinstance(data, dict):
        return list(map(decode_value, data)) if isinstance(data, list) else data
    ((kind, content),) = data.items()
    if kind == "tuple":
        return tuple(map(decode_value, content))
    return {"float": float, "complex": complex, "device": torch.device, "dtype": DTYPES.__getitem__}[kind](content)


def encode(tree: pytree.TreeSpec) -> Any:
    if tree.is_leaf():
        return None
    node: dict[str, Any] = {"type": _qualified(tree.type), "children": list(map(encode, tree.children()))}
    if tree.type in (tuple, list):
        return node
    if tree.type is collections.namedtuple:
        return node | {"name": tree.context.__name__, "keys": list(tree.context._fields)}
    if tree.type is collections.defaultdict:  # its factory is code
        return node | {"type": _qualified(dict), "keys": encode_value(list(tree.context[1]))}
    node["keys"] = encode_value(list(tree.context if tree.type is dict else child_keys(tree)))
    if tree.type is not dict:
        try:
            node["context"] = encode_value(tree.context)
        except ArchiveError:
            node["type"] = _qualified(Record)
            node["context"] = node["keys"]
    return node


def decode(data: Any) -> pytree.TreeSpec:
    if data is None:
        return _LEAF
    children = list(map(decode, data["children"]))
    cls = next((cls for cls in list(pytree.SUPPORTED_NODES) if _qualified(cls) == data["type"]), None)
    if cls in (tuple, list):
        return pytree.TreeSpec(cls, None, children)
    keys = decode_value(data["keys"])
    if len(set(keys)) != len(children):
        raise ValueError(f"a container has {len(children)} items under the keys {keys}")
    if cls is collections.namedtuple:
        return pytree.TreeSpec(cls, _named_tuple(data["name"], keys), children)
    if cls in (None, dict):
        return pytree.TreeSpec(cls or Record, keys, children)
    return pytree.TreeSpec(cls, decode_value(data["context"]), children)


def _qualified(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


class SavedStructure(Structure):
    """Where the model took an instance of its own class, this takes anything that has the same fields."""

    def leaves_of(self, tree: pytree.TreeSpec, argument: Any) -> list[Any]:
        if tree.is_leaf():
            return [argument]
        if tree.type in (Record, collections.namedtuple) or (type(argument) is dict and tree.type is not dict):
            keys, fields = list(child_keys(tree)), _fields_of(argument)
            if given := fields.keys() ^ set(keys):
                raise ValueError(f"The two differ in {min(map(str, given))}.")
            parts = [fields[key] for key in keys]
        else:
            parts = pytree.TreeSpec(tree.type, tree.context, [_LEAF] * tree.num_children).flatten_up_to(argument)
        return [leaf for child, part in zip(tree.children(), parts) for leaf in self.leaves_of(child, part)]


def _fields_of(argument: Any) -> Mapping[Any, Any]:
    if isinstance(argument, Mapping):
        return dict(argument.items() if type(argument) is not Record else dict.items(argument))
    parts, tree = pytree.tree_flatten(argument, is_leaf=lambda part: part is not argument)
    if not tree.is_leaf():
        return dict(zip(child_keys(tree), parts))
    return {name: value for name, value in objects.attributes_of(argument).items() if value is not None}
