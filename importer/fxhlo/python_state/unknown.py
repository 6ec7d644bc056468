"""`Unknown`: stands for a Python value that differs from call to call, to show whether the results depend on it."""

import collections
import contextlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np
import torch

from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import conditions, locations
from fxhlo.capture.graphs import leaves

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_STORES = ("append", "extend", "insert", "add", "update", "clear")
_this_thread = threading.local()


@dataclass(frozen=True)
class Origin:
    name: str
    line: str = ""  # where it was drawn, for a random number
    use: str = ""  # where it first met a tensor, or a decision


class Dependence(Exception):
    """What the model gives depends on an unknown value."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(f"the results depend on {origin.name}")
        self.origin = origin


@contextlib.contextmanager
def noticing_dependence() -> Iterator[None]:
    """Raises `Dependence` also if the model caught that, or failed on a value in some other way."""
    _this_thread.needed = _this_thread.latest = None
    try:
        yield
    except Exception as error:
        # Torch and NumPy refuse it by its type. Any other failure is the model's own, until it has met a tensor.
        latest = _this_thread.latest
        is_cause = latest and (latest.use or isinstance(error, TypeError) or "Unknown" in str(error))
        if origin := _this_thread.needed or (is_cause and latest):
            raise Dependence(origin) from error
        raise
    if _this_thread.needed:
        raise Dependence(_this_thread.needed)


def require_known(results: Any) -> None:
    for leaf in pytree.tree_leaves(results):
        if type(leaf) is Unknown:
            raise Dependence(leaf.origin_)


class Unknown:
    """Whatever is computed from it is unknown too, and whatever is stored in it is dropped.

    Python cannot branch on it or make a number of it, except in a statement that only reports or keeps a record. Its
    own attributes end in `_`, to keep clear of those of the value.
    """

    def __init__(self, origin: Origin, kind: type = object, span: tuple[float, float] | None = None) -> None:
        """A `span` is that of a uniform draw, which never hits an end of it."""
        vars(self).update(origin_=origin, kind_=kind, span_=span)
        _this_thread.latest = origin

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind_

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(leaf for leaf in leaves((args, kwargs)) if type(leaf) is Unknown)
        name = getattr(function, "__name__", "")
        in_place = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        if (in_place and type(args[0]) is not Unknown) or (kwargs and kwargs.get("out") is not None):
            first.need_()
        return first.used_()

    def derived_(self, *others: Any, **keywords: Any) -> "Unknown":
        return self.used_() if any(issubclass(type(each), torch.Tensor) for each in others) else Unknown(self.origin_)

    def used_(self) -> "Unknown":
        return Unknown(replace(self.origin_, use=self.origin_.use or locations.users_line()))

    def need_(self) -> None:
        _this_thread.needed = self.used_().origin_
        raise Dependence(_this_thread.needed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _STORES and self.kind_ in (list, dict, set, collections.deque):
            return self.__setitem__  # which gives None, as a hook such as `lambda *call: log.append(call)` must
        return self.derived_()

    def __setitem__(self, *ignored: Any, **keywords: Any) -> None:
        pass

    def __repr__(self, *format: Any) -> str:
        return "?"

    __setattr__ = __delitem__ = __setitem__
    __format__ = __repr__
    __array_ufunc__ = None


def _users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and not locations.is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _compared(name: str) -> Callable[..., Any]:
    def compare(self: Unknown, other: Any) -> Any:
        if self.span_ and type(other) in (int, float) and not self.span_[0] < other < self.span_[1]:
            return getattr(operator, name)(sum(self.span_) / 2, other)
        return False if conditions.is_overruled(sys._getframe(1)) else self.derived_(other)

    return compare


def _converted(make: Callable[[], Any]) -> Callable[..., Any]:
    def convert(self: Unknown, *ignored: Any, **keywords: Any) -> Any:
        if not conditions.only_keeps_records(_users_frame(), self.derived_()):
            self.need_()
        return make()

    return convert


for _name in (*(way + name for name in _ARITHMETIC for way in ("", "r")), *"neg pos abs invert round".split()):
    setattr(Unknown, f"__{_name}__", Unknown.derived_)
for _name in "floor ceil trunc getitem call next copy deepcopy".split():
    setattr(Unknown, f"__{_name}__", Unknown.derived_)
for _name in _COMPARISONS:
    setattr(Unknown, f"__{_name}__", _compared(_name))
for _name, _make in {
    **dict.fromkeys(("bool", "contains"), bool),
    **dict.fromkeys(("len", "int", "index", "hash"), lambda: 1),
    "float": lambda: 1.0,
    "iter": lambda: iter([1]),
    "array": lambda: np.ones(1),
}.items():
    setattr(Unknown, f"__{_name}__", _converted(_make))
