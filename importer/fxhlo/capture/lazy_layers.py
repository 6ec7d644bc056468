"""Gives `nn.LazyLinear` and its kin their weights, as a first call would, and changes nothing else."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import UninitializedBuffer
from torch.nn.modules.lazy import LazyModuleMixin

from fxhlo.adapters import torch_internals as internals


def initialise(model: Any, owner: torch.nn.Module | None, example: Any, unchanged: Callable[[], Any]) -> None:
    """A copy of the model runs in eager, and shows each layer its inputs. `unchanged` puts back Python's state."""
    modules = owner.modules() if owner is not None else ()
    lazy = [each for each in modules if isinstance(each, LazyModuleMixin) and each.has_uninitialized_params()]
    if owner is None or not lazy:
        return
    example = internals.pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, example)
    # Torch cannot copy these.
    empty = [each for layer in lazy for each in layer.buffers() if isinstance(each, UninitializedBuffer)]
    copies: dict[int, Any] = {id(each): UninitializedBuffer(False, each.device, each.dtype) for each in empty}
    twin, twins, (args, kwargs) = copy.deepcopy((model, lazy, example), copies)
    inputs: dict[torch.nn.Module, Any] = {}

    def note(layer: torch.nn.Module, _: Any, *call: Any) -> None:
        inputs.setdefault(layer, internals.pytree.tree_map_only(torch.Tensor, torch.clone, call))

    for layer, other in zip(lazy, twins):
        other.register_forward_pre_hook(functools.partial(note, layer), with_kwargs=True)
    # A closure is not copied, and may reach the model itself.
    buffers = [each for each in owner.buffers() if not isinstance(each, UninitializedBuffer)]
    values = [*map(torch.clone, buffers)]
    try:
        with torch.random.fork_rng(devices=[]), unchanged():
            twin(*args, **kwargs)
    finally:
        for buffer, value in zip(buffers, values):
            buffer.data.copy_(value)
    for layer, call in inputs.items():
        internals.initialise_lazy(layer, *call)
