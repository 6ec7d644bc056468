"""What a trace has to know of the other traces that share its state: of other methods, or for other calls."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fxhlo.python_state.snapshot import Slot


class Others(NamedTuple):
    carried: Mapping[str, torch.dtype] = {}  # state of theirs, and so of this trace whatever it does
    dropped: Mapping[str, Slot] = {}  # what they change and do not keep, so that this trace must not depend on it
    late: Any = None  # their `LateState`
    need_our_tracer: bool = False  # so that `torch.export` would only fail again


_current = contextvars.ContextVar("others", default=Others())  # noqa: B039, it never changes
current = _current.get


@contextlib.contextmanager
def beside(others: Others) -> Iterator[None]:
    token = _current.set(others)
    try:
        yield
    finally:
        _current.reset(token)
