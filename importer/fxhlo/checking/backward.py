"""What `gradients=True` checks: a model's outputs, and with them its gradients."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxhlo import python_state
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Captured, exporting
from fxhlo.capture.shape_specs import with_small_sizes_fixed
from fxhlo.options import Options
from fxhlo.signature import objects
from fxhlo.signature.structure import as_call
from fxhlo.training.joint import capture_step, gradients_of
from fxhlo_maps.errors import UnsupportedError


def capture(model: Any, args: Any, kwargs: Any, shapes: Any, options: Options, is_single: bool = False) -> Captured:
    if isinstance(model, torch.export.ExportedProgram):
        raise TypeError("gradients=True needs the model itself: an ExportedProgram has lost what steers autograd")
    module, owner = _as_module(model), python_state.owner_of(model)
    step = functools.partial(_with_gradients, module, ())
    captured = capture_step(module, step, as_call(args, kwargs), shapes, options, is_single=is_single)
    if owner is not None and owner is not model:
        exporting.name_from_owner(captured)
        captured.model = owner
    return captured


def capture_one_path(model: Any, args: Any, kwargs: Any, shapes: Any, options: Options) -> Captured:
    shapes = with_small_sizes_fixed(model, objects.boxed(as_call(args, kwargs)), shapes)
    return capture(model, args, kwargs, shapes, options, is_single=True)


def in_eager(model: Any, captured: Captured) -> Callable[..., Any]:
    _, gradients = captured.structure.outputs.children()
    return functools.partial(_with_gradients, _as_module(model), gradients.context)


def _as_module(model: Any) -> torch.nn.Module:
    owner = python_state.owner_of(model)
    return model if model is owner else exporting.as_module(model, owner)


@torch.enable_grad()
def _with_gradients(module: torch.nn.Module, traced: Sequence[str], /, *args: Any, **kwargs: Any) -> Any:
    """Of the parameters or, if there is none to train, of the float inputs.

    Those that were `traced`, and that this call's path leaves out, get zeros as in the module.
    """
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
    zeros = {name: torch.zeros_like(variables[name]) for name in traced}
    return {"value": outputs, "gradient": zeros | gradients_of(ends, variables, weights)}
