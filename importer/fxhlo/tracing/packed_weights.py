"""`torch.ao`'s quantised layers, whose weights lie packed inside C++ objects. Their products are of integers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fxhlo.adapters import packed, tracing
from fxhlo.capture import Source
from fxhlo.capture.graphs import leaves, map_leaves
from fxhlo.signature import Role
from fxhlo.tracing import quantized
from fxhlo.tracing.quantized import Quantized
from fxhlo.tracing.recorder import ModelRecorder
from fxhlo.tracing.sequences import CELLS
from fxhlo_maps.decompositions.observers import LEAST_SCALE
from fxhlo_maps.errors import UnsupportedError


class _Layer(NamedTuple):
    """A weight of float16 has no scale. A scale and a zero point are for the whole weight, or for each row."""

    settings: dict[str, Any]
    weight: Tensor
    weight_scale: Any = None
    weight_zero: Any = None
    bias: Any = None

    def centred(self) -> Tensor:
        return self.weight.int() - self.weight_zero.int().reshape(-1, *[1] * (self.weight.dim() - 1))


@contextlib.contextmanager
def allowed(recorder: ModelRecorder, model: torch.nn.Module) -> Iterator[None]:
    layers = {id(each): _lend(recorder, path, each) for path, each in packed.packed_objects(model)}
    with quantized.allowed(), _Kernels(layers) if layers else contextlib.nullcontext():
        yield


def _lend(recorder: ModelRecorder, path: str, held: Any) -> list[_Layer]:
    def lent(layer: str, name: str, tensor: Tensor) -> Tensor:
        return recorder.stand_in(Source(".".join(filter(None, (path, layer, name))), Role.BUFFER, tensor))

    with tracing.in_eager():
        found = {layer: (each.settings, _parts(each)) for layer, each in packed.unpacked(held).items()}
    return [
        _Layer(settings, **{name: lent(layer, name, x) for name, x in parts.items()})
        for layer, (settings, parts) in found.items()
    ]


def _parts(layer: packed.Unpacked) -> dict[str, Tensor]:
    weight, parts = layer.weight, {} if layer.bias is None else {"bias": layer.bias.detach()}
    if not weight.is_quantized:
        return {"weight": weight.half()} | parts
    if weight.qscheme() == torch.per_tensor_affine:
        scale, zero = torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point())
    else:
        scale, zero = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
    levels = weight.int_repr().contiguous()
    levels = levels.reshape(weight.shape[0], -1) if layer.settings.get("bits") == 4 else levels
    return {"weight": levels, "weight_scale": scale, "weight_zero": zero} | parts


class _Kernels(torch.overrides.TorchFunctionMode):
    def __init__(self, layers: Mapping[int, list[_Layer]]) -> None:
        super().__init__()
        self._layers = layers

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(type(each) is torch.ScriptObject for each in leaves(args)):
            return function(*args, **kwargs or {})
        if function.__name__ not in _KERNELS:
            raise UnsupportedError(f"{function.__name__} keeps its weights in a C++ object, and cannot be imported")
        return _KERNELS[function.__name__](*map_leaves(self._unpacked, args), **kwargs or {})

    def _unpacked(self, leaf: Any) -> Any:
        if type(leaf) is not torch.ScriptObject:
            return leaf
        if not (layers := self._layers.get(id(leaf))):
            raise UnsupportedError("a quantised layer must be a submodule of the model")
        return layers[0] if len(layers) == 1 else layers


def _requantized(products: Tensor, x: Quantized, layer: _Layer, scale: Any, zero: Any, after: int = 0) -> Quantized:
    """The channels have `after` axes after them."""
    scale, zero = quantized.parameters(scale, zero)
    unit = (x.scale * layer.weight_scale).reshape(-1, *[1] * after)
    total = products.float() if layer.bias is None else products.float() + layer.bias.reshape(-1, *[1] * after) / unit
    return quantized.rounded(total * (unit / scale), scale, zero, x.levels.dtype)


def _linear(x: Quantized, layer: _Layer, scale: Any, zero: Any) -> Quantized:
    return _requantized(x.centred() @ layer.centred().T, x, layer, scale, zero)


def _convolution(x: Quantized, layer: _Layer, scale: Any, zero: Any) -> Quantized:
    """One along a single axis is packed as one along two."""
    if x.ndim < layer.weight.dim():
        return _convolution(x[:, :, None], layer, scale, zero)[:, :, 0]
    rank, is_transposed = x.ndim - 2, "output_padding" in layer.settings
    if is_transposed and layer.weight_scale.dim():
        quantized.refuse("a transposed convolution with a scale for each channel")
    convolve = getattr(functional, f"conv{'_transpose' * is_transposed}{rank}d")
    return _requantized(convolve(x.centred(), layer.centred(), **layer.settings), x, layer, scale, zero, rank)


def _dynamic_linear(x: Tensor, layer: _Layer, reduce_range: bool = False) -> Tensor:
    """The input is quantised over its own range, which includes 0."""
    if layer.weight_scale is None:
        return functional.linear(x, layer.weight.float(), layer.bias)
    top = 127 if layer.settings.get("reduce_range", reduce_range) else 255
    low, high = x.min().clamp(max=0).double(), x.max().clamp(min=0).double()
    step = torch.where(high > low, (high - low) / top, 0.1)
    offset = (-low / step).clamp(0, top).round()
    step = step.clamp(min=LEAST_SCALE).float()
    levels = (x * (1 / step) + offset.float()).round().clamp(0, 255) - offset.float()
    result = (levels.int() @ layer.centred().T).float() * (step * layer.weight_scale)
    return result if layer.bias is None else result + layer.bias


def _cell(kind: str, x: Tensor, state: Any, from_input: _Layer, from_state: _Layer, *biases: Any) -> Any:
    state = state if kind == "lstm" else [state]
    cell: Any = CELLS[kind]
    results = cell(_dynamic_linear(x, from_input, True), _dynamic_linear(state[0], from_state, True), *state)
    return tuple(results) if kind == "lstm" else results[0]


def _recurrent(kind: str, x: Tensor, start: Any, cells: Sequence[Any], *settings: Any, **storage: Any) -> Any:
    """As in eager, a layer quantises all its inputs at once, and its state at each step."""
    if len(settings) != 6 or isinstance(cells, Tensor) or not isinstance(settings[0], bool):
        raise UnsupportedError("a quantised recurrent layer cannot be imported with a packed sequence; pad it")
    _, layers, dropout, is_training, is_bidirectional, batch_first = settings
    x, starts, ends = x.transpose(0, 1) if batch_first else x, start if kind == "lstm" else [start], []
    directions = 2 if is_bidirectional else 1
    cell: Any = CELLS[kind]
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            (from_input, from_state), state, hidden = cells[index], [each[index] for each in starts], []
            order = slice(None, None, -1 if index % directions else 1)
            for step in _dynamic_linear(x, from_input).unbind()[order]:
                state = cell(step, _dynamic_linear(state[0], from_state), *state)
                hidden.append(state[0])
            outputs.append(torch.stack(hidden[order]))
            ends.append(state)
        x = functional.dropout(torch.cat(outputs, -1), dropout, is_training and layer < layers - 1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends))


def _rows(table: _Layer, indices: Tensor) -> Tensor:
    """Only the rows that are read are widened."""
    levels = functional.embedding(indices, table.weight)
    scale = table.weight_scale[indices][..., None]
    least = -table.weight_zero[indices][..., None] * scale
    if table.settings["bits"] == 4:  # such a table keeps these two in float16
        levels, scale, least = torch.stack([levels & 15, levels >> 4], -1).flatten(-2), scale.half(), least.half()
    return levels.float() * scale + least


def _bags(
    table: _Layer, indices: Tensor, offsets: Any, by_frequency: bool, mode: int, pruned: bool, *rest: Any
) -> Tensor:
    """Eager sums, whatever the mode."""
    weights, mapping, has_last_offset = rest
    if pruned or mapping is not None:
        raise UnsupportedError("a pruned quantised embedding bag cannot be imported")
    rows = _rows(table, indices.flatten())
    places = torch.arange(rows.shape[0], dtype=indices.dtype).view(indices.shape)
    return functional.embedding_bag(
        places, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=has_last_offset
    )


def _with_relu(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: kernel(*args, **kwargs).relu()


_KERNELS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "linear_relu": _with_relu(_linear),
    **{f"conv{kind}{rank}d": _convolution for kind in ("", "_transpose") for rank in (1, 2, 3)},
    **{f"conv{rank}d_relu": _with_relu(_convolution) for rank in (1, 2, 3)},
    **{f"linear_dynamic{form}": _dynamic_linear for form in ("", "_fp16")},
    **{f"linear_relu_dynamic{form}": _with_relu(_dynamic_linear) for form in ("", "_fp16")},
    **{f"quantized_{kind}": functools.partial(_recurrent, kind) for kind in ("lstm", "gru")},
    **{f"quantized_{kind}_cell_dynamic": functools.partial(_cell, kind) for kind in CELLS},
    **dict.fromkeys(("embedding_byte", "embedding_4bit"), _rows),
    **dict.fromkeys(("embedding_bag_byte", "embedding_bag_4bit"), _bags),
}
