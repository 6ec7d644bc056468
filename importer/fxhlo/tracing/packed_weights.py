"""`torch.ao`'s dynamically quantised `Linear`, whose weights lie packed inside a C++ object."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.ao.nn.intrinsic.quantized.dynamic import LinearReLU
from torch.ao.nn.quantized.dynamic import Linear

from fxhlo.adapters import tracing
from fxhlo.adapters.patching import intercepted
from fxhlo.capture import Source
from fxhlo.signature import Role
from fxhlo.tracing.recorder import ModelRecorder
from fxhlo_maps.errors import UnsupportedError

_LEAST_SCALE = 6.1e-5  # below it, torch widens the range


@contextlib.contextmanager
def allowed(recorder: ModelRecorder, model: torch.nn.Module) -> Iterator[None]:
    layers = {layer: _lend(recorder, path, layer) for path, layer in model.named_modules() if isinstance(layer, Linear)}

    def forward(original: Any, layer: Linear, x: Tensor) -> Tensor:
        if layer not in layers:
            raise UnsupportedError("a quantised layer must be a submodule of the model")
        result = _linear(x, 127 if (layer.version or 0) >= 4 or isinstance(layer, LinearReLU) else 255, **layers[layer])
        return result.relu() if isinstance(layer, LinearReLU) else result

    with intercepted(Linear, "forward", forward), intercepted(LinearReLU, "forward", forward):
        yield


def _lend(recorder: ModelRecorder, path: str, layer: Linear) -> dict[str, Tensor]:
    with tracing.in_eager():
        weight, bias = layer.weight(), layer.bias()
        if not weight.is_quantized:
            parts = {"weight": weight.half()}
        elif weight.qscheme() == torch.per_tensor_affine:
            scale, zero = torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point())
            parts = {"weight": weight.int_repr(), "scale": scale, "zero": zero}
        else:
            scale, zero = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
            parts = {"weight": weight.int_repr(), "scale": scale, "zero": zero}
        parts |= {} if bias is None else {"bias": bias.detach()}
    lend = functools.partial(Source, role=Role.BUFFER)
    return {name: recorder.stand_in(lend(f"{path}.{name}".lstrip("."), example=x)) for name, x in parts.items()}


def _linear(x: Tensor, top: int, weight: Tensor, scale: Any = None, zero: Any = None, bias: Any = None) -> Tensor:
    """The input is quantised to 0..`top` over its own range, which includes 0."""
    if scale is None:
        return torch.nn.functional.linear(x, weight.float(), bias)
    low, high = x.min().clamp(max=0).double(), x.max().clamp(min=0).double()
    step = torch.where(high > low, (high - low) / top, 0.1)
    offset = (-low / step).clamp(0, top).round()
    step = step.clamp(min=_LEAST_SCALE).float()
    levels = (x * (1 / step) + offset.float()).round().clamp(0, top) - offset.float()
    products = levels.int() @ (weight.int() - zero.int().reshape(-1, 1)).T
    result = products.float() * (step * scale)
    return result if bias is None else result + bias
