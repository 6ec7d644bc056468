"""All that a model's code can reach and change, as it is at one moment.

That is the model's attributes and theirs in turn, and the classes, closures and globals of its functions. A method,
or an attribute as large as a data set, is followed only if code that was followed names it.
"""

import argparse
import array
import collections
import dis
import functools
import inspect
import queue
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from fxhlo.adapters import autograd
from fxhlo.adapters import torch_internals as internals
from fxhlo.python_state import holders
from fxhlo.python_state.holders import ABSENT, Holder

# Their own variables are no model's state.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "jax", "jaxlib", "fxhlo", "fxhlo_maps"}
_LIBRARIES |= {"huggingface_hub", "filelock"}  # which a model reaches by the code that loads it
_RECORDS_OF_LIBRARIES = (
    *(types.SimpleNamespace, argparse.Namespace, threading.local, queue.Queue),
    *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(collections.UserDict, collections.UserList, collections.ChainMap),
    *(torch.nn.Module, torch.distributions.Distribution, torch.distributions.Transform),
)
_ATOMS = frozenset({types.NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_CALLED_BY_OTHERS = "forward backward setup_context _conv_forward _sa_block _mha_block _ff_block __call__ __getattr__"
_CALLED_BY_OTHERS += " __setattr__ __getitem__ __setitem__ __missing__ __enter__ __exit__ __iter__ __next__ __iadd__"
_LARGE = 1000  # items
_MEMO = type(functools.lru_cache(len))


def is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_dense(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and value.layout == torch.strided and not value.is_nested


class Slot(NamedTuple):
    """One place, under its shortest dotted path from the model or from a variable."""

    name: str
    holder: Holder
    key: Any
    parent: "Slot | None"

    @property
    def value(self) -> Any:
        """When the snapshot was taken. An attribute that the object lacks is its class's."""
        value = self.holder.contents.get(self.key, ABSENT)
        if value is ABSENT and isinstance(self.holder, holders.Attributes):
            return inspect.getattr_static(self.holder.kind, self.key, ABSENT)
        return value

    def put(self, value: Any) -> None:
        """A tuple is made anew. What a method or a function's defaults refer to stays as it is."""
        holder = self.holder
        if isinstance(holder.owner, tuple) and self.parent:
            items = [*self.parent.holder.read()[self.parent.key]]
            items[self.key] = value
            self.parent.put(tuple.__new__(type(holder.owner), items))
        elif not isinstance(holder, holders.Fixed):
            holder.put(self.key, value)

    def child(self, holder: Holder, key: Any) -> "Slot":
        return Slot(".".join(filter(None, (self.name, holder.label(key)))), holder, key, self)


class Snapshot:
    def __init__(self, model: Any, arrays_from: "Snapshot | None" = None) -> None:
        """An array that is as it was in the snapshot `arrays_from` needs no second copy."""
        self.objects: dict[int, Any] = {}  # by id
        self.parts: dict[int, list[Holder]] = {}  # by the id of the object
        self.scopes: dict[Hashable, Holder] = {"model": holders.Fixed({"": model})}  # also classes and variables
        self.codes: dict[types.CodeType, None] = {}
        self._earlier = arrays_from.parts if arrays_from else {}
        self._waiting = collections.deque([model, *internals.global_module_hooks()])
        self._named = {*_CALLED_BY_OTHERS.split(), *internals.MODULE_TABLES}
        self._unnamed: dict[str, list[Any]] = collections.defaultdict(list)  # what is followed once code names it
        while self._waiting:
            if id(value := self._waiting.popleft()) not in self.objects:
                self.objects[id(value)] = value
                self.parts[id(value)] = [*self._parts_of(value)]
                for part in self.parts[id(value)]:
                    self._follow(part)
        self._without_history = [x for x in self.objects.values() if is_dense(x) and not x.requires_grad]

    def changed_holders(self) -> list[Holder]:
        every = (*self.scopes.values(), *(part for parts in self.parts.values() for part in parts))
        return [holder for holder in every if holder.has_changed()]

    def restore(self) -> None:
        for holder in self.changed_holders():
            holder.write(holder.contents)
        for tensor in self._without_history:  # a write in place gives it the history of what is written
            if tensor.requires_grad:
                internals.forget_history(tensor)

    def roots(self) -> Iterator[tuple[Hashable, Slot]]:
        """For each scope, a slot that stands for it as a whole."""
        for key, scope in self.scopes.items():
            yield key, Slot(scope.prefix, scope, None, None)

    @functools.cached_property
    def slots(self) -> dict[str, Slot]:
        """By name. Those that the model itself holds come first, and have the names of its state_dict."""
        found: dict[str, Slot] = {}
        seen: set[int] = set()
        for _, root in self.roots():
            waiting = collections.deque([(root, root.holder)])
            while waiting:
                parent, holder = waiting.popleft()
                for key, value in holder.contents.items():
                    slot = parent.child(holder, key)
                    while holder.label(key) and slot.name in found:
                        slot = slot._replace(name=f"{slot.name}_")
                    if holder.label(key):
                        found[slot.name] = slot
                    if id(value) not in seen or isinstance(value, tuple):
                        seen.add(id(value))
                        waiting.extend((slot, part) for part in self.parts.get(id(value), ()))
        return found

    def _follow(self, holder: Holder) -> None:
        for key, value in holder.contents.items():
            if type(value) not in _ATOMS:
                is_aside = isinstance(holder, holders.Attributes) and _is_large(value) and key not in self._named
                (self._unnamed[key] if is_aside else self._waiting).append(value)

    def _parts_of(self, value: Any) -> Iterator[Holder]:
        kind: Any = type(value)  # `isinstance` could wake a lazy object
        if issubclass(kind, torch.Tensor):
            self._waiting.extend(autograd.gradient_hooks(value))
            if kind is torch.Tensor or (kind is not internals.FakeTensor and vars(value)):
                yield holders.Attributes(vars(value), kind)
            return
        if issubclass(kind, types.ModuleType):
            return
        if issubclass(kind, type):
            self._add_class(value)
            return
        if issubclass(kind, dict):
            yield holders.Items(value)
        elif issubclass(kind, list | tuple | collections.deque):
            yield holders.Elements(value)
        elif issubclass(kind, bytearray | array.array):
            yield holders.Array(np.frombuffer(value, np.uint8))
        elif issubclass(kind, set):
            yield holders.Members(value)
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable and value.size and not (value.dtype.hasobject or issubclass(kind, np.memmap)):
                yield next(
                    (e for e in self._earlier.get(id(value), [])[:1] if not e.has_changed()), None
                ) or holders.Array(value)
        elif kind is types.FunctionType:
            self._add_function(value)
        elif kind is _MEMO:
            self._waiting.append(value.__wrapped__)
            self.scopes[id(value)] = holders.Memo(value)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self._waiting.append(getattr(value, "__func__", None))
            yield holders.Fixed({"": value.__self__})
        elif issubclass(kind, functools.partial):
            yield holders.Fixed({"": value.func, **dict(enumerate(value.args)), **value.keywords})
        elif issubclass(kind, property | functools.cached_property | staticmethod | classmethod):
            self._waiting.extend(getattr(value, name, None) for name in ("fget", "fset", "func", "__func__"))
        if issubclass(kind, _RECORDS_OF_LIBRARIES) or not is_library(kind.__module__):
            self._waiting.append(kind)
            if kind.__dictoffset__ or issubclass(kind, threading.local):
                yield holders.Attributes(vars(value), kind)
            if descriptors := _slots_of(kind):
                yield holders.Fields(value, descriptors)

    def _add_class(self, kind: type) -> None:
        if not is_library(kind.__module__):
            self._waiting.extend(kind.__bases__)
            self.scopes[id(kind)] = scope = holders.ClassAttributes(kind)
            for name, member in scope.contents.items():
                (self._waiting if name in self._named else self._unnamed[name]).append(member)

    def _add_function(self, function: types.FunctionType) -> None:
        if is_library(function.__globals__.get("__name__")):  # it may be a decorator's, such as `no_grad`'s
            self._waiting.append(vars(function).get("__wrapped__"))
            return
        self.codes[function.__code__] = None
        names, variables = _names_in(function.__code__)
        for name in names - self._named:
            self._named.add(name)
            self._waiting.extend(self._unnamed.pop(name, ()))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._add_scope(id(cell), holders.Fields, cell, {name: types.CellType.cell_contents})
            self._add_module(self.scopes[id(cell)].contents.get(name), names)
        for name in variables:
            self._add_global(function.__globals__, name, names)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if any(type(default) not in _ATOMS for default in defaults):
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
            self._add_scope((id(function), "defaults"), holders.Fixed, {each.name: each.default for each in parameters})
        self._add_scope(id(function), holders.FunctionAttributes, function)

    def _add_global(self, table: dict[str, Any], name: str, names: frozenset[str]) -> None:
        if not self._add_module(table.get(name), names):
            self._add_scope((id(table), name), holders.Global, table, name)

    def _add_module(self, value: Any, names: frozenset[str]) -> bool:
        """If this is a Python module, those of its globals that the same code names, as in `config.step += 1`."""
        is_module = issubclass(type(value), types.ModuleType)
        for name in sorted(names & vars(value).keys()) if is_module and not is_library(value.__name__) else ():
            self._add_global(vars(value), name, names - {name})
        return is_module

    def _add_scope(self, key: Hashable, make: Callable[..., Holder], *arguments: Any) -> None:
        if key not in self.scopes:
            self.scopes[key] = make(*arguments)
            self._follow(self.scopes[key])


def _is_large(value: Any) -> bool:
    return (
        value.size if type(value) is np.ndarray else len(value) if type(value) in (list, tuple, dict) else 0
    ) > _LARGE


@functools.lru_cache(1024)
def _slots_of(kind: type) -> dict[str, Any]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return {name: each for base in bases for name, each in vars(base).items() if inspect.ismemberdescriptor(each)}


def nested_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_in(constant)


@functools.lru_cache(8192)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], list[str]]:
    """All the names that it uses, and those that are globals."""
    steps = (step for each in nested_in(code) for step in dis.get_instructions(each))
    # A name that no source could spell is a tool's, such as those that pytest puts into an `assert`.
    variables = {step.argval for step in steps if step.opname.endswith("_GLOBAL") and step.argval.isidentifier()}
    return frozenset(name for each in nested_in(code) for name in each.co_names), sorted(variables)
