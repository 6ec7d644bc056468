"""Import, first result and warm calls, with each tool in a process of its own."""

import argparse
import contextlib
import functools
import tempfile
from typing import Any

import torch
from tools.bench import models
from tools.bench.contenders import BASELINES, IMPORTERS, Contender
from tools.bench.measuring import Figures, interleaved, own_process, per_call, timed, timed_with_memory, verify
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

_ROUNDS = 25  # with 15, a shared machine moved one model's ratio by a quarter between runs
_kept: dict[str, Any] = {}  # in a worker: its model, its input and its function


def _load(name: str, call: argparse.Namespace) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.backends.cudnn.allow_tf32 = False  # every contender works in full float32
    model = models.load(name, not call.random_weights).to(call.device)
    _kept.update(model=model, x=models.example(model).to(call.device))
    return _kept["model"], _kept["x"]


def _load_libraries(contender: Contender, device: str = "cpu") -> None:
    """Take a toy through the same steps, so that no import statement is timed."""
    toy = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)).to(device).requires_grad_(False)
    x = torch.ones(2, 4, device=device)
    contender.start(contender.convert(torch.export.export(toy, (x,))))(x)


def _failure(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:100]}"


def _first_result(name: str, tool: str, call: argparse.Namespace, options: dict[str, Any] | None = None) -> Figures:
    model, x = _load(name, call)
    figures: Figures = {}
    try:
        if tool in BASELINES:
            _kept["function"] = function = BASELINES[tool](models.FirstOutput(model))
            figures["first"], result = timed(lambda: function(x))
        else:
            contender, program = IMPORTERS[tool], models.exported(model, x)
            _load_libraries(contender, call.device)
            figures["import"], figures["memory"], module = timed_with_memory(
                lambda: contender.convert(program, **options or {})
            )
            start, _kept["function"] = timed(lambda: contender.start(module))
            run, result = timed(lambda: _kept["function"](x))
            figures["first"] = figures["import"] + start + run
        verify(result, model(x)[0])
    except Exception as error:
        return {"failed": _failure(error)}
    return figures


def _warm_call() -> float:
    return per_call(lambda: _kept["function"](_kept["x"]), 0.3)


def _dynamic_import(tool: str) -> Figures:
    """A peer's time counts even if XLA could not run its module. Ours is run at another size."""
    model, x = _kept["model"], _kept["x"]
    program = models.exported(model, x, dynamic=True)
    try:
        seconds, module = timed(lambda: IMPORTERS[tool].convert(program))
    except Exception as error:
        return {"dynamic_failed": _failure(error)}
    if tool == "fxhlo":
        other = torch.cat([x, x[:1]])[:, : None if x.is_floating_point() else 17]
        verify(module(other), model(other)[0])
    return {"dynamic_import": seconds}


def _operations() -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        _kept["model"](_kept["x"])
    return counter.get_total_flops()


def measure_model(name: str, call: argparse.Namespace) -> Figures:
    importers = [tool for tool in call.tools if tool in IMPORTERS]
    with contextlib.ExitStack() as stack:
        workers = {tool: stack.enter_context(own_process()) for tool in call.tools}
        figures = {tool: worker(_first_result, name, tool, call) for tool, worker in workers.items()}
        calls = {
            tool: functools.partial(workers[tool], _warm_call) for tool in workers if "failed" not in figures[tool]
        }
        for tool, seconds in interleaved(calls, _ROUNDS).items():
            figures[tool]["call"] = seconds
        figures["fxhlo"]["operations"] = workers["fxhlo"](_operations)
        for tool in importers:
            figures[tool] |= workers[tool](_dynamic_import, tool)
    return figures


def measure_models(call: argparse.Namespace) -> Figures:
    return {name: measure_model(name, call) for name in call.models}


def measure_cache(call: argparse.Namespace) -> Figures:
    """Import to first result in a process that fills the compilation cache, and in one that finds it filled."""
    figures: Figures = {}
    for name in call.models:
        with tempfile.TemporaryDirectory() as folder:
            for stage in ("empty", "filled"):
                with own_process() as worker:
                    figures.setdefault(name, {})[stage] = worker(_first_result, name, "fxhlo", call, {"cache": folder})
    return figures


def _import_llama(layers: int, dynamic: bool) -> Figures:
    model = models.llama(layers)
    program = models.exported(model, models.example(model), dynamic)
    _load_libraries(IMPORTERS["fxhlo"])
    seconds, memory, _ = timed_with_memory(lambda: IMPORTERS["fxhlo"].convert(program))
    return {"nodes": len(program.graph.nodes), "import": seconds, "memory": memory}


def measure_growth(call: argparse.Namespace) -> Figures:
    figures = {}
    for dynamic in (False, True):
        for layers in (12, 120):
            with own_process() as worker:
                figures[f"{layers} layers{', dynamic' * dynamic}"] = worker(_import_llama, layers, dynamic)
    return figures
