"""One call of a program as flat tensors by name, which is how files hold it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fxhlo.archive.evidence import Evidence
from fxhlo.program import Program
from fxhlo.signature import Slot
from fxhlo.structure import as_call
from fxhlo.torch_internals import pytree
from fxhlo_maps.errors import InputError

Tensors = dict[str, torch.Tensor]


class Sample(NamedTuple):
    inputs: Tensors
    outputs: Tensors
    evidence: Evidence | None = None


def input_slots(program: Program) -> list[Slot]:
    """The arguments of `@main` that a caller gives."""
    names = program._lowered.structure.input_names()
    return [slot for slot in program.signature.arguments if slot.role in ("input", "size") and slot.name in names]


def named_inputs(program: Program, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> Tensors:
    given, _, _ = program._runtime.bind(*as_call(args, kwargs))
    return {slot.name: _as_tensor(given[slot.name], slot) for slot in input_slots(program)}


def named_outputs(program: Program, outputs: Any) -> Tensors:
    names, values = program._lowered.structure.output_names(), pytree.tree_leaves(outputs)
    if len(names) != len(values):
        raise InputError(f"the program gives {len(names)} outputs, but {len(values)} are expected")
    slots = {slot.name: slot for slot in program.signature.results if slot.role == "output"}
    return {name: _as_tensor(value, slots[name]) for name, value in zip(names, values) if name in slots}


def _as_tensor(value: Any, slot: Slot) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if slot.number is None or not isinstance(value, int | float):
        kind = "tensor" if slot.number is None else "number"
        raise InputError(f"{slot.name}: expected a {kind}, but got a {type(value).__name__}")
    return torch.tensor(value, dtype=slot.model_dtype)


def make(program: Program, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, expected: Any) -> Sample:
    """Without `expected`, this calls the program."""
    inputs = named_inputs(program, args, kwargs)
    if expected is None:
        return Sample(inputs, run(program, inputs))
    named = named_outputs(program, expected)
    for slot in program.signature.results:
        if slot.role == "output" and not _could_be(shape := named[slot.name].shape, slot):
            raise InputError(f"{slot.name} has the shape {list(slot.shape)}, but the expected one has {list(shape)}")
    return Sample(inputs, named)


def _could_be(shape: Sequence[int], slot: Slot) -> bool:
    pairs = zip(shape, slot.sizes)
    return len(shape) == len(slot.sizes) and all(given == size for given, size in pairs if isinstance(size, int))


def run(program: Program, inputs: Mapping[str, torch.Tensor]) -> Tensors:
    """Call a program on copies of these inputs. A Python number goes in and comes out as a 0-d tensor."""
    return named_outputs(program, program(**arguments(program, inputs)))


def arguments(program: Program, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Copies of these inputs in the model's own structure, by parameter."""
    structure, slots = program._lowered.structure, input_slots(program)
    names = [slot.name for slot in slots]
    if set(names) != inputs.keys():
        raise InputError(f"expected the inputs {', '.join(names) or 'none'}, but got {', '.join(inputs) or 'none'}")
    values = dict(program._lowered.input_rules.fixed)
    for slot in slots:
        tensor = inputs[slot.name]
        is_number = slot.number is not None and tensor.dim() == 0
        values[slot.name] = tensor.item() if is_number else _laid_out(program, slot.name, tensor)
    leaves = (values[name] for name in structure.input_names())
    return {
        name: tree.unflatten([next(leaves) for _ in range(tree.num_leaves)])
        for name, tree in structure.parameters.items()
    }


def _laid_out(program: Program, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A file holds values only, and a program that uses `as_strided` asks for the example's layout."""
    rules = program._lowered.input_rules
    order, offset = rules.axis_orders.get(name), rules.offsets.get(name, 0)
    if order is None or len(order) != tensor.dim():
        return tensor.clone()
    strides, span, gaps = [0] * len(order), 1, rules.gaps.get(name, [0] * len(order))
    for axis in reversed(order):
        strides[axis] = span + (gaps[axis] > 0)
        span = strides[axis] * max(tensor.shape[axis], 1)
    return tensor.new_empty(offset + span).as_strided(tensor.shape, strides, offset).copy_(tensor)
