"""Each kind of Python object that can hold state, as a table that is read and written whole."""

import collections
import gc
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fxhlo.adapters import torch_internals as internals
from fxhlo.capture.graphs import leaves

ABSENT: Any = object()
Contents = dict[Any, Any]


class Holder:
    """`contents` is what the owner held when this was made."""

    has_fields = False  # whether a key that comes or goes is a change of that key, and not of the whole
    prefix = ""  # of the names of its contents, where no slot holds it

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.contents = self.read()

    def read(self) -> Contents:
        raise NotImplementedError

    def write(self, contents: Contents) -> None:
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        self.write(self.read() | {key: value})

    def has_changed(self) -> bool:
        now, then = self.read(), self.contents
        return len(now) != len(then) or any(map(operator.is_not, now.values(), then.values())) or [*now] != [*then]

    def label(self, key: Any) -> str:
        """What a key adds to the owner's name."""
        return str(key) if isinstance(key, str | int | tuple) else type(key).__name__


class Fixed(Holder):
    """What a method, a partial function or a function's defaults refer to."""

    def read(self) -> Contents:
        return self.owner


class Items(Holder):
    """A subclass's own methods are passed over, since they may refuse a change or make more of it."""

    @property
    def _base(self) -> Any:
        return collections.OrderedDict if isinstance(self.owner, collections.OrderedDict) else dict

    def read(self) -> Contents:
        return dict(self._base.items(self.owner))

    def write(self, contents: Contents) -> None:
        now = self.read()
        is_in_order = all(map(operator.is_, now, contents))
        for key in now.keys() - contents.keys() if is_in_order else now:
            self._base.__delitem__(self.owner, key)
        for key, value in contents.items():
            self.put(key, value)

    def put(self, key: Any, value: Any) -> None:
        self._base.__setitem__(self.owner, key, value)


class Attributes(Items):
    """An object's `__dict__`."""

    has_fields = True

    def __init__(self, owner: Any, kind: type) -> None:
        super().__init__(owner)
        self.kind = kind

    def label(self, key: Any) -> str:
        return "" if key in internals.MODULE_TABLES and issubclass(self.kind, torch.nn.Module) else str(key)


class Elements(Holder):
    """Of a list, a deque or a tuple."""

    def read(self) -> Contents:
        return dict(enumerate(self.owner))

    def write(self, contents: Contents) -> None:
        self.owner.clear()
        self.owner.extend(contents.values())

    def put(self, key: Any, value: Any) -> None:
        self.owner[key] = value

    def has_changed(self) -> bool:
        return len(self.owner) != len(self.contents) or any(map(operator.is_not, self.owner, self.contents.values()))


class Members(Holder):
    def read(self) -> Contents:
        return dict.fromkeys(self.owner)

    def write(self, contents: Contents) -> None:
        self.owner.clear()
        self.owner.update(contents)


class Fields(Holder):
    """Attributes that only `setattr` reaches: slots, and the contents of a closure's cell."""

    has_fields = True

    def __init__(self, owner: Any, descriptors: dict[str, Any]) -> None:
        self.descriptors = descriptors
        super().__init__(owner)

    def read(self) -> Contents:
        return dict(self._filled())

    def _filled(self) -> Iterator[tuple[str, Any]]:
        for name, descriptor in self.descriptors.items():
            try:
                yield name, descriptor.__get__(self.owner)
            except (AttributeError, ValueError):
                continue

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            self.descriptors[name].__delete__(self.owner)
        for name, value in contents.items():
            self.descriptors[name].__set__(self.owner, value)


class FunctionAttributes(Items):
    has_fields = True

    def __init__(self, function: Any) -> None:
        super().__init__(vars(function))
        self.prefix = function.__name__


class ClassAttributes(Holder):
    has_fields = True

    def __init__(self, owner: type) -> None:
        super().__init__(owner)
        self.prefix = owner.__name__

    def read(self) -> Contents:
        return {
            name: value for name, value in vars(self.owner).items() if name not in ("__slotnames__", "__annotations__")
        }

    def write(self, contents: Contents) -> None:
        now = self.read()
        for name in now.keys() - contents.keys():
            type.__delattr__(self.owner, name)
        for name in [name for name, value in contents.items() if now.get(name, ABSENT) is not value]:
            type.__setattr__(self.owner, name, contents[name])


class Global(Holder):
    """One name of a Python module. The others are not the model's, and other threads may be changing them."""

    has_fields = True

    def __init__(self, owner: dict[str, Any], name: str) -> None:
        self.name = name
        super().__init__(owner)

    def read(self) -> Contents:
        return {self.name: self.owner[self.name]} if self.name in self.owner else {}

    def write(self, contents: Contents) -> None:
        if contents:
            self.owner.update(contents)
        else:
            del self.owner[self.name]


class Array(Holder):
    """Its one entry is its bytes."""

    def read(self) -> Contents:
        return {"": np.ndarray.tobytes(self.owner)}

    def write(self, contents: Contents) -> None:
        np.copyto(self.owner, np.frombuffer(contents[""], self.owner.dtype).reshape(self.owner.shape))

    def has_changed(self) -> bool:
        return self.read() != self.contents


class Memo(Holder):
    """A function with `lru_cache`. Its entries are out of reach, so it is emptied if it has kept something traced."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self.prefix = f"the cache of {getattr(owner, '__name__', 'a function')}"

    def read(self) -> Contents:
        kept = [[*each.items()] if type(each) is dict else each for each in gc.get_referents(self.owner)]
        return {"": any(issubclass(type(leaf), internals.TRACED) for leaf in leaves(kept))}

    def write(self, contents: Contents) -> None:
        self.owner.cache_clear()
