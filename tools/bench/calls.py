"""What a call costs beyond its arithmetic: token-by-token decoding, and a program of one op."""

import argparse
import functools
import itertools
import re
import time
from collections.abc import Iterable
from typing import Any

import jax
import torch
from tools.bench import models
from tools.bench.measuring import Figures, interleaved, per_call, timed, verify

import fxhlo

_PROMPT, _NEW_TOKENS, _CACHE_LENGTH = list(range(100, 116)), 32, 128


class _Clock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure_decoding(call: argparse.Namespace) -> Figures:
    """Tokens a second after the first, in `generate` of SmolLM2 at batch 1."""
    model = models.load("SmolLM2-135M", not call.random_weights).to(call.device)
    generator = fxhlo.export_generator(model, max_length=_CACHE_LENGTH)
    prompt = torch.tensor([_PROMPT], device=call.device)
    settings = dict(max_new_tokens=_NEW_TOKENS, min_new_tokens=_NEW_TOKENS, do_sample=False, use_cache=True)
    if not generator.generate(prompt, **settings).equal(model.generate(prompt, **settings)):
        raise AssertionError("fxhlo and eager generate different tokens")

    def step_time(subject: Any) -> float:
        subject.generate(prompt, streamer=(clock := _Clock()), **settings)
        return (clock.times[-1] - clock.times[1]) / (_NEW_TOKENS - 1)

    seconds = interleaved({"fxhlo": lambda: step_time(generator), "eager": lambda: step_time(model)}, 5)
    program, step = generator["decode"], (prompt[:, :1],)
    runtime = program._runtime
    memory = runtime.executables.get(runtime.bind(step, {}).key, lambda: None).loaded.get_compiled_memory_stats()
    return {
        "tokens_per_second": {tool: 1 / step for tool, step in seconds.items()},
        "state_bytes": sum(program.weights[name].nbytes for name in program.signature.state),
        "updated_in_place_bytes": memory.alias_size_in_bytes,
        "scratch_bytes": memory.temp_size_in_bytes,
        "copies": _copies(program, program.compiled_text(*step)),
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
