"""Tells a traced `np.float64` from a traced Python float. Torch makes a float64 tensor of one, and not of the other."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fxhlo.adapters.patching import intercepted

_MARK = "is_numpys"
_ARITHMETIC = "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv pow rpow mod rmod neg abs".split()


def is_numpys(number: Any) -> bool:
    return isinstance(number, np.float64) or (type(number) is torch.SymFloat and vars(number).get(_MARK, False))


def marked(number: Any, as_numpys: bool = True) -> Any:
    if type(number) is not torch.SymFloat or is_numpys(number) == as_numpys:
        return number
    twin = copy.copy(number)
    vars(twin)[_MARK] = as_numpys
    return twin


@contextlib.contextmanager
def kept_in_arithmetic() -> Iterator[None]:
    def operate(original: Callable[..., Any], *operands: Any) -> Any:
        return marked(original(*operands), any(map(is_numpys, operands)))

    with contextlib.ExitStack() as undo:
        for kind in (torch.SymFloat, torch.SymInt):
            for name in (f"__{each}__" for each in _ARITHMETIC if hasattr(kind, f"__{each}__")):
                undo.enter_context(intercepted(kind, name, operate))
        yield
