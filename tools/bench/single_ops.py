"""One op at a time, against eager and against the lowering that first comes to mind."""

import argparse
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tools.bench.measuring import Figures, interleaved, per_call, verify
from torch import Tensor
from torch.nn import functional

import fxhlo

# Activations of MiniLM, SmolLM2, GPT-2, ViT-base and Llama-3-8B, as (batch, tokens, width).
_HIDDEN = [(2, 128, 384), (2, 128, 576), (1, 1024, 768), (2, 197, 768), (8, 197, 768), (1, 512, 4096)]
# Their attention, as (batch, heads, tokens, width of a head).
_HEADS = [(2, 12, 128, 32), (2, 9, 128, 64), (1, 12, 512, 64), (2, 12, 197, 64), (1, 32, 256, 128)]
_SCORES = [(batch, heads, tokens, tokens) for batch, heads, tokens, _ in _HEADS]
_VOCABULARIES = [(30522, 384), (49152, 576), (50257, 768)]


class Case(NamedTuple):
    function: Callable[..., Tensor]
    naive: Callable[..., Tensor]
    inputs: Callable[[], Sequence[tuple[Tensor, ...]]]


def _positive(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype = torch.float32) -> Callable[[], Any]:
    return lambda: [((torch.rand(shape) + 0.5).to(dtype),) for shape in shapes]


def _flip_by_gather(x: Tensor) -> Tensor:
    return x.index_select(-1, torch.arange(x.shape[-1] - 1, -1, -1, device=x.device))


def _tril_by_stored_mask(x: Tensor) -> Tensor:
    return torch.where(torch.tensor(np.tri(*x.shape[-2:], dtype=np.bool_), device=x.device), x, 0)


def _embedding_by_elements(ids: Tensor, table: Tensor) -> Tensor:
    return table.gather(0, ids.reshape(-1, 1).expand(-1, table.shape[1])).reshape(*ids.shape, -1)


def _softmax_by_logarithm(x: Tensor) -> Tensor:
    return (x - x.logsumexp(-1, keepdim=True)).exp()


def _layer_norm_by_formula(x: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt()


CASES = {
    "rsqrt f32": Case(torch.rsqrt, lambda x: 1 / x.sqrt(), _positive(_HIDDEN)),
    "rsqrt f16": Case(torch.rsqrt, lambda x: 1 / x.sqrt(), _positive(_HIDDEN, torch.float16)),
    "flip": Case(lambda x: x.flip(-1), _flip_by_gather, _positive(_HIDDEN)),
    "tril": Case(torch.tril, _tril_by_stored_mask, _positive(_SCORES)),
    "embedding": Case(
        functional.embedding,
        _embedding_by_elements,
        lambda: [
            (torch.randint(rows, shape), torch.randn(rows, width))
            for (rows, width), shape in itertools.product(_VOCABULARIES, [(2, 128), (8, 512)])
        ],
    ),
    "einsum": Case(
        lambda q, k: torch.einsum("bhqd,bhkd->bhqk", q, k),
        lambda q, k: (q[..., None, :] * k[..., None, :, :]).sum(-1),
        lambda: [(torch.randn(shape), torch.randn(shape)) for shape in _HEADS],
    ),
    "expand": Case(
        lambda x: x[:, :, None].expand(-1, -1, 4, -1, -1).contiguous(),
        lambda x: torch.stack([x] * 4, 2),
        _positive(_HEADS),
    ),
    "softmax": Case(lambda x: x.softmax(-1), _softmax_by_logarithm, _positive(_SCORES)),
    "layer norm": Case(lambda x: functional.layer_norm(x, x.shape[-1:]), _layer_norm_by_formula, _positive(_HIDDEN)),
}


def _times(case: Case, inputs: tuple[Tensor, ...]) -> dict[str, float]:
    program = fxhlo.export(case.function, inputs)
    device = program._runtime.backend
    executable, arrays = device.executable(program._runtime.static_call(inputs, {})[0]), [*map(device.put, inputs)]
    calls: dict[str, Callable[[], Any]] = {
        "fxhlo": functools.partial(program, *inputs),
        "XLA": lambda: device.wait(executable(arrays)[0]),
        "naive": functools.partial(fxhlo.export(case.naive, inputs), *inputs),
        "eager": functools.partial(case.function, *inputs),
    }
    for name in ("fxhlo", "naive"):
        verify(calls[name](), calls["eager"]())
    timers = {name: functools.partial(per_call, work, 0.01) for name, work in calls.items()}
    # Eager's threads spin for a while after a call, which would slow whichever came next.
    eager = interleaved({"eager": timers.pop("eager")}, 7)
    return eager | interleaved(timers, 7)


def measure_ops(call: argparse.Namespace) -> Figures:
    """For each op, the 20th, 50th and 80th percentile over its shapes of how many times faster ours is."""
    figures = {}
    for name, case in CASES.items():
        times = [_times(case, tuple(x.to(call.device) for x in inputs)) for inputs in case.inputs()]
        figures[name] = {
            f"{ours} over {other}": np.percentile([each[other] / each[ours] for each in times], [20, 50, 80]).tolist()
            for ours, other in (("fxhlo", "eager"), ("XLA", "eager"), ("fxhlo", "naive"))
        }
    return figures
