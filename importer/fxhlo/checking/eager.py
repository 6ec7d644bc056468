"""Runs the user's own model, and puts it back as it was."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fxhlo.torch_internals import pytree


def cloned(nest: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), nest)


def buffers_of(model: Any) -> dict[str, torch.Tensor]:
    return dict(model.named_buffers(remove_duplicate=False)) if isinstance(model, torch.nn.Module) else {}


@contextlib.contextmanager
def restoring_attributes(model: Any) -> Iterator[None]:
    """Undo what `forward` assigns to its modules or adds to their lists and dicts, and its draws of random numbers."""
    owner = getattr(model, "__self__", model)
    attributes = [vars(module) for module in owner.modules()] if isinstance(owner, torch.nn.Module) else []
    inner = [each for named in attributes for each in named.values() if isinstance(each, list | dict)]
    saved: list[tuple[Any, Any]] = [(container, container.copy()) for container in (*attributes, *inner)]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for container, contents in saved:
            if isinstance(container, list):
                container[:] = contents
            elif container.keys() != contents.keys() or any(container[key] is not contents[key] for key in contents):
                container.clear()
                container.update(contents)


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


@contextlib.contextmanager
def as_exported() -> Iterator[None]:
    """Without gradients, and yet without the transformer's fast path, which gives other values at padded positions."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
