"""How large a size that comes from data can be, by the ops that compute it: a sum of 12 truth values is at most 12."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fxhlo.transforms import editing
from fxhlo.transforms.bounding import spans
from fxhlo.transforms.bounding.spans import Span
from fxhlo.transforms.bounding.tensors import Tensors
from fxhlo_maps import hlo

_ARITHMETIC: dict[str, Callable[..., Span]] = {
    "add": spans.add,
    "subtract": spans.subtract,
    "multiply": spans.multiply,
    "maximum": spans.maximum,
    "minimum": spans.minimum,
    "clamp": lambda low, x, high: spans.minimum(spans.maximum(x, low), high),
}
# Their results hold only elements of these operands.
_SOURCES = {
    **dict.fromkeys(
        """reshape dynamic_reshape transpose reverse slice dynamic_slice gather dynamic_gather broadcast_in_dim
        dynamic_broadcast_in_dim convert""".split(),
        slice(1),
    ),
    **dict.fromkeys(("pad", "dynamic_pad", "dynamic_update_slice"), slice(2)),
    "select": slice(1, 3),
    "concatenate": slice(None),
}
_DEEPEST = 100


class Counts:
    """The runtime holds each measured size against its bound, so a span that is too narrow gives an error at worst."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._known: dict[Any, Span] = {}

    def span(self, handle: Any, depth: int = 0) -> Span:
        """Of the real elements of a value that has its padded form."""
        if handle not in self._known:
            dtype = self._tensors[handle].value.dtype
            source = editing.producer(handle)
            is_followed = source is not None and depth < _DEEPEST and dtype != torch.bool and not dtype.is_complex
            low, high = self._given_by(source, handle, depth + 1) if is_followed else Span()
            if dtype == torch.bool or (hlo.is_integer(dtype) and dtype.itemsize == 1):
                whole = Span(float(hlo.lowest(dtype)), float(hlo.highest(dtype)))
                low, high = (low, high) if whole.low <= low and high <= whole.high else whole
            self._known[handle] = Span(np.floor(low), np.ceil(high))
        return self._known[handle]

    def _given_by(self, op: Any, result: Any, depth: int) -> Span:
        name, operands = op.name.removeprefix("stablehlo."), list(op.operands)

        def of(*handles: Any) -> list[Span]:
            return [self.span(handle, depth) for handle in handles]

        if name == "constant":
            values = editing.constant_values(result)
            is_known = values is not None and values.size and not np.isnan(values).any()
            return Span(float(values.min()), float(values.max())) if values is not None and is_known else Span()
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*of(*operands))
        if name in _SOURCES:
            return spans.union(*of(*operands[_SOURCES[name]]))
        if name in ("iota", "dynamic_iota"):
            return Span(0, self._length(result, [op.attributes["iota_dimension"].value]) - 1)
        if name == "get_dimension_size":
            return self._tensors.extents.span(*self._tensors.sizes(result))
        if name == "sort":
            return self.span(operands[result.result_number], depth)
        if name == "reduce" and editing.folds_by(op, "add"):
            return self._total(of(operands[0])[0], self._length(operands[0], op.attributes["dimensions"]))
        if name == "reduce_window" and editing.folds_by(op, "add"):
            return self._total(of(operands[0])[0], math.prod(op.attributes["window_dimensions"]))
        if name == "reduce" and _only_chooses(op):  # the identity is what an empty axis gives, which eager refuses
            return self.span(operands[result.result_number], depth)
        if name == "scatter" and editing.folds_by(op, "add"):
            start, updates = of(operands[0], operands[2])
            return spans.add(start, self._total(updates, self._length(operands[2], range(operands[2].type.rank))))
        return Span()

    def _length(self, handle: Any, axes: Any) -> int:
        return math.prod(self._tensors[handle].value.shape[at] for at in axes)

    @staticmethod
    def _total(term: Span, count: int) -> Span:
        return spans.multiply(term, Span(0, count))


def _only_chooses(reduce: Any) -> bool:
    choices = editing.op_names("maximum minimum select compare and or not return")
    return all(each.name in choices for each in reduce.regions[0].blocks[0].operations)
