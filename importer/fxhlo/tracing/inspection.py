"""What Python can ask of a number or a tensor besides its value, and a symbol or a join would answer wrongly."""

import builtins
import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxhlo.adapters import storage
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.patching import assigned, intercepted
from fxhlo.capture import locations
from fxhlo.capture.graphs import type_of
from fxhlo.tracing import syntax
from fxhlo.tracing.arrays import Array
from fxhlo.tracing.blocks import Span
from fxhlo.tracing.questions import Questions

_STANDS_FOR: dict[type, Any] = {
    torch.SymInt: 0,
    torch.SymFloat: 0.0,
    torch.SymBool: False,
    Array: np.zeros(1),
    Span: range(0),
}


@contextlib.contextmanager
def with_eagers_types(functions: Iterable[FunctionType]) -> Iterator[None]:
    """In the model's own Python modules, `isinstance` takes a symbol for the number that it stands for."""
    scopes = {id(each.__globals__): each.__globals__ for each in functions if "isinstance" in each.__code__.co_names}
    shadowed = [scope for scope in scopes.values() if locations.is_users_file(str(scope.get("__file__")))]
    shadowed = [scope for scope in shadowed if scope.setdefault("isinstance", _is_instance) is _is_instance]
    try:
        yield
    finally:
        for scope in shadowed:
            scope.pop("isinstance", None)


def _is_instance(value: Any, kinds: Any, /) -> bool:
    if builtins.isinstance(value, kinds):
        return True
    return type(value) in _STANDS_FOR and builtins.isinstance(_STANDS_FOR[type(value)], kinds)


def identical(paths: Questions, a: Any, b: Any) -> bool:
    """What `a is b` is in eager."""
    if a is b:
        return True
    if {type(a), type(b)} <= {bool, torch.SymBool}:
        return bool(a) is bool(b)
    if type(a) is type(b) is internals.FakeTensor and (give_up := paths.recorder.sharing.link_between(a, b)):
        give_up()
    return False


@contextlib.contextmanager
def allowed(paths: Questions) -> Iterator[None]:
    fake = internals.FakeTensor
    with contextlib.ExitStack() as undo:
        for kind in internals.SYMBOLIC:
            for name in ("__repr__", "__format__"):
                undo.enter_context(intercepted(kind, name, functools.partial(_text, paths, name)))
        for name in ("register_hook", "retain_grad", "detach_", "requires_grad_", "__setattr__"):
            undo.enter_context(intercepted(fake, name, functools.partial(_change, paths)))
        for name in ("requires_grad", "grad_fn", "is_leaf"):
            reads = property(functools.partial(_of_autograd, paths, name), getattr(Tensor, name).__set__)
            undo.enter_context(assigned(fake, name, reads))
        yield


def _is_users(frame: FrameType) -> bool:
    return locations.is_users_file(frame.f_code.co_filename)


def _text(paths: Questions, name: str, original: Any, number: Any, *format: Any) -> str:
    """A number from data in a string, such as a key, is needed in full. In a message it is not."""
    frame = sys._getframe(2)
    if not (_is_users(frame) and paths.facts.from_data(type_of(number))) or paths.recorder.is_inside:
        return original(number, *format)
    if syntax.only_reports(frame):
        return "?"
    return getattr(type(_STANDS_FOR[type(number)])(number), name)(*format)


def _change(paths: Questions, original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Of something about a tensor that no graph holds, and so that is neither put back for another path nor joined."""
    if _is_users(sys._getframe(2)) and args[:1] != ("data",):
        paths.recorder.note_change(x)
    return original(x, *args, **kwargs)


def _of_autograd(paths: Questions, name: str, x: Tensor) -> Any:
    """`torch.autograd.functional` gives zeros, without a word, for a result that requires no gradient."""
    asker = sys._getframe(1)
    if (_is_users(asker) or asker.f_globals is vars(torch.autograd.functional)) and paths.regions:
        if not paths.plan.has_autograd and torch.is_grad_enabled() and not isinstance(x, torch.nn.Parameter):
            paths.plan.use_autograd()
        if site := paths.recorder.partly_differentiated.get(storage.identity(x)):
            paths.plan.drop(site)
    return getattr(Tensor, name).__get__(x)
