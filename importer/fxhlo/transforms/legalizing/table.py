"""The rewrites of each op, best first."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch

from fxhlo.transforms import editing
from fxhlo.transforms.editing import Rewrite
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

BOOL = (torch.bool,)
INTEGER = tuple(filter(hlo.is_integer, hlo.DTYPES))
FLOAT = tuple(dtype for dtype in hlo.DTYPES if dtype.is_floating_point)
COMPLEX = tuple(dtype for dtype in hlo.DTYPES if dtype.is_complex)
NUMBER = INTEGER + FLOAT
REAL = BOOL + NUMBER
LARGEST = 2**24  # elements of a value that a rewrite makes up. Beyond that, it works in pieces.

REWRITES: dict[str, list[tuple[Collection[torch.dtype], Rewrite]]] = defaultdict(list)
FORMULAS: set[Rewrite] = set()  # which also hold for dynamic shapes
Function = TypeVar("Function", bound=Rewrite)


def rewrite(names: str, dtypes: Collection[torch.dtype] = REAL) -> Callable[[Function], Function]:
    """The function takes the op and its operands, whose shapes are static. It may decline by giving None.

    It may use any op. Those that the set lacks are rewritten in turn, and if one cannot be, the next rewrite is tried.
    """

    def register(function: Function) -> Function:
        for name in names.split():
            REWRITES[name].append((dtypes, function))
        return function

    return register


def formula(name: str, dtypes: Collection[torch.dtype]) -> Callable[[Function], Function]:
    """For an elementwise op. The function takes only the operands, and gets narrow floats as float32."""

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def apply(operation: Any, *operands: Value) -> Value | None:
            result = function(*map(hlo.widen, operands))
            return result.to(editing.dtype_of(operation.result)) if isinstance(result, Value) else None

        FORMULAS.add(rewrite(name, dtypes)(apply))
        return function

    return register


def pieces(length: int, elements_each: int) -> Iterator[tuple[int, int]]:
    """The starts and the lengths of the parts of an axis, each of which leads to at most `LARGEST` elements."""
    step = max(LARGEST // max(elements_each, 1), 1)
    return ((start, min(step, length - start)) for start in range(0, length, step))
