"""What padding to a bound costs in one call, and what it saves over many lengths."""

import argparse
import functools
from typing import Any

import torch
from tools.bench import models
from tools.bench.measuring import Figures, interleaved, per_call, timed, verify

import fxhlo

_ROUNDS, _LENGTHS, _BOUNDS = 11, range(8, 128, 4), [32, 64, 128]


def _dynamic(model: torch.nn.Module, x: torch.Tensor, **axes: int) -> fxhlo.Program:
    return fxhlo.export(models.FirstOutput(model), (x,), dynamic_shapes=({at: name for name, at in axes.items()},))


def _at_the_bound(name: str, call: argparse.Namespace) -> Figures:
    model = models.load(name, not call.random_weights).to(call.device)
    x = models.example(model).to(call.device)
    axes = dict(batch=0) if x.is_floating_point() else dict(batch=0, length=1)
    programs = {
        "static": fxhlo.import_program(models.exported(model, x)),
        "bounded": _dynamic(model, x, **axes).bounded(**{size: x.shape[at] for size, at in axes.items()}),
    }
    verify(programs["bounded"](x), programs["static"](x))
    calls = {kind: functools.partial(per_call, functools.partial(each, x), 0.3) for kind, each in programs.items()}
    return interleaved(calls, _ROUNDS)


def _many_lengths(call: argparse.Namespace) -> Figures:
    """From the dynamic program to the last result, so bounding and compiling count."""
    model = models.load("SmolLM2-135M", not call.random_weights).to(call.device)
    x = models.example(model)[:1].to(call.device)
    dynamic = _dynamic(model, x, length=1)

    def last_logits(program: Any) -> torch.Tensor:
        return torch.cat([program(x[:, :length])[:, -1].clone() for length in _LENGTHS])

    bounded, ours = timed(lambda: last_logits(dynamic.bounded(length=_BOUNDS)))
    seconds, theirs = timed(lambda: last_logits(dynamic))
    verify(ours, theirs)
    return {"dynamic": seconds, "bounded": bounded}


def measure_bounds(call: argparse.Namespace) -> Figures:
    return {"calls": {name: _at_the_bound(name, call) for name in call.models}, "lengths": _many_lengths(call)}
