"""One call of a program as flat tensors by name, which is how files hold it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fxhlo.archive.evidence import Evidence
from fxhlo.runtime import Runtime
from fxhlo.signature import InputRules, Signature, Slot
from fxhlo.signature.structure import as_call, output_leaves
from fxhlo_maps.errors import InputError

Tensors = dict[str, torch.Tensor]


class Sample(NamedTuple):
    inputs: Tensors
    outputs: Tensors
    evidence: Evidence | None = None


def named_inputs(runtime: Runtime, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> Tensors:
    given = runtime.bind(*as_call(args, kwargs)).inputs
    return {slot.name: _as_tensor(given[slot.name], slot) for slot in runtime.signature.inputs}


def named_outputs(signature: Signature, outputs: Any) -> Tensors:
    names, values = signature.structure.output_names(), output_leaves(outputs)
    if len(names) != len(values):
        raise InputError(f"the program gives {len(names)} outputs, but {len(values)} are expected")
    given = dict(zip(names, values))
    return {name: _as_tensor(given[name], signature.results[index]) for name, index in signature.outputs.items()}


def _as_tensor(value: Any, slot: Slot) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if slot.number is None or not isinstance(value, int | float):
        kind = "tensor" if slot.number is None else "number"
        raise InputError(f"{slot.name}: expected a {kind}, but got a {type(value).__name__}")
    return torch.tensor(value, dtype=slot.model_dtype)


def make(runtime: Runtime, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, expected: Any) -> Sample:
    """Without `expected`, this calls the program."""
    inputs = named_inputs(runtime, args, kwargs)
    if expected is None:
        return Sample(inputs, run(runtime, inputs))
    named = named_outputs(runtime.signature, expected)
    for slot in map(runtime.signature.results.__getitem__, runtime.signature.outputs.values()):
        if not _could_be(shape := named[slot.name].shape, slot):
            raise InputError(f"{slot.name} has the shape {list(slot.shape)}, but the expected one has {list(shape)}")
    return Sample(inputs, named)


def _could_be(shape: Sequence[int], slot: Slot) -> bool:
    pairs = zip(shape, slot.sizes)
    return len(shape) == len(slot.sizes) and all(given == size for given, size in pairs if isinstance(size, int))


def run(runtime: Runtime, inputs: Mapping[str, torch.Tensor]) -> Tensors:
    """Call a program on copies of these inputs. A Python number goes in and comes out as a 0-d tensor."""
    return named_outputs(runtime.signature, runtime.call((), arguments(runtime.signature, inputs)))


def arguments(signature: Signature, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Copies of these inputs in the model's own structure, by parameter."""
    names = [slot.name for slot in signature.inputs]
    if set(names) != inputs.keys():
        raise InputError(f"expected the inputs {', '.join(names) or 'none'}, but got {', '.join(inputs) or 'none'}")
    values = dict(signature.input_rules.fixed)
    for slot in signature.inputs:
        tensor = inputs[slot.name]
        is_number = slot.number is not None and tensor.dim() == 0
        values[slot.name] = tensor.item() if is_number else _laid_out(signature.input_rules, slot.name, tensor)
    return signature.structure.nested(values[name] for name in signature.input_names)


def _laid_out(rules: InputRules, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A file holds values only, and a program that uses `as_strided` asks for the example's layout."""
    order, offset = rules.axis_orders.get(name), rules.offsets.get(name, 0)
    if order is None or len(order) != tensor.dim():
        return tensor.clone()
    strides, span, gaps = [0] * len(order), 1, rules.gaps.get(name, [0] * len(order))
    for axis in reversed(order):
        strides[axis] = span + (gaps[axis] > 0)
        span = strides[axis] * max(tensor.shape[axis], 1)
    return tensor.new_empty(offset + span).as_strided(tensor.shape, strides, offset).copy_(tensor)
