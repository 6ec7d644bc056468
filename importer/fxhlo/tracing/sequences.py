"""Packed sequences. Torch's kernels read their lengths on the host, so here they are padded and masked."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxhlo.adapters import storage, tracing
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.patching import intercepted


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    packer = _Packer()
    kernels: dict[str, Any] = {"_pack_padded_sequence": packer.pack, "_pad_packed_sequence": packer.pad}
    kernels |= {name: functools.partial(packer.recur, cell) for name, cell in CELLS.items()}
    with contextlib.ExitStack() as undo:
        for name, kernel in kernels.items():
            undo.enter_context(intercepted(tracing.KERNELS, name, kernel))
        undo.enter_context(intercepted(internals.FakeTensor, "__getitem__", packer.item))
        yield


class _Packer:
    def __init__(self) -> None:
        # For each `batch_sizes`, itself and which steps of which sequences there are.
        self._masks: dict[int, tuple[Tensor, Tensor]] = {}

    def pack(self, _: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        assert (lengths > 0).all(), "every sequence needs a length above 0"
        assert (lengths <= x.shape[0]).all(), "a length is beyond the padded sequences"
        assert (lengths[1:] <= lengths[:-1]).all(), "the lengths must descend, unless enforce_sorted=False"
        mask = torch.arange(x.shape[0], device="cpu")[:, None] < lengths
        counts = mask.sum(1)
        batch_sizes = counts[counts > 0]
        self._masks[storage.storage_identity(batch_sizes)] = batch_sizes, mask.to(x.device)
        return x[mask.to(x.device)], batch_sizes

    def item(self, original: Any, x: Tensor, index: Any) -> Tensor:
        """`batch_sizes[0]` is the size of the batch, whatever the lengths are."""
        if self._masks and type(index) is int and index == 0 and storage.storage_identity(x) in self._masks:
            return self._masks[storage.storage_identity(x)][1].shape[1]
        return original(x, index)

    def _mask(self, batch_sizes: Tensor) -> Tensor:
        known = self._masks.get(storage.storage_identity(batch_sizes))
        return known[1] if known else torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]

    def pad(self, _: Any, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, length: Any) -> Any:
        mask = self._mask(batch_sizes)
        padded = _padded(data, mask, fill)
        if not internals.is_same_size(length, mask.shape[0]):
            padded = functional.pad(padded, (0, 0) * data.dim() + (0, length - mask.shape[0]), value=fill)
        return padded.transpose(0, 1) if batch_first else padded, mask.sum(0).cpu()

    def recur(self, cell: Any, original: Any, data: Tensor, *rest: Any) -> Any:
        if not isinstance(rest[3], bool):  # the form for padded input has a number of layers there
            return original(data, *rest)
        batch_sizes, start, weights, has_biases, layers, dropout, is_training, is_bidirectional = rest
        mask, starts = self._mask(batch_sizes), start if isinstance(start, Sequence) else [start]
        x, ends, directions = _padded(data, mask, 0), [], 2 if is_bidirectional else 1
        count = len(weights) // (layers * directions)
        for layer in range(layers):
            outputs = []
            for index in range(layer * directions, (layer + 1) * directions):
                own = list(weights[index * count :][:count])
                own[2:2] = [] if has_biases else [None, None]
                output, end = _run(cell, x, mask, [each[index] for each in starts], own, index % directions == 1)
                outputs.append(output)
                ends.append(end)
            x = functional.dropout(torch.cat(outputs, -1), dropout, is_training and layer < layers - 1)
        return x[mask], *map(torch.stack, zip(*ends))


def _padded(data: Tensor, mask: Tensor, fill: float) -> Tensor:
    return data.new_full((*mask.shape, *data.shape[1:]), fill).index_put((mask,), data)


def _run(cell: Any, x: Tensor, mask: Tensor, state: list[Tensor], weights: list[Any], backwards: bool) -> Any:
    """One layer in one direction. A sequence's state stands still outside its own steps."""
    from_input, from_state, input_bias, state_bias, *projection = weights
    inputs, outputs, steps = functional.linear(x, from_input, input_bias), [], range(x.shape[0])
    for step in steps[::-1] if backwards else steps:
        hidden, *others = cell(inputs[step], functional.linear(state[0], from_state, state_bias), *state)
        hidden = functional.linear(hidden, *projection) if projection else hidden
        state = [torch.where(mask[step, :, None], new, old) for new, old in zip((hidden, *others), state)]
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if backwards else outputs), state


def _lstm(x: Tensor, h: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
    enter, forget, candidate, leave = (x + h).chunk(4, -1)
    memory = forget.sigmoid() * memory + enter.sigmoid() * candidate.tanh()
    return [leave.sigmoid() * memory.tanh(), memory]


def _gru(x: Tensor, h: Tensor, hidden: Tensor) -> list[Tensor]:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = x.chunk(3, -1), h.chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [(hidden - new) * (x_update + h_update).sigmoid() + new]


CELLS = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, hidden: [(x + h).tanh()],
    "rnn_relu": lambda x, h, hidden: [(x + h).relu()],
}
