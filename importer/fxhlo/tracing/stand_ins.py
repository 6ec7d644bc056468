"""Lends a model fake weights for one traced call."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxhlo.adapters import autograd, tracing
from fxhlo.capture import Source
from fxhlo.python_state.holders import Attributes
from fxhlo.python_state.snapshot import Slot, Snapshot
from fxhlo.signature import Role
from fxhlo.tracing import sparse
from fxhlo.tracing.recorder import ModelRecorder
from fxhlo_maps.errors import UnsupportedError


def lend_fake_weights(
    model: torch.nn.Module, recorder: ModelRecorder, has_gradients: bool, known: Callable[[Source, Any], Any]
) -> None:
    """In place of every tensor that its modules hold. `python_state` puts the real ones back.

    `known` may give a constant for a buffer and its fake.
    """
    with tracing.in_eager():
        saved = model.state_dict(keep_vars=True).keys()
    fakes, stand_in = {}, functools.partial(_stand_in, recorder, has_gradients)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        is_new = id(parameter) not in fakes
        fakes[id(parameter)] = stand_in(Source(name, Role.PARAMETER, parameter, name in saved))
        if has_gradients and autograd.has_accumulation_hooks(parameter):
            raise UnsupportedError(f"{name} has a post-accumulate-grad hook, but no `.grad` is accumulated here")
        for hook in autograd.gradient_hooks(parameter) if is_new and parameter.requires_grad else ():
            fakes[id(parameter)].register_hook(hook)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        source = Source(name, Role.BUFFER, buffer, name in saved)
        fakes[id(buffer)] = known(source, stand_in(source))

    for name, slot in Snapshot(model).slots.items():
        if issubclass(type(tensor := slot.value), torch.Tensor) and not tensor.is_nested and _is_lent(slot, model):
            if id(tensor) not in fakes:
                fakes[id(tensor)] = stand_in(Source(name, Role.CONSTANT, tensor))
            slot.put(fakes[id(tensor)])


def _stand_in(recorder: ModelRecorder, has_gradients: bool, source: Source) -> Any:
    """A sparse matrix, or a subclass such as a quantised weight, is made of tensors that are each an argument."""
    tensor, is_sparse = source.example, source.example.layout != torch.strided
    if not (is_sparse or tracing.is_traceable_wrapper_subclass(tensor)):
        return recorder.stand_in(source)
    if has_gradients and tensor.requires_grad:
        raise UnsupportedError(f"{source.name} is sparse or wraps other tensors, so it can have no gradient here")

    def inner(name: str, part: torch.Tensor) -> Any:
        return _stand_in(recorder, has_gradients, source._replace(name=f"{source.name}.{name}", example=part))

    if is_sparse:
        with tracing.in_eager():
            parts = sparse.parts_of(tensor.detach())
        rows, columns, entries = map(inner, parts, parts.values())
        return sparse.Sparse(rows, columns, entries, tensor.shape, tensor.layout)
    names, context = tensor.__tensor_flatten__()
    fakes = {name: inner(name, getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(fakes, context, tensor.shape, tensor.stride())


def _is_lent(slot: Slot, model: torch.nn.Module) -> bool:
    """One in a module, or in a module's lists and dicts. Any other dense one becomes a constant if an op reads it."""
    return slot.value.layout != torch.strided or _is_in_a_module(slot, model)


def _is_in_a_module(slot: Slot, model: torch.nn.Module) -> bool:
    if slot.parent is None:
        return slot.holder.contents.get("") is model
    is_helper = isinstance(slot.holder, Attributes) and not issubclass(slot.holder.kind, torch.nn.Module)
    return not is_helper and _is_in_a_module(slot.parent, model)
