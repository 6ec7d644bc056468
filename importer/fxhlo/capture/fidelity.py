"""Where a trace would part from eager without a word, has it follow eager, or refuses."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.patching import intercepted
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import locations, transformer_layers
from fxhlo.signature.input_rules import why_not_plain
from fxhlo_maps.errors import UnsupportedError

aten = torch.ops.aten


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    with transformer_layers.as_in_eager(), intercepted(internals.FakeTensor, "contiguous", _contiguous):
        yield


def _contiguous(original: Callable[..., torch.Tensor], x: torch.Tensor, **memory_format: Any) -> torch.Tensor:
    """Torch records nothing where it gives `x` itself, although other strides would give a copy."""
    result = original(x, **memory_format)
    if result is not x or isinstance(x, torch.nn.Parameter) or not locations.is_models(sys._getframe(2)):
        return result
    return aten.contiguous.default(aten.alias.default(x), **memory_format)


def refuse_subclasses(owner: torch.nn.Module | None, inputs: Any) -> None:
    """A trace replaces each tensor by a plain fake. It takes apart only those that wrap other tensors."""
    weights = [*owner.named_parameters(), *owner.named_buffers()] if owner is not None else []
    for name, tensor in [*weights, *(("an example input", leaf) for leaf in pytree.tree_leaves(inputs))]:
        if (problem := why_not_plain(tensor)) and not internals.is_traced_as_itself(tensor):
            raise UnsupportedError(f"{name}: {problem}")
