"""Each family of ops at a realistic size, over eager's time. This is where a slow lowering or kernel shows."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from tools.bench.measuring import Figures, interleaved, own_process, per_call, timed_with_memory, verify
from tools.bench.models import FirstOutput
from torch import Tensor, linalg, nn, randint, randn
from torch.nn import functional

import fxhlo
from fxhlo.adapters.torch_internals import pytree

Case = Callable[[], tuple[Any, ...]]  # gives a function, and then its arguments


def _causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def _causal_gradients(*inputs: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(_causal(*leaves).square().sum(), leaves)


def _heads(tokens: int) -> list[Tensor]:
    return list(randn(3, 1, 8, tokens, 64))


def _definite(n: int = 256) -> Tensor:
    return (x := randn(n, n)) @ x.T / n + torch.eye(n)


def _image_model(name: str) -> tuple[Any, ...]:
    """With the statistics of its input in its batch norms, or else its activations would dwindle to nothing."""
    model, x = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name)), randn(2, 3, 224, 224)
    torch.optim.swa_utils.update_bn([x], model)
    return FirstOutput(model.eval()), x


CASES: dict[str, Case] = {
    "causal attention, 8 heads, 4,096 tokens": lambda: (_causal, *_heads(4096)),
    "its gradients, 2,048 tokens": lambda: (_causal_gradients, *_heads(2048)),
    "topk, 40 of 128,000": lambda: (lambda x: x.topk(40), randn(1, 128_000)),
    "median of 8,192": lambda: (torch.median, randn(8192)),
    "sort, 64 rows of 4,096": lambda: (functools.partial(torch.sort, stable=True), randn(64, 4096)),
    "unique of 100,000": lambda: (torch.unique, randint(1000, (100_000,))),
    "eigvalsh, 256": lambda: (linalg.eigvalsh, _definite()),
    "svdvals, 256": lambda: (linalg.svdvals, randn(256, 256)),
    "eigvals, 128": lambda: (lambda a: linalg.eigvals(a).abs().amax(), randn(128, 128)),
    "solve, 256": lambda: (linalg.solve, _definite(), randn(256, 16)),
    "cholesky, 256": lambda: (linalg.cholesky, _definite()),
    "qr, 256": lambda: (lambda a: linalg.qr(a).Q.abs(), _definite()),
    "bfloat16 linear, one row of 4,096": lambda: (nn.Linear(4096, 4096).bfloat16(), randn(1, 4096).bfloat16()),
    "bfloat16 linear, 256 rows of 1,024": lambda: (nn.Linear(1024, 1024).bfloat16(), randn(256, 1024).bfloat16()),
    "Conv1d(256, 256, 5)": lambda: (nn.Conv1d(256, 256, 5), randn(2, 256, 1000)),
    "Conv3d(32, 32, 3)": lambda: (nn.Conv3d(32, 32, 3), randn(1, 32, 16, 32, 32)),
    "ConvTranspose2d(128, 64, 4, stride=2)": lambda: (nn.ConvTranspose2d(128, 64, 4, 2), randn(2, 128, 32, 32)),
    "ConvTranspose3d(64, 32, 4, stride=2)": lambda: (nn.ConvTranspose3d(64, 32, 4, 2), randn(1, 64, 8, 16, 16)),
    "MobileNetV2": lambda: _image_model("mobilenet_v2"),
    "ConvNeXt-T": lambda: _image_model("convnext"),
    "max_pool2d": lambda: (nn.MaxPool2d(3, 2, 1), randn(2, 64, 112, 112)),
    "avg_pool2d": lambda: (nn.AvgPool2d(2), randn(2, 64, 112, 112)),
    "bilinear resizing": lambda: (nn.Upsample(scale_factor=2, mode="bilinear"), randn(2, 64, 56, 56)),
    "grid_sample": lambda: (
        functools.partial(functional.grid_sample, align_corners=False),
        randn(2, 32, 64, 64),
        randn(2, 64, 64, 2).tanh(),
    ),
    "group_norm": lambda: (nn.GroupNorm(32, 320), randn(2, 320, 32, 32)),
    "LSTM, 128 steps": lambda: (nn.LSTM(256, 256), randn(128, 8, 256)),
    "embedding_bag": lambda: (nn.EmbeddingBag(100_000, 64), randint(100_000, (512, 32))),
    "index_add": lambda: (
        lambda at, y: y.new_zeros(4096, 64).index_add(0, at, y),
        randint(4096, (32768,)),
        randn(32768, 64),
    ),
    "gather": lambda: (lambda x, at: x.gather(1, at), randn(512, 1024), randint(1024, (512, 1024))),
    "nonzero": lambda: (torch.nonzero, randn(512, 512) > 0),
    "cumsum": lambda: (lambda x: x.cumsum(1), randn(64, 8192)),
    "argmax": lambda: (lambda x: x.argmax(1), randn(8, 128_000)),
    "searchsorted": lambda: (torch.searchsorted, randn(4096).sort().values, randn(65536)),
    "cross_entropy": lambda: (functional.cross_entropy, randn(256, 32000), randint(32000, (256,))),
    "cdist": lambda: (torch.cdist, randn(1024, 64), randn(1024, 64)),
    "rfft": lambda: (torch.fft.rfft, randn(256, 1024)),
    "gelu": lambda: (functional.gelu, randn(256, 3072)),
}


def prepared(name: str, device: str = "cpu") -> dict[str, Callable[[], Any]]:
    """Our call and eager's, which agree."""
    torch.manual_seed(0)
    with torch.device(device):
        function, *inputs = CASES[name]()
    if isinstance(function, nn.Module):
        function.requires_grad_(False)
    model = function if isinstance(function, nn.Module) else lambda *given: function(*given)
    calls = {"fxhlo": fxhlo.export(model, tuple(inputs)), "eager": function}
    for ours, theirs in zip(*(pytree.tree_leaves(call(*inputs)) for call in calls.values()), strict=True):
        verify(ours, theirs)
    return {tool: functools.partial(call, *inputs) for tool, call in calls.items()}


def _attention_memory(tokens: int, gradients: bool) -> float:
    inputs = _heads(tokens)
    program = fxhlo.export(_causal_gradients if gradients else _causal, tuple(inputs))
    program.compiled_text(*inputs)
    return timed_with_memory(lambda: program(*inputs))[1]


def measure_families(call: argparse.Namespace) -> Figures:
    times = {}
    for name in CASES:
        timers = {tool: functools.partial(per_call, work, 0.05) for tool, work in prepared(name, call.device).items()}
        # Eager's threads spin for a while after a call, which would slow whichever came next.
        times[name] = {tool: interleaved({tool: timer}, 7)[tool] for tool, timer in timers.items()}
    memory = {}
    for tokens in (8192, 16384):
        with own_process() as forward, own_process() as backward:
            memory[tokens] = forward(_attention_memory, tokens, False), backward(_attention_memory, tokens, True)
    return {"times": times, "attention_memory": memory}
