"""Cases for every entry of PyTorch's operator database."""

import functools
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any

import torch

from fxhlo.adapters import operator_database as database
from fxhlo.adapters.torch_internals import pytree
from fxhlo.lowering.diagnostics import describe
from fxhlo.options import Options
from fxhlo_maps.errors import UnsupportedError
from fxhlo_tools.suite.cases import Example, Recipe, imported

# An entry such as `bitwise_and` has no float32.
_DEFAULT_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool, torch.float64)
_ELEMENTS_SEEN = 1000


def recipes(dtypes: Sequence[torch.dtype], samples: int, options: Options) -> list[Recipe]:
    """In each of the `dtypes` that an entry has. Without any, in the first of the default ones."""
    found = []
    for name, entry in database.OPERATORS.items():
        usable = [dtype for dtype in dtypes or _DEFAULT_DTYPES if dtype in entry.supported_dtypes("cpu")]
        for dtype in usable if dtypes else usable[:1]:
            found.append(Recipe(name, functools.partial(_examples, entry, dtype, samples, options)))
    return found


def _examples(entry: Any, dtype: torch.dtype, samples: int, options: Options) -> Iterator[Example]:
    """Further samples stand in for those that give no case. Raises if none does."""
    runs, refusals, made = [], [], 0
    for call in database.cases(entry, dtype):
        try:
            runs.append((call, _in_eager(entry, call)))
        except UnsupportedError as error:
            refusals.append(error)
    for index in _order([_variety(expected) for _, expected in runs], samples):
        call, expected = runs[index]
        try:
            runtime = imported(call.module(), call.fresh_tensors(), {}, options)
        except UnsupportedError as error:
            refusals.append(error)
            continue
        yield Example(runtime, call.fresh_tensors(), {}, expected)
        if (made := made + 1) == samples:
            return
    if not made:
        raise refusals[-1] if refusals else UnsupportedError("it has no samples")


def _in_eager(entry: Any, call: database.Case) -> Any:
    try:
        expected = None if database.why_incomparable(entry, call) else call(*call.fresh_tensors())
    except Exception as error:
        raise UnsupportedError(f"eager PyTorch fails: {describe(error)}") from error
    if reason := database.why_incomparable(entry, call, expected):
        raise UnsupportedError(f"its tensors are {reason}")
    return expected


def _variety(result: Any) -> int:
    """How many different numbers it holds, and so how much it tells. Many samples are empty, or all zeros."""
    tensors = (torch.as_tensor(leaf) for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor | Number))
    return len({number for x in tensors for number in x.flatten()[:_ELEMENTS_SEEN].tolist() if number == number})


def _order(varieties: Sequence[int], samples: int) -> list[int]:
    """The most telling, then some from the last to the first, and then the rest."""
    best = sorted(range(len(varieties)), key=lambda index: -varieties[index])
    filled = [index for index, variety in enumerate(varieties) if variety]
    spread = [filled[position] for position in reversed(database.spread(len(filled), samples))]
    return list(dict.fromkeys([*best[:1], *spread, *best]))
