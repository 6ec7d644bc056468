"""Changes to Python's and torch's own objects that last for one trace."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

_ABSENT = object()


@contextlib.contextmanager
def assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a class, a Python module or an object, which may so far have inherited it."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def intercepted(owner: Any, name: str, function: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """This thread's calls of `owner.name(...)` become `function(original, ...)`."""
    original, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Dynamo, which traces the bodies of branches and loops, reads this code and could not follow ours.
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() != thread:
            return original(*args, **kwargs)
        return function(original, *args, **kwargs)

    return assigned(owner, name, call)


@contextlib.contextmanager
def redirected(function: FunctionType, replacement: Callable[..., Any]) -> Iterator[None]:
    """Like `intercepted`, under whatever name the function was imported. It must have no closure."""
    original, thread = FunctionType(function.__code__, function.__globals__), threading.get_ident()
    original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__

    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    function.__code__ = with_constant(_forward.__code__, "the callee", call)
    try:
        yield
    finally:
        function.__code__ = original.__code__


def _forward(*args: Any, **kwargs: Any) -> Any:
    callee: Any = "the callee"
    return callee(*args, **kwargs)


def with_constant(code: CodeType, mark: str, value: Any) -> CodeType:
    """The code with an object in the place of a string, which is how it can reach one that no global names."""

    def constant(each: Any) -> Any:
        return with_constant(each, mark, value) if isinstance(each, CodeType) else value if each == mark else each

    return code.replace(co_consts=tuple(map(constant, code.co_consts)))
