"""What a call costs beyond its arithmetic: token-by-token decoding, and a program of one op."""

import argparse
import functools
import itertools
import re
import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import torch
from tools.bench import models
from tools.bench.measuring import Figures, interleaved, per_call, timed, verify

import fxhlo

_EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "generate.py"
_PROMPT, _NEW_TOKENS, _CACHE_LENGTH = list(range(100, 116)), 32, 128


def measure_decoding(call: argparse.Namespace) -> Figures:
    """Tokens a second for SmolLM2 at batch 1, with both sides on transformers' static cache."""
    example = runpy.run_path(str(_EXAMPLE))
    model = models.load("SmolLM2-135M", not call.random_weights).to(call.device)
    with torch.device(call.device):
        decoder = example["with_static_cache"](model, _CACHE_LENGTH)
        program = example["import_decoder"](decoder, _CACHE_LENGTH)
        tokens = example["generate"](program, _PROMPT, _NEW_TOKENS)
        if tokens != example["generate"](decoder, _PROMPT, _NEW_TOKENS):
            raise AssertionError("fxhlo and eager generate different tokens")
        steps = [
            dict(input_ids=torch.tensor([[token]]), cache_position=torch.tensor([position]))
            for position, token in enumerate(tokens, len(_PROMPT))
        ]

    def step_time(function: fxhlo.Program) -> float:
        return timed(lambda: [int(function(**step).argmax()) for step in steps])[0] / len(steps)

    seconds = interleaved({"fxhlo": lambda: step_time(program), "eager": lambda: step_time(decoder)}, 5)
    runtime = program._runtime
    memory = runtime.executables.get(runtime.bind((), steps[0]).key, lambda: None).loaded.get_compiled_memory_stats()
    return {
        "tokens_per_second": {tool: 1 / step for tool, step in seconds.items()},
        "state_bytes": sum(program.weights[name].nbytes for name in program.signature.state),
        "updated_in_place_bytes": memory.alias_size_in_bytes,
        "scratch_bytes": memory.temp_size_in_bytes,
        "copies": _copies(program, program.compiled_text(**steps[0])),
    }


def _copies(program: fxhlo.Program, compiled: str) -> int:
    """How many ops copy or transpose something with the axes of a weight matrix or of a layer's cache."""

    def axes(shape: Iterable[Any]) -> tuple[int, ...]:
        return tuple(sorted(size for size in map(int, shape) if size > 1))

    held = {axes(slot.shape) for slot in program.signature.arguments if slot.is_weight}
    moved = [axes(shape.split(",")) for shape in re.findall(r"\[([\d,]+)\]\S* (?:copy|transpose)\(", compiled)]
    return sum(len(shape) > 1 and shape in held for shape in moved)


def measure_overhead(call: argparse.Namespace) -> Figures:
    """Seconds for one call of `x + 1` on 16 numbers, up to the finished result."""
    x, *rest = (torch.randn(16, device=call.device) for _ in range(9))
    program, jitted, array = fxhlo.export(lambda x: x + 1, (x,)), jax.jit(lambda x: x + 1), jax.numpy.ones(16)
    device, others = program._runtime.backend, itertools.cycle(rest)
    executable = device.executable(program._runtime.static_call((x,), {})[0])
    calls = {
        "fxhlo": lambda: program(x),
        "fxhlo, a tensor at another address each time": lambda: program(next(others)),
        "DLPack and PJRT, with no checks": lambda: device.get(executable([device.put(x)])[0], x.device),
        "jax.jit on a JAX array": lambda: jitted(array).block_until_ready(),
        "jax.jit from and to a tensor": lambda: torch.from_dlpack(jitted(jax.dlpack.from_dlpack(x))),
    }
    seconds = interleaved({name: functools.partial(per_call, work, 0.05) for name, work in calls.items()}, 15)
    for each in (x, x, *rest):
        verify(program(each.neg_()), each + 1)
    return seconds


def measure_peak(call: argparse.Namespace) -> Figures:
    """Floating-point operations a second in one large float32 matrix product, the most that a model could reach."""
    size = 2048 if call.device == "cpu" else 8192
    x = torch.randn(size, size, device=call.device)
    program = fxhlo.export(torch.matmul, (x, x))
    return {"operations_per_second": 2 * size**3 / min(timed(lambda: program(x, x))[0] for _ in range(10))}
