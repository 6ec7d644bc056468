"""What `gradients=True` checks: a model's outputs, and with them its gradients."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fxhlo import python_state
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Captured, exporting
from fxhlo.options import Options
from fxhlo.training.joint import capture_step, gradients_of
from fxhlo_maps.errors import UnsupportedError


def capture(model: Any, example: Any, dynamic_shapes: Any, options: Options) -> tuple[Captured, Callable[..., Any]]:
    """Also gives the same computation in eager."""
    if isinstance(model, torch.export.ExportedProgram):
        raise TypeError("gradients=True needs the model itself: an ExportedProgram has lost what steers autograd")
    owner = python_state.owner_of(model)
    module = model if model is owner else exporting.as_module(model, owner)
    step = functools.partial(_with_gradients, module)
    captured = capture_step(module, step, example, dynamic_shapes, options)
    if owner is not None and owner is not model:
        exporting.name_from_owner(captured)
        captured.model = owner
    return captured, step


@torch.enable_grad()
def _with_gradients(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Of the parameters or, if there is none to train, of the float inputs."""
    variables = {name: each for name, each in module.named_parameters() if each.requires_grad}

    def variable(x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point() or x.is_complex():
            return variables.setdefault(f"input{len(variables)}", x.detach().requires_grad_()).clone()
        return x

    args, kwargs = (args, kwargs) if variables else pytree.tree_map_only(torch.Tensor, variable, (args, kwargs))
    outputs = module(*args, **kwargs)
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    ends = [x for x in pytree.tree_leaves(outputs if loss is None else loss) if getattr(x, "requires_grad", False)]
    if not ends:
        raise UnsupportedError("gradients=True, but no output depends on a parameter that requires one, or on an input")
    # With equal weights for all elements, the gradient of a softmax or a norm would be 0.
    weights = [x.detach() * x.detach() if x.dim() else torch.ones_like(x) for x in ends]
    if variables.keys() & dict(module.named_parameters()):
        variables = {name: x for name, x in module.named_parameters() if x.requires_grad}  # the call may make some
    return {"value": outputs, "gradient": gradients_of(ends, variables, weights)}
