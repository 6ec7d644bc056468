"""Captures a model's forward and backward passes as one graph.

`torch.export` keeps the ops of a forward pass, and forgets what steers autograd: `autograd.Function`s, hooks, inference
mode. So the model itself runs here, on fake tensors, and eager's own autograd differentiates it.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from fxhlo import python_state
from fxhlo.adapters import autograd
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.storage import identity
from fxhlo.capture import Captured, fidelity, lazy_layers
from fxhlo.capture.shape_specs import with_general_sizes, with_small_sizes_fixed
from fxhlo.options import Options
from fxhlo.signature import objects
from fxhlo.signature.structure import as_call
from fxhlo.tracing import trace
from fxhlo.tracing.plan import Plan
from fxhlo.tracing.tape import TapeRecorder
from fxhlo.training.hooks import hooked
from fxhlo.training.optimizers import TracedOptimizer
from fxhlo_maps.errors import UnsupportedError


def capture_training(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    options: Options,
    optimizer: TracedOptimizer | None = None,
    is_single: bool = False,
) -> Captured:
    """Its outputs are the loss and the gradients or, after the update by an `optimizer`, the loss alone."""
    step = functools.partial(_differentiate, model, {*optimizer.parameters} if optimizer else None)
    if optimizer and optimizer.hooks:
        if left_out := [
            name for name, x in model.named_parameters() if x.requires_grad and name not in optimizer.parameters
        ]:
            # Nothing clears its gradient in eager, so what a hook sees of it would grow from step to step.
            raise UnsupportedError(f"the optimiser has a step hook, and does not hold {left_out[0]}; freeze that")
        step = functools.partial(_with_hooks, model, optimizer, step)
    return capture_step(model, step, as_call(args, kwargs), dynamic_shapes, options, optimizer, is_single)


def capture_one_training_path(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, options: Options
) -> Captured:
    """The gradients along the path of these very arguments, which is checked at each call."""
    shapes = with_small_sizes_fixed(model, objects.boxed(as_call(args, kwargs)), dynamic_shapes)
    return capture_training(model, args, kwargs, shapes, options, is_single=True)


def capture_step(
    model: torch.nn.Module,
    step: Callable[..., Any],
    example: Any,
    dynamic_shapes: Any,
    options: Options,
    optimizer: TracedOptimizer | None = None,
    is_single: bool = False,
) -> Captured:
    """`step` calls the model and differentiates it. For an `optimizer`, it gives the loss and the gradients."""
    lazy_layers.initialise(model, model, example, lambda: python_state.unchanged(model))
    parameters = optimizer.parameters if optimizer else dict(model.named_parameters())
    fidelity.refuse_subclasses(model, example := objects.boxed(example))

    sometimes: list[str] = []

    def update(recorder: TapeRecorder, outputs: Any) -> Any:
        if optimizer is None:
            return outputs
        sometimes[:] = [
            name for name in outputs[1] if identity(recorder.fake_of(parameters[name])) in recorder.sometimes
        ]
        optimizer.record_update(recorder, outputs[1])
        return outputs[0]

    trained = [each for each in parameters.values() if each.requires_grad]
    general = with_general_sizes(model, example, dynamic_shapes)
    plan = Plan(has_autograd=True, is_single=is_single)
    captured = trace.capture(model, step, general, dynamic_shapes, options, plan, trained, update)
    if sometimes:
        raise UnsupportedError(
            f"{sometimes[0]} gets a gradient only on some paths, and on the others eager's optimiser would leave "
            "it out. Use export_gradients, or add 0 times it to the loss"
        )
    return captured


def _differentiate(
    model: torch.nn.Module, names: Collection[str] | None, /, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss, and the gradient of each parameter that has one: of these, or else of all."""
    held = model.named_parameters()
    trained = {name: x for name, x in held if x.requires_grad and (names is None or name in names)}
    python_state.require_known(output := model(*args, **kwargs))
    loss = _loss_in(output)
    if any(each.grad is not None for each in trained.values()):
        raise UnsupportedError("the model calls backward() itself, or sets a `.grad`; let it return the loss")
    if names is None:  # the call may have made some
        trained = {name: x for name, x in model.named_parameters() if name in trained or x.requires_grad}
    if not (trained and loss.requires_grad):
        raise UnsupportedError("the loss depends on no parameter that requires a gradient")
    return loss, gradients_of([loss], trained)


def gradients_of(
    ends: Sequence[torch.Tensor], variables: Mapping[str, torch.Tensor], weights: Any = None
) -> dict[str, torch.Tensor]:
    """What `backward()` would add to each `.grad`, which stays as it is."""
    steps = autograd.steps_behind(ends)
    if not any(map(autograd.is_users_function, steps)):
        with internals.without_autocast():
            found = torch.autograd.grad(ends, [*variables.values()], weights, allow_unused=True)
        return {name: gradient for name, gradient in zip(variables, found) if gradient is not None}
    # The backward pass of a reversible block or of a checkpoint calls `backward()` itself.
    leaves = [*variables.values(), *(leaf for step in steps for leaf in autograd.leaves_after(step))]
    before = [x.grad for x in leaves]
    try:
        for x in leaves:
            x.grad = None
        with internals.without_autocast():
            torch.autograd.backward(ends, weights)
        return {name: x.grad for name, x in variables.items() if x.grad is not None}
    finally:
        for x, gradient in zip(leaves, before):
            x.grad = gradient


def _with_hooks(
    model: torch.nn.Module, optimizer: TracedOptimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    loss, gradients = step(*args, **kwargs)
    return loss, hooked(optimizer, dict(model.named_parameters()), gradients)


def _loss_in(output: Any) -> torch.Tensor:
    """The output itself, or its field `loss`, as in `transformers`."""
    loss = output.get("loss", output) if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, torch.Tensor) and loss.is_floating_point() and all(size == 1 for size in loss.shape):
        return loss
    found = (
        f"a {loss.dtype} tensor of shape {list(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
    )
    raise UnsupportedError(f"the model must return a scalar loss, or an output with a field `loss`, but gave {found}")
