"""Lends a model fake weights for one traced call, and gives it back as it was."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from fxhlo import assignments
from fxhlo import autograd_internals as autograd
from fxhlo.capture import Source
from fxhlo.training.recorder import JointRecorder
from fxhlo_maps.errors import UnsupportedError


@contextlib.contextmanager
def with_fake_weights(model: torch.nn.Module, recorder: JointRecorder) -> Iterator[None]:
    """Whatever the call stores on a module is dropped afterwards, except that assigning to its state is a write."""
    with autograd.unrecorded():
        saved = model.state_dict(keep_vars=True).keys()
    fakes = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        is_new = id(parameter) not in fakes
        fakes[id(parameter)] = recorder.stand_in(Source(name, "parameter", parameter, name in saved))
        if autograd.has_accumulation_hooks(parameter):
            raise UnsupportedError(f"{name} has a post-accumulate-grad hook, but no `.grad` is accumulated here")
        for hook in autograd.gradient_hooks(parameter) if is_new and parameter.requires_grad else ():
            fakes[id(parameter)].register_hook(hook)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        fakes[id(buffer)] = recorder.stand_in(Source(name, "buffer", buffer, name in saved))

    def swapped(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in fakes:
                fakes[id(value)] = recorder.stand_in(Source(name, "constant", value))
            return fakes[id(value)]
        if type(value) in (list, tuple):
            return type(value)(swapped(f"{name}.{index}", item) for index, item in enumerate(value))
        if type(value) is dict:
            return {key: swapped(f"{name}.{key}", item) for key, item in value.items()}
        return copy.copy(value) if isinstance(value, dict | set) else value

    real = assignments.held_tensors(model)
    originals = [(path, module, dict(vars(module))) for path, module in model.named_modules()]
    try:
        for path, module, attributes in originals:
            vars(module).update({key: swapped(f"{path}.{key}".lstrip("."), each) for key, each in attributes.items()})
        before = assignments.held_tensors(model)
        yield
        _keep_assignments(model, real, before, recorder)
    finally:
        for _, module, attributes in originals:
            vars(module).clear()
            vars(module).update(attributes)


@torch.no_grad()
def _keep_assignments(
    model: torch.nn.Module, real: dict[str, torch.Tensor], before: dict[str, torch.Tensor], recorder: JointRecorder
) -> None:
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    had = {source.name for source in recorder.sources.values() if source.role == "buffer"}
    if changed := buffers ^ had:
        raise UnsupportedError(f"the model adds or removes the buffer {min(changed)}; call it once before importing")
    state = buffers | {source.name for node, source in recorder.sources.items() if node.users}
    # To hand a tensor to another attribute is to read it, although no op does.
    moved = {id(tensor) for name, tensor in assignments.held_tensors(model).items() if tensor is not before.get(name)}
    state |= {name for name, tensor in before.items() if id(tensor) in moved}
    _, dropped = assignments.keep_assignments(model, real, before, state, None)
    if lost := dropped & state:
        raise UnsupportedError(f"the model's state cannot be kept: {assignments.why_lost(min(lost))}")
