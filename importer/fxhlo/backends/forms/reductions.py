"""Sums of a few terms, such as a pixel's neighbours, for which YNNPACK's kernel is slow."""

import functools
import itertools
import math
from typing import Any

import torch

from fxhlo.transforms import editing
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value

_MOST_TERMS, _FEWEST_RESULTS = 4, 2**12


def short_sum(op: Any, x: Value, start: Value, *others: Value) -> Value | None:
    axes = sorted(op.attributes["dimensions"], reverse=True)
    terms, zero = math.prod(x.shape[axis] for axis in axes), editing.constant_values(start.handle)
    if others or x.dtype != torch.float32 or not editing.folds_by(op, "add") or zero is None or zero.any():
        return None
    if not 1 < terms <= _MOST_TERMS or x.numel < terms * _FEWEST_RESULTS:
        return None
    places = itertools.product(*(range(x.shape[axis]) for axis in axes))
    parts = [functools.reduce(lambda y, at: hlo.select_index(y, *at), zip(axes, place), x) for place in places]
    total = functools.reduce(hlo.add, parts)
    return hlo.select(total == 0, 0, total)  # a sum that starts at 0 is never -0
