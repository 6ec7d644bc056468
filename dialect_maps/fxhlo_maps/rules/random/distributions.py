"""Random tensors. They follow eager's distributions, though not its stream of numbers.

The other distributions are decomposed into these. An explicit `torch.Generator` is refused.
"""

import math
from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Operand, Scalar, Shape, Size, TensorType, Value
from fxhlo_maps.hlo.elementwise import known_number
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.control.domains import check_unless_empty
from fxhlo_maps.schemas import Op

aten, prims = torch.ops.aten, torch.ops.prims


def _by_parts(kind: TensorType, draw: Any) -> Value:
    """A complex number's two parts are drawn one by one."""
    dtype = kind.dtype.to_real()
    return hlo.complex(draw(dtype), draw(dtype)) if kind.dtype.is_complex else draw(dtype)


@rule(aten.rand, aten.rand_like)
def rand(shape: Any, *, out: TensorType) -> Value:
    return _by_parts(out, lambda dtype: hlo.random_uniform(out.shape, dtype))


@rule(aten.uniform)
def uniform(x: Value, low: Scalar, high: Scalar) -> Value:
    def draw(dtype: torch.dtype) -> Value:
        drawn = (hlo.random_uniform(x.shape, hlo.widened(dtype)) * (high - low) + low).to(dtype)
        return hlo.select(drawn == high, low, drawn)  # rounding may reach the open end

    return _by_parts(x.type, draw)


@rule(aten.randn, aten.randn_like)
def randn(shape: Any, *, out: TensorType) -> Value:
    def draw(dtype: torch.dtype) -> Value:
        wide = hlo.widened(dtype)
        # Moved by half a step, the uniform numbers lie evenly about 0 and never reach -1 or 1.
        centred = hlo.random_uniform(out.shape, wide) * 2 - 1 + torch.finfo(hlo.stored(wide)).eps / 2
        return (hlo.erf_inv(centred) * (1 if out.dtype.is_complex else math.sqrt(2))).to(dtype)

    return _by_parts(out, draw)


@rule(aten.normal, promote="mean deviation", widen="mean deviation")
def normal(mean: Value, deviation: Value, *shape: Any, out: TensorType) -> Value:
    if deviation.dtype.is_complex or known_number(deviation) is None:
        hlo.check(lambda: hlo.real(deviation) >= 0, "a standard deviation must not be negative")
    return randn(None, out=TensorType(out.shape, mean.dtype)) * deviation + mean


@rule(aten.normal_functional, promote="mean deviation", widen="mean deviation")
def normal_like(x: Value, mean: Value, deviation: Value, *, out: TensorType) -> Value:
    return normal(mean, deviation, out=out)


def _integers(shape: Shape, low: Size, high: Size | Value) -> Value:
    """64 bits for each where the target has them, so that the remainder's bias is negligible."""
    first, second = (word.to(torch.uint64) for word in hlo.random_words(shape))
    bits = (first << 32) | second if hlo.stored(torch.uint64) == torch.uint64 else second
    span = hlo.as_value(high - low, torch.uint64)
    if not isinstance(high - low, int):
        hlo.check(lambda: hlo.as_value(high, torch.int64) > low, "the range of the integers is empty")
        span = hlo.maximum(span, 1)
    return hlo.remainder(bits, span).to(torch.int64) + low


@rule(aten.randint.default, aten.randint.generator)
def randint(high: Size, shape: Any, *, out: TensorType) -> Value:
    return _integers(out.shape, 0, high).to(out.dtype)


@rule(aten.randint.low, aten.randint.low_generator)
def randint_from(low: Size, high: Size, shape: Any, *, out: TensorType) -> Value:
    return _integers(out.shape, low, high).to(out.dtype)


def _randint_like(names: str) -> list[Op]:
    """Older versions of torch lack the overloads that take a generator."""
    return [getattr(aten.randint_like, name) for name in names.split() if hasattr(aten.randint_like, name)]


@rule(*_randint_like("default Tensor generator Tensor_generator"), aten.random.to)
def randint_like(x: Value, high: Size | Value, *, out: TensorType) -> Value:
    return _integers(out.shape, 0, high).to(out.dtype)


@rule(*_randint_like("low_dtype low_generator_dtype"), getattr(aten.random, "from"), aten.random.default)
def randint_like_from(x: Value, low: Size = 0, high: Size | None = None, *, out: TensorType) -> Value:
    if high is None:  # every integer that the dtype holds exactly
        high = 1 + (
            round(2 / torch.finfo(hlo.stored(x.dtype)).eps) if x.dtype.is_floating_point else int(hlo.highest(x.dtype))
        )
    return _integers(out.shape, low, high).to(out.dtype)


@rule(aten.bernoulli)
def bernoulli(x: Value, chance: Operand | None = None) -> Value:
    chance = x if chance is None else chance
    dtype = torch.promote_types(chance.dtype, torch.float32) if isinstance(chance, Value) else torch.float32
    share = hlo.as_value(chance, dtype)
    if not (isinstance(chance, int | float) and 0 <= chance <= 1):
        check_unless_empty(lambda: (share >= 0) & (share <= 1), "a probability must lie between 0 and 1", x.shape)
    return (hlo.random_uniform(x.shape, dtype) < share).to(x.dtype)


@rule(aten.randperm)
def randperm(length: Size, *, out: TensorType) -> Value:
    """Sort by 64 random bits, which leaves ties too rare to matter."""
    keyed = [*hlo.random_words(out.shape), hlo.arange(length, out.dtype)]
    return hlo.sort(keyed, 0, lambda a, b: (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1])))[2]


@rule(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def dropout(x: Value, chance: float, training: bool) -> Value:
    """In training, eager's own definition draws the mask."""
    return NotImplemented if training and chance else x
