"""What eager demands of data: checks that rules share, and those of ops that are otherwise decomposed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import number_type
from fxhlo_maps.hlo import Operand, Size, Value, sizes
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn.spatial import add_at

aten = torch.ops.aten


def check_unless_empty(holds: Callable[[], Value], problem: str, counts: Sequence[Size | Value]) -> None:
    """For what eager tests as it visits the elements. It visits none if one of `counts` is 0."""

    def holds_or_is_empty() -> Value:
        truths = holds()
        for count in counts:
            if not isinstance(count, int):
                truths |= hlo.as_value(count, hlo.INDEX) == 0
        return truths

    if not any(hlo.is_number(count, 0) for count in counts):
        hlo.check(holds_or_is_empty, problem)


def _largest(dtype: torch.dtype) -> float:
    return 1 if dtype == torch.bool else (torch.iinfo if hlo.is_integer(dtype) else torch.finfo)(dtype).max


def checked_scalar(number: Operand, dtype: torch.dtype) -> Value:
    """A number from data that eager reads into this dtype, and refuses if it overflows there."""
    if not (isinstance(number, Value) or hlo.depends_on_data(number)):
        return hlo.as_value(number, dtype)
    source = number.dtype if isinstance(number, Value) else torch.float64 if number_type(number) is float else hlo.INDEX

    def fits() -> Value:
        wide = hlo.as_value(number, torch.float64)
        if dtype.is_floating_point:
            return ~hlo.is_finite(wide) | (abs(wide) <= torch.finfo(hlo.stored(dtype)).max)
        info = torch.iinfo(dtype)
        wraps = hlo.is_integer(source) and not dtype.is_signed
        return (wide >= (-info.max if wraps else info.min)) & (wide <= info.max)

    if not dtype.is_complex and dtype != torch.bool and _largest(source) > _largest(dtype):
        hlo.check(fits, f"a value cannot be converted to {hlo.dtype_name(dtype)} without overflow")
    return hlo.as_value(number, dtype)


@rule(aten.binary_cross_entropy)
def binary_cross_entropy(x: Value, target: Value, *settings: Any) -> Value:
    hlo.check(lambda: (x >= 0) & (x <= 1), "all elements of the input must lie between 0 and 1")
    hlo.check(lambda: (target >= 0) & (target <= 1), "all elements of the target must lie between 0 and 1")
    return NotImplemented


@rule(aten.istft)
def inverse_stft(
    x: Value, n: int, hop: int | None, width: int | None, window: Value | None, center: bool, *settings: Any
) -> Value:
    """Each sample is divided by the sum of the squared windows over it."""
    *_, length, _ = settings
    hop, width, frames = hop or n // 4, width or n, x.shape[-1]
    total, start = sizes.plain(n + hop * (frames - 1)), n // 2 if center else 0

    def is_covered() -> Value:
        weights = hlo.full([width], 1, torch.float32) if window is None else window
        positions = hlo.iota([frames, width], 0) * hop + hlo.iota([frames, width], 1) + (n - width) // 2
        envelope = add_at(hlo.broadcast_to(weights * weights, positions.shape), positions, 0, total)
        place = hlo.arange(total)
        return ~(
            (abs(envelope) < 1e-11) & (place >= start) & (place < (total - start if length is None else start + length))
        )

    hlo.check(is_covered, "the windows add up to zero at some sample")
    return NotImplemented
