"""Changes to Python's and torch's own objects that last for one trace."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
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
