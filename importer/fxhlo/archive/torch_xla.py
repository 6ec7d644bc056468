"""Writes the folder that torch_xla's `StableHLOGraphModule.load` reads."""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fxhlo.adapters.torch_internals import pytree
from fxhlo.archive import manifest
from fxhlo.lowering import Lowered
from fxhlo.signature import Slot
from fxhlo.signature.structure import child_keys
from fxhlo.transforms import large_constants, serializing
from fxhlo_maps import hlo
from fxhlo_maps.errors import ArchiveError

# The newest StableHLO that jaxlib 0.8 reads, and with it torch_xla.
_VERSION = "1.13.1"
# The loader takes any string that is one of these for a kind of location, be it a weight's name.
_KINDS = ("parameter", "input_arg", "constant")


def write(folder: Path, lowered: Lowered, target_version: str | None) -> None:
    _refuse_what_it_lacks(lowered)
    for name in ("functions", "data", "constants"):
        (folder / name).mkdir()
    signature, module = lowered.signature, large_constants.dumped(lowered)
    structure, arguments = signature.structure, signature.arguments
    positions = {name: index for index, name in enumerate(signature.input_names)}
    # By position. A size that `specialize` has fixed is still an argument.
    stored = {at: lowered.weights.tensors[slot.name] for at, slot in enumerate(signature.stored)}
    fixed = {at: slot for at, slot in enumerate(arguments) if slot.fixed_size is not None}
    stored |= {at: torch.tensor(slot.number, dtype=slot.dtype) for at, slot in fixed.items()}
    named = lowered.weights.holders.keys() - set(_KINDS)
    unnamed = [at for at in stored if at in fixed or arguments[at].name not in named]
    constants = {at: number for number, at in enumerate(unnamed)}
    for at, tensor in stored.items():
        file = f"constants/{constants[at]}" if at in constants else f"data/{arguments[at].name}"
        with (folder / file).open("wb") as stream:
            np.save(stream, hlo.to_numpy(tensor), allow_pickle=False)

    def location(name: str, at: int | None = None) -> dict[str, Any]:
        if at in constants:
            return {"type_": "constant", "position": constants[at], "name": ""}
        if at in stored:
            return {"type_": "parameter", "position": -1, "name": name}
        return {"type_": "input_arg", "position": positions[name], "name": ""}

    examples = [(name, _plain(tree)) for name, tree in structure.parameters.items()]
    call = tuple(example for _, example in examples[: structure.positional]), dict(examples[structure.positional :])
    # The loader tells each object's class by its exact keys.
    meta = {
        "name": "forward",
        "stablehlo_version": "0.0.0",
        "input_signature": list(map(_variable, arguments)),
        "output_signature": list(map(_variable, signature.results)),
        "input_locations": [location(slot.name, at) for at, slot in enumerate(arguments)],
        "unused_inputs": [
            [location(name), {"shape": [], "dtype": str(type(value)), "dynamic_dims": []}]
            for name, value in signature.input_rules.fixed.items()
        ],
        "input_pytree_spec": pytree.treespec_dumps(pytree.tree_structure(call)),
        "output_pytree_spec": pytree.treespec_dumps(pytree.tree_structure(_plain(structure.outputs))),
    }
    (folder / "functions/forward.meta").write_bytes(json.dumps(meta).encode())
    (folder / "functions/forward.bytecode").write_bytes(
        serializing.portable(module, target_version or _VERSION, lowered.ops)
    )
    (folder / "functions/forward.mlir").write_bytes(serializing.text(module).encode())
    manifest.write(folder, manifest.TORCH_XLA_FORMAT, {})  # the loader passes it by, and a later save knows the folder


def _variable(slot: Slot) -> dict[str, Any]:
    return {"shape": list(slot.sizes), "dtype": hlo.dtype_name(slot.dtype), "dynamic_dims": []}


def _plain(tree: pytree.TreeSpec) -> Any:
    """A nest of this shape in Python's own containers, which are the ones that the loader is sure to know."""
    if tree.is_leaf():
        return 0
    children, keys = list(map(_plain, tree.children())), child_keys(tree)
    if isinstance(keys, range) or hasattr(tree.context, "_fields"):
        return children if tree.type is list else tuple(children)
    return (OrderedDict if tree.type is OrderedDict else dict)(zip(keys, children))


def _refuse_what_it_lacks(lowered: Lowered) -> None:
    def refuse(what: str) -> None:
        raise ArchiveError(f"the torch-xla format has no place for {what}")

    signature = lowered.signature
    if signature.bounds is not None:
        refuse("the real sizes of a bounded program")
    if signature.ranges:
        refuse(f"size ranges, and the program has {', '.join(signature.ranges)}; specialize it first")
    for index in signature.updates:
        refuse(f"state updates, and the program updates {signature.results[index].replaces}")
    if signature.measured or signature.has_status:
        refuse("sizes that depend on data" if signature.measured else "the status of run-time checks")
    if signature.fixed_outputs:
        refuse(f"outputs that are not tensors, such as {next(iter(signature.fixed_outputs))}")
    for slot in signature.stored:
        if slot.dtype.is_floating_point and slot.dtype.itemsize < 4 and hlo.dtype_name(slot.dtype) != "float16":
            refuse(f"{hlo.dtype_name(slot.dtype)} weights, such as {slot.name}")
        if lowered.weights.tensors[slot.name].is_meta:
            refuse(f"weights on the meta device, such as {slot.name}")
        if slot.name in lowered.weights.holders and ("/" in slot.name or "\0" in slot.name):
            refuse(f"a weight whose name cannot be a file's: {slot.name!r}")
