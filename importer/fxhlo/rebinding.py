"""Gives a module other weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fxhlo.lower import Lowered
from fxhlo.narrowing import fitted
from fxhlo_maps import hlo
from fxhlo_maps.errors import InputError
from fxhlo_maps.hlo import TensorType


def rebound(lowered: Lowered, given: Mapping[str, Any]) -> Lowered:
    if not isinstance(given, Mapping):
        raise TypeError(f"expected tensors by name, such as model.state_dict(), not a {type(given).__name__}")
    slots = {slot.name: slot for slot in lowered.signature.arguments if slot.role != "input"}
    weights = dict(lowered.weights)
    givers: dict[str, str] = {}
    for name, tensor in given.items():
        holder = lowered.state_dict_names.get(name, name)
        if holder not in weights:
            raise InputError(f"the program has no weight named {name}")
        old = weights[holder]
        expected = TensorType(tuple(old.shape), slots[holder].model_dtype if holder in slots else old.dtype)
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{name}: expected {expected}, a torch tensor, but got a {type(tensor).__name__}")
        if tensor.shape != old.shape or tensor.dtype not in (old.dtype, expected.dtype):
            raise InputError(f"{name}: expected {expected}, but got {TensorType(tuple(tensor.shape), tensor.dtype)}")
        tensor = fitted(slots[holder], tensor) if holder in slots else tensor
        if holder not in slots and not _same(tensor, old):
            raise InputError(f"{name} is a constant in this module, so other values need another import")
        if holder in givers and not _same(tensor, old):
            raise InputError(f"{name} and {givers[holder]} are one weight in this program, but their values differ")
        weights[holder], givers[holder] = tensor, name
    return replace(lowered, weights=weights)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit, so that NaN is itself."""
    if a.is_meta or b.is_meta:
        return a.is_meta and b.is_meta
    if (a.device, a.data_ptr(), a.stride()) == (b.device, b.data_ptr(), b.stride()):
        return True
    return hlo.to_numpy(a).tobytes() == hlo.to_numpy(b).tobytes()
