"""Recurrent layers, each direction as one loop over time, so that the module does not grow with the sequence."""

import functools
from collections.abc import Callable, Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.hlo.products import Setting
from fxhlo_maps.registry import rule

aten = torch.ops.aten

# From the input's share of the gates, the hidden state's share, and the state, to the next state.
Cell = Callable[[Value, Value, Sequence[Value]], list[Value]]


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[1] // count
    return [hlo.slice_axis(x, 1, gate * width, width) for gate in range(count)]


def _lstm(from_input: Value, from_hidden: Value, state: Sequence[Value]) -> list[Value]:
    admit, forget, candidate, emit = _gates(from_input + from_hidden, 4)
    memory = hlo.logistic(forget) * state[1] + hlo.logistic(admit) * hlo.tanh(candidate)
    return [hlo.logistic(emit) * hlo.tanh(memory), memory]


def _gru(from_input: Value, from_hidden: Value, state: Sequence[Value]) -> list[Value]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = _gates(from_input, 3), _gates(from_hidden, 3)
    candidate = hlo.tanh(x_new + hlo.logistic(x_reset + h_reset) * h_new)
    return [candidate + hlo.logistic(x_keep + h_keep) * (state[0] - candidate)]


def _dense(setting: Setting, x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = hlo.dot_general(x, hlo.widen(weight), ([x.rank - 1], [1]), setting=setting)
    return product if bias is None else product + hlo.widen(bias)


def _direction(
    cell: Cell, x: Value, start: Sequence[Value], weights: Sequence[Value], has_biases: bool, backwards: bool
) -> list[Value]:
    """The hidden state at every step, then the final state."""
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias, *projection = rest if has_biases else [None, None, *rest]
    # On the CPU, eager has a kernel for the plain LSTM, and builds the others from matrix products.
    setting: Setting = "rnn" if cell is _lstm and not projection else "matmul"
    dense = functools.partial(_dense, setting if input_weight.dtype == torch.float32 else None)
    from_input, length = dense(x, input_weight, input_bias), x.shape[0]

    def step(index: Value, outputs: Value, *state: Value) -> list[Value]:
        time = (length - 1) - index if backwards else index
        hidden, *memory = cell(
            hlo.select_index(from_input, 0, time), dense(state[0], hidden_weight, hidden_bias), state
        )
        hidden = dense(hidden, *projection) if projection else hidden
        return [hlo.update_slice(outputs, hlo.unsqueeze(hidden, 0), 0, time), hidden, *memory]

    return hlo.for_loop(length, step, [hlo.full((length, *start[0].shape), 0, x.dtype), *start])


def _layers(cell: Cell) -> Callable[..., list[Value]]:
    def run(
        x: Value,
        start: Value | list[Value],
        weights: list[Value],
        has_biases: bool,
        layers: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Value]:
        starts, directions = [start] if isinstance(start, Value) else start, 1 + bidirectional
        each = len(weights) // (layers * directions)
        x = hlo.swap_axes(x, 0, 1) if batch_first else x
        finals = []
        for layer in range(layers):
            if layer and training and dropout:
                kept = hlo.random_uniform(x.shape, x.dtype) >= dropout
                x = hlo.select(kept, x / (1 - dropout), 0)
            outputs = []
            for direction in range(directions):
                index = layer * directions + direction
                state = [hlo.select_index(part, 0, index) for part in starts]
                own = weights[index * each : (index + 1) * each]
                output, *final = _direction(cell, x, state, own, has_biases, backwards=direction == 1)
                outputs.append(output)
                finals.append(final)
            x = hlo.concatenate(outputs, 2)
        return [hlo.swap_axes(x, 0, 1) if batch_first else x, *(hlo.stack(part, 0) for part in zip(*finals))]

    return run


_CELLS: dict[object, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda from_input, from_hidden, _: [hlo.tanh(from_input + from_hidden)],
    aten.rnn_relu.input: lambda from_input, from_hidden, _: [hlo.maximum(from_input + from_hidden, 0)],
}
for _op, _cell in _CELLS.items():
    rule(_op, widen="x start")(_layers(_cell))
