"""Clocks, memory, checking, and processes that stay alive between measurements."""

import contextlib
import ctypes
import gc
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

Figures = dict[str, Any]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def _status(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def timed_with_memory(work: Callable[[], Any]) -> tuple[float, float, Any]:
    """Seconds, the MB by which the resident peak rose, and the result. Linux only."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the work would hide in memory that earlier steps freed
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = _status("VmRSS")
    seconds, result = timed(work)
    return seconds, _status("VmHWM") - before, result


def interleaved(calls: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each. They take turns, so that a slow spell of the machine falls on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(call())
    return {name: statistics.median(times) for name, times in samples.items()}


def per_call(work: Callable[[], Any], seconds: float) -> float:
    """The mean time of calls repeated for about this long, after one that wakes the caches and the threads."""
    count = max(1, round(seconds / timed(work)[0]))

    def repeat() -> None:
        for _ in range(count):
            work()

    return timed(repeat)[0] / count


def verify(actual: torch.Tensor, expected: torch.Tensor) -> None:
    is_inexact = expected.is_floating_point() or expected.is_complex()
    tolerance = max(2e-4, 8 * torch.finfo(expected.dtype).eps) if is_inexact else 0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())


@contextlib.contextmanager
def own_process() -> Iterator[Callable[..., Any]]:
    """Gives a function that makes calls in one fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()
