"""Programs that hold a backward pass, and an optimiser's update."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxhlo.lower import lower
from fxhlo.options import Options
from fxhlo.program import Program
from fxhlo.training.algorithms import algorithm_for
from fxhlo.training.joint import capture_training
from fxhlo.training.optimizers import TracedOptimizer
from fxhlo.training.step import TrainingStep


def export_gradients(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Program:
    """Import a model that returns a scalar loss, as a program that gives `(loss, {parameter name: gradient})`.

    A parameter whose `.grad` would stay None has no entry.
    """
    settings = Options(**options)
    captured = capture_training(_module(model), args, kwargs, dynamic_shapes, settings)
    return Program(lower(captured, settings), settings.placement)


def export_training_step(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> TrainingStep:
    """Import the forward pass, the backward pass and the update as one program, which gives the loss.

    It trains its own copy of the weights, and reads the learning rate from `optimizer` at each call.
    """
    settings = Options(**options)
    traced = TracedOptimizer(optimizer, algorithm_for(optimizer), _module(model))
    captured = capture_training(model, args, kwargs, dynamic_shapes, settings, traced)
    return TrainingStep(lower(captured, settings), settings.placement, traced)


def _module(model: Any) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, which holds the parameters, not a {type(model).__name__}")
    return model
