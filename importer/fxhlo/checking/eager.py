"""Runs the user's own model, and puts it back as it was."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fxhlo import python_state
from fxhlo.adapters.torch_internals import one_trace_at_a_time, pytree
from fxhlo.passes.aliasing import overlaps_itself
from fxhlo.python_state.snapshot import Snapshot
from fxhlo.signature import objects
from fxhlo.tracing import late_state


def cloned(nest: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), nest)


def arguments(nest: Any) -> Any:
    """Copies that a model cannot tell from these by their strides or by `requires_grad`."""

    def copy(x: torch.Tensor) -> torch.Tensor:
        if x.layout != torch.strided or x.is_nested or overlaps_itself(x):
            return x.detach().clone()
        memory = x.new_empty_strided(x.shape, x.stride())
        with torch.enable_grad():
            return memory.copy_(x.detach().requires_grad_(x.requires_grad))

    return objects.unboxed(pytree.tree_map_only(torch.Tensor, copy, objects.boxed(nest)))


def buffers_of(model: Any) -> dict[str, torch.Tensor]:
    owner = python_state.owner_of(model)
    return {} if owner is None else dict(owner.named_buffers(remove_duplicate=False))


def state_of(model: Any, initial: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """The tensors or numbers that the model now has in place of these, which `forward` may have replaced."""
    buffers = buffers_of(model)
    slots = Snapshot(model).slots if initial.keys() - buffers.keys() else {}
    return {
        name: buffers.get(name, slots[name].value if name in slots else late_state.value_in(slots, name, tensor))
        for name, tensor in initial.items()
    }


@contextlib.contextmanager
def restoring_attributes(model: Any) -> Iterator[None]:
    """Undo what `forward` changes in Python, and its draws of random numbers.

    No other thread may trace meanwhile, since torch would patch the model's layers and tell it that it is compiling.
    """
    with one_trace_at_a_time(), keeping_generators(), python_state.unchanged(model):
        yield


def keeping_generators() -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0))


@contextlib.contextmanager
def restoring_values(tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    saved = cloned(dict(tensors))
    try:
        yield
    finally:
        for name, tensor in tensors.items():
            if not torch.equal(tensor, saved[name]):  # an expanded buffer cannot be written to
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(saved[name])
