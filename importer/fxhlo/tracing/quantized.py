"""Tensors of a quantised dtype, as their integers, scale and zero point. Ops take eager's steps on those."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.ao.nn.quantized import Quantize
from torch.nn import functional

from fxhlo.adapters.patching import intercepted
from fxhlo.capture.graphs import leaves, map_leaves
from fxhlo_maps.errors import UnsupportedError

_STORAGE = {torch.quint8: torch.uint8, torch.qint8: torch.int8}


class Quantized:
    """What a model is given for a tensor that is quantised as a whole."""

    is_quantized, is_nested, requires_grad = True, False, False

    def __init__(self, levels: Tensor, scale: Tensor, zero: Tensor) -> None:
        self.levels, self.scale, self.zero = levels, scale, zero

    shape = property(lambda self: self.levels.shape)
    ndim = property(lambda self: self.levels.dim())
    device = property(lambda self: self.levels.device)
    dtype = property(lambda self: next(kind for kind, stored in _STORAGE.items() if stored == self.levels.dtype))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return functools.partial(_call, name, getattr(Tensor, name), self)

    def __getitem__(self, index: Any) -> "Quantized":
        return self.with_levels(self.levels[index])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(function) if str(function).startswith("quantized.") else function.__name__
        return _call(name, function, *args, **kwargs or {})

    def centred(self) -> Tensor:
        return self.levels.int() - self.zero

    def dequantize(self) -> Tensor:
        return self.centred().float() * self.scale

    def with_levels(self, levels: Tensor) -> "Quantized":
        return Quantized(levels.to(self.levels.dtype), self.scale, self.zero)

    def like(self, x: Tensor, scale: Any, zero: Any) -> "Quantized":
        """Other values, quantised to the same dtype."""
        return quantize(x, scale, zero, self.dtype)


def parameters(scale: Any, zero: Any) -> tuple[Tensor, Tensor]:
    def scalar(number: Any, dtype: torch.dtype) -> Tensor:
        return number.reshape(()).to(dtype) if isinstance(number, Tensor) else torch.scalar_tensor(number, dtype=dtype)

    return scalar(scale, torch.float32), scalar(zero, torch.int32)


def rounded(steps: Tensor, scale: Tensor, zero: Tensor, storage: torch.dtype) -> Quantized:
    """`steps` are the values in units of the scale."""
    limits = torch.iinfo(storage)
    return Quantized((steps.round() + zero).clamp(limits.min, limits.max).to(storage), scale, zero)


def quantize(input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Quantized:
    if dtype not in _STORAGE:
        raise UnsupportedError(f"a tensor can be quantised to quint8 or qint8 here, not to {dtype}")
    scale, zero = parameters(scale, zero_point)
    return rounded(input.detach() * (1 / scale), scale, zero, _STORAGE[dtype])


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    with (
        intercepted(torch, "quantize_per_tensor", lambda _, *args, **kwargs: quantize(*args, **kwargs)),
        # It would read its buffers as Python numbers.
        intercepted(Quantize, "forward", lambda _, layer, x: quantize(x, layer.scale, layer.zero_point, layer.dtype)),
    ):
        yield


def refuse(name: str) -> NoReturn:
    raise UnsupportedError(f"{name} of a quantised tensor cannot be imported; dequantise before it, or use PT2E")


def _call(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if name.endswith("_") or kwargs.get("inplace"):
        given = {key: value for key, value in kwargs.items() if key != "inplace"}
        args[0].levels.copy_(_call(name.removesuffix("_"), None, *args, **given).levels)
        return args[0]
    kwargs.pop("inplace", None)
    if name in _OPS:
        return _OPS[name](*args, **kwargs)
    if function is None or name not in _ON_LEVELS or sum(type(x) is Quantized for x in leaves((args, kwargs))) != 1:
        refuse(name)
    x, *rest = args
    results = function(x.levels, *rest, **kwargs)
    return (
        map_leaves(lambda each: x.with_levels(each) if isinstance(each, Tensor) else each, results)
        if name != "size"
        else results
    )


def _clamp(x: Quantized, min: Any = None, max: Any = None) -> Quantized:
    bounds = (
        None if each is None else x.like(torch.scalar_tensor(each), x.scale, x.zero).levels for each in (min, max)
    )
    return x.with_levels(x.levels.clamp(*bounds))


def relu(x: Quantized) -> Quantized:
    return x.with_levels(torch.maximum(x.levels.int(), x.zero))


def _relu6(x: Quantized, inplace: bool = False) -> Quantized:
    return _call("clamp", None, x, 0.0, 6.0, inplace=inplace)


def _between_levels(function: Callable[..., Tensor]) -> Callable[..., Quantized]:
    """For an op that picks or averages values, and so keeps the scale. Its padding counts as the zero point."""

    def call(x: Quantized, *args: Any, **kwargs: Any) -> Quantized:
        return x.with_levels((function(x.centred().float(), *args, **kwargs) + x.zero).round())

    return call


def _in_floats(function: Callable[..., Tensor], *names: str) -> Callable[..., Quantized]:
    """For an op that is told its result's scale and zero point. `names` are those of its arguments, in order."""

    def call(*args: Any, **kwargs: Any) -> Quantized:
        given = dict(zip(names, args)) | {key.removeprefix("output_"): value for key, value in kwargs.items()}
        scale, zero = given.pop("scale"), given.pop("zero_point")
        first = next(x for x in leaves(given) if type(x) is Quantized)
        given = map_leaves(lambda x: x.dequantize() if type(x) is Quantized else x, given)
        return first.like(function(*(given[name] for name in names if name in given)), scale, zero)

    return call


def _concatenate(tensors: Sequence[Quantized], dim: int = 0, scale: Any = None, zero_point: Any = None) -> Quantized:
    first = tensors[0]
    whole = torch.cat([x.dequantize() for x in tensors], dim)
    return first.like(whole, first.scale if scale is None else scale, first.zero if zero_point is None else zero_point)


def _to_fixed_range(function: Callable[[Tensor], Tensor], scale: float, zero: int) -> Callable[..., Quantized]:
    """`zero` is for unsigned integers."""
    return lambda x: x.like(function(x.dequantize()), scale, zero + torch.iinfo(x.levels.dtype).min)


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _dropout(x: Quantized, p: float = 0.5, training: bool = True) -> Quantized:
    return refuse("dropout") if training and p else x


def _pad(x: Quantized, pad: Any, mode: str = "constant", value: float | None = None) -> Quantized:
    return refuse("padding with a value") if value else _between_levels(functional.pad)(x, pad, mode)


_ON_LEVELS = {
    *"size dim numel view reshape flatten unflatten squeeze unsqueeze permute transpose t contiguous clone".split(),
    *"detach expand repeat chunk split unbind narrow select index_select pixel_shuffle channel_shuffle".split(),
}
_POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)]
_RESULT = ("scale", "zero_point")
_NORM = ("x", "weight", "bias", "mean", "var", "eps", *_RESULT)
_OPS: dict[str, Callable[..., Any]] = {
    "dequantize": Quantized.dequantize,
    "int_repr": lambda x: x.levels.clone(),
    "q_scale": lambda x: x.scale.item(),
    "q_zero_point": lambda x: x.zero.item(),
    "relu": relu,
    "relu6": _relu6,
    "clamp": _clamp,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _clamp(x, min_val, max_val),
    "sigmoid": _to_fixed_range(torch.sigmoid, 1 / 256, 0),
    "hardsigmoid": _to_fixed_range(functional.hardsigmoid, 1 / 256, 0),
    "tanh": _to_fixed_range(torch.tanh, 2 / 256, 128),
    "mean": _between_levels(torch.mean),
    "cat": _concatenate,
    "dropout": _dropout,
    "pad": _pad,
    **{name: _between_levels(getattr(functional, name)) for name in (*_POOLS, "interpolate")},
    "quantized.relu6": _relu6,
    "quantized.cat": _concatenate,
    "quantized.add": _in_floats(torch.add, "x", "y", *_RESULT),
    "quantized.add_relu": _in_floats(lambda x, y: (x + y).relu(), "x", "y", *_RESULT),
    "quantized.mul": _in_floats(torch.mul, "x", "y", *_RESULT),
    "quantized.matmul": _in_floats(torch.matmul, "x", "y", *_RESULT),
    "quantized.sigmoid": _in_floats(torch.sigmoid, "x", *_RESULT),
    "quantized.softmax": _in_floats(torch.softmax, "x", "dim", *_RESULT),
    "quantized.hardswish": _in_floats(functional.hardswish, "x", *_RESULT),
    "quantized.elu": _in_floats(functional.elu, "x", *_RESULT, "alpha"),
    "quantized.leaky_relu": _in_floats(
        lambda x, slope, _: functional.leaky_relu(x, slope), "x", "slope", "inplace", *_RESULT
    ),
    "quantized.layer_norm": _in_floats(functional.layer_norm, "x", "shape", "weight", "bias", "eps", *_RESULT),
    "quantized.group_norm": _in_floats(functional.group_norm, "x", "groups", "weight", "bias", "eps", *_RESULT),
    **{f"quantized.batch_norm{rank}d": _in_floats(_batch_norm, *_NORM) for rank in (2, 3)},
    **{
        f"quantized.batch_norm{rank}d_relu": _in_floats(lambda *args: _batch_norm(*args).relu(), *_NORM)
        for rank in (2, 3)
    },
}
