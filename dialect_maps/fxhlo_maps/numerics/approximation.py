"""Smooth functions of one variable as piecewise polynomials, whose coefficients are fitted when first needed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial import chebyshev, polynomial

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Operand, Value

_TERMS = {torch.float32: 8, torch.float64: 14}


def horner(x: Value, coefficients: Sequence[Operand]) -> Value:
    """The polynomial with these coefficients, lowest power first."""
    return functools.reduce(
        lambda total, each: total * x + each, coefficients[-2::-1], hlo.as_value(coefficients[-1], x.dtype)
    )


@dataclass(frozen=True)
class Piecewise:
    """Interpolates `reference` at the Chebyshev points of equal pieces, each of which includes its upper end.

    The reference is written with torch's own float64 functions. Some of those are off in the seventh digit, and a fit
    to the true function would disagree with eager there.
    """

    reference: Callable[[torch.Tensor], torch.Tensor]
    low: float = 0
    high: float = 1
    pieces: int = 24

    def __call__(self, x: Value) -> Value:
        """Outside the interval, the value at its nearer end."""
        position = hlo.clamp((x - self.low) * (self.pieces / (self.high - self.low)), 0, self.pieces)
        piece = hlo.maximum(hlo.ceil(position) - 1, 0)
        rows = [hlo.constant(row, x.dtype) for row in _coefficients(self, _TERMS[x.dtype])]
        return horner((position - piece) * 2 - 1, [hlo.take(row, piece.to(torch.int32), 0) for row in rows])


@functools.cache
def _coefficients(function: Piecewise, terms: int) -> np.ndarray:
    """A row for each power and a column for each piece, whose own coordinate runs from -1 to 1."""
    nodes = chebyshev.chebpts1(terms)
    positions = (nodes[:, None] + 1) / 2 + np.arange(function.pieces)
    points = function.low + positions * ((function.high - function.low) / function.pieces)
    return polynomial.polyfit(nodes, function.reference(torch.from_numpy(points)).numpy(), terms - 1)


def on_half_line(reference: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Value], Value]:
    """For a function that is smooth from 0 and tends to a limit."""
    fitted = Piecewise(lambda t: reference(4 / t - 4))
    return lambda x: fitted(4 / (4 + x))
