"""Gives a module other weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fxhlo.lowering.weights import Weights
from fxhlo.runtime.following import is_same
from fxhlo.runtime.store import Store
from fxhlo.transforms.narrowing import fitted
from fxhlo_maps.errors import InputError
from fxhlo_maps.hlo import TensorType


def rebound(imported: Weights, store: Store, given: Mapping[str, Any]) -> tuple[Weights, set[str]]:
    """Also gives the names of the weights that were replaced."""
    if not isinstance(given, Mapping):
        raise TypeError(f"expected tensors by name, such as model.state_dict(), not a {type(given).__name__}")
    slots, state, weights = store.slots, store.state, dict(imported.tensors)
    givers: dict[str, str] = {}
    followed: dict[str, torch.Tensor] = {}
    for name, tensor in given.items():
        holder = imported.holders.get(name, name)
        if holder not in weights:
            raise InputError(f"the program has no weight named {name}")
        old = weights[holder]
        expected = TensorType(tuple(old.shape), slots[holder].model_dtype if holder in slots else old.dtype)
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{name}: expected {expected}, a torch tensor, but got a {type(tensor).__name__}")
        if tensor.shape != old.shape or tensor.dtype not in (old.dtype, expected.dtype):
            raise InputError(f"{name}: expected {expected}, but got {TensorType(tuple(tensor.shape), tensor.dtype)}")
        followed[holder] = tensor
        tensor = fitted(slots[holder], tensor.detach()) if holder in slots else tensor
        is_free = holder in slots or holder in imported.unread
        if not is_free and not is_same(tensor, old):
            raise InputError(f"{name} is a constant in this module, so other values need another import")
        if holder in givers and not is_same(tensor, old):
            raise InputError(f"{name} and {givers[holder]} are one weight in this program, but their values differ")
        givers[holder] = name
        if is_free:
            weights[holder] = tensor.clone() if holder in state else tensor
    return replace(imported, tensors=weights, origins=imported.origins.given(followed)), set(givers)
