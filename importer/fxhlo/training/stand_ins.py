"""Lends a model fake weights for one traced call."""

import torch

from fxhlo.adapters import autograd
from fxhlo.capture import Source
from fxhlo.python_state.holders import Attributes
from fxhlo.python_state.snapshot import Slot, Snapshot, is_dense
from fxhlo.signature import Role
from fxhlo.training.recorder import JointRecorder
from fxhlo_maps.errors import UnsupportedError


def lend_fake_weights(model: torch.nn.Module, recorder: JointRecorder) -> None:
    """In place of every tensor that its modules hold. `python_state` puts the real ones back."""
    with autograd.unrecorded():
        saved = model.state_dict(keep_vars=True).keys()
    fakes = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        is_new = id(parameter) not in fakes
        fakes[id(parameter)] = recorder.stand_in(Source(name, Role.PARAMETER, parameter, name in saved))
        if autograd.has_accumulation_hooks(parameter):
            raise UnsupportedError(f"{name} has a post-accumulate-grad hook, but no `.grad` is accumulated here")
        for hook in autograd.gradient_hooks(parameter) if is_new and parameter.requires_grad else ():
            fakes[id(parameter)].register_hook(hook)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        fakes[id(buffer)] = recorder.stand_in(Source(name, Role.BUFFER, buffer, name in saved))

    for name, slot in Snapshot(model).slots.items():
        if is_dense(tensor := slot.value) and _is_in_a_module(slot, model):
            if id(tensor) not in fakes:
                fakes[id(tensor)] = recorder.stand_in(Source(name, Role.CONSTANT, tensor))
            slot.put(fakes[id(tensor)])


def _is_in_a_module(slot: Slot, model: torch.nn.Module) -> bool:
    """Or in a module's lists and dicts. Any other tensor becomes a constant if an op reads it."""
    if slot.parent is None:
        return slot.holder.contents.get("") is model
    is_helper = isinstance(slot.holder, Attributes) and not issubclass(slot.holder.kind, torch.nn.Module)
    return not is_helper and _is_in_a_module(slot.parent, model)
