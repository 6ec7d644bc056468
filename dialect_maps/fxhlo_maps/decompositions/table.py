"""Our own decompositions, laid over torch's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from fxhlo_maps import schemas
from fxhlo_maps.adapters import body_of, decomposition_table
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.schemas import Op

Function = TypeVar("Function", bound=Callable[..., Any])

OURS: dict[Op, Callable[..., Any]] = {}


def decomposition(*ops: Op) -> Callable[[Function], Function]:
    """Register a function, written in torch, that takes the op's arguments as the graph holds them.

    It may return NotImplemented to leave a call to torch's own decomposition. An op that is not defined yet can be
    given by its name. With no ops given, the function is registered for itself, so that a pass can put it in a graph.
    """

    def decorate(function: Function) -> Function:
        for op in (overload for given in ops or [function] for overload in schemas.overloads(given)):
            if OURS.setdefault(op, function) is not function:
                raise ValueError(f"{op} has two decompositions: {OURS[op].__name__} and {function.__name__}")
        return function

    return decorate


def lookup(op: Op) -> Iterator[Callable[..., Any]]:
    """Ours first, then what eager itself runs for a composite op, then torch's table, then a custom op's body."""
    yield from (OURS[key] for key in (op, schemas.op_name(op)) if key in OURS)
    if schemas.is_composite(op):
        yield op.decompose
    if op in decomposition_table:
        yield decomposition_table[op]
    if body := body_of(op):
        yield _from_body(body)


@functools.cache
def _from_body(body: Callable[..., Any]) -> Callable[..., Any]:
    def decomposed(*args: Any, **kwargs: Any) -> Any:
        try:
            return body(*args, **kwargs)
        except Exception as error:
            cause = next(iter(str(error).splitlines()), type(error).__name__)
            raise UnsupportedError(
                f"no rule or decomposition, and its body is not torch ops alone ({cause})"
            ) from error

    return decomposed
