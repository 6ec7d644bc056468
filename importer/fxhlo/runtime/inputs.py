"""Checks a call's inputs, and works out the sizes that they give."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fxhlo.capture.tied_weights import overlap
from fxhlo.runtime.caches import CALLS_KEPT, BoundedCache
from fxhlo.signature import Signature, Sizes, guards
from fxhlo_maps.errors import InputError


class Call(NamedTuple):
    inputs: dict[str, Any]
    sizes: Sizes
    key: Hashable  # see `Signature.key`


class Binder:
    def __init__(self, signature: Signature) -> None:
        self._signature, self._solved = signature, BoundedCache(CALLS_KEPT)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        signature = self._signature
        inputs = signature.named_inputs(args, kwargs)
        given = [inputs[slot.name] for slot in signature.inputs]
        solved = self._solved.get(_kinds(given), lambda: self._solve(given))
        signature.input_rules.check(inputs)
        for name in signature.written:
            _check_writable(name, inputs)
        return Call(inputs, *solved)

    def _solve(self, given: Sequence[Any]) -> tuple[Sizes, Hashable]:
        pairs = list(zip(self._signature.inputs, given))
        for slot, x in pairs:
            if isinstance(x, torch.Tensor) and (flaw := _flaw(x)):
                raise InputError(f"{slot.name}: expected a dense tensor with values, but got one {flaw}")
        sizes = guards.solve_sizes(self._signature, pairs)
        return sizes, self._signature.key(sizes)


def _kinds(given: Sequence[Any]) -> Hashable:
    """All that the signature has to know about these arguments."""
    return tuple(
        [
            _flaw(x) or (x.shape, x.dtype) if isinstance(x, torch.Tensor) else x if type(x) is int else None
            for x in given
        ]
    )


def _flaw(x: torch.Tensor) -> str | None:
    """Why no back end could read this tensor."""
    if x.is_meta:
        return "on the meta device"
    if x.is_nested:
        return "that is nested"
    if x.layout != torch.strided:
        return f"with the layout {x.layout}"
    return None if x.data_ptr() or not x.numel() else f"with no memory of its own (a {type(x).__name__})"


def _check_writable(name: str, inputs: Mapping[str, Any]) -> None:
    tensor = inputs[name]
    if any(step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride())):
        raise InputError(f"{name}: the program writes to it, so it cannot be an expanded tensor")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise InputError(f"{name}: the program writes to it, which torch allows only in inference mode for this tensor")
    for other, argument in inputs.items():
        if other != name and isinstance(argument, torch.Tensor) and overlap(tensor, argument):
            raise InputError(f"{name}: the program writes to it, so it cannot share memory with {other}")
