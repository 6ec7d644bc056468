"""Programs that hold a backward pass, and an optimiser's update."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxhlo.lower import lower
from fxhlo.options import Options
from fxhlo.program import Program
from fxhlo.training.algorithms import algorithm_for
from fxhlo.training.joint import JointTrace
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
    trace = JointTrace(model, args, kwargs, dynamic_shapes, settings)
    with trace.recording():
        loss, gradients = trace.differentiate(dict(model.named_parameters()))
    return Program(lower(trace.captured((loss, gradients)), settings), settings.placement)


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
    algorithm = algorithm_for(optimizer)
    trace = JointTrace(model, args, kwargs, dynamic_shapes, settings)
    traced = TracedOptimizer(optimizer, algorithm, model)
    with trace.recording():
        loss, gradients = trace.differentiate(traced.parameters)
        traced.record_update(trace.recorder, gradients)
    return TrainingStep(lower(trace.captured(loss), settings), settings.placement, traced)
