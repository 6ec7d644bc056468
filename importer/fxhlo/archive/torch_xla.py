"""Writes the folder that torch_xla's `StableHLOGraphModule.load` reads."""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fxhlo import modules
from fxhlo.archive import manifest
from fxhlo.lower import Lowered
from fxhlo.signature import WEIGHT_ROLES, Slot
from fxhlo.structure import child_keys
from fxhlo.torch_internals import pytree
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
    structure, arguments = lowered.structure, lowered.signature.arguments
    positions = {name: index for index, name in enumerate(structure.input_names())}
    stored = {slot.name: lowered.weights[slot.name] for slot in arguments if slot.role in WEIGHT_ROLES}
    # A size that `specialize` has fixed is still an argument.
    stored |= {slot.name: torch.tensor(slot.number, dtype=slot.dtype) for slot in arguments if slot.role == "size"}
    unnamed = [name for name in stored if name not in lowered.state_dict_names or name in _KINDS]
    constants = {name: position for position, name in enumerate(unnamed)}
    for name, tensor in stored.items():
        with (folder / (f"constants/{constants[name]}" if name in constants else f"data/{name}")).open("wb") as file:
            np.save(file, hlo.to_numpy(tensor), allow_pickle=False)

    def location(name: str, role: str = "input") -> dict[str, Any]:
        if role == "input":
            return {"type_": "input_arg", "position": positions[name], "name": ""}
        if name in constants:
            return {"type_": "constant", "position": constants[name], "name": ""}
        return {"type_": "parameter", "position": -1, "name": name}

    examples = [(name, _plain(tree)) for name, tree in structure.parameters.items()]
    call = tuple(example for _, example in examples[: structure.positional]), dict(examples[structure.positional :])
    # The loader tells each object's class by its exact keys.
    meta = {
        "name": "forward",
        "stablehlo_version": "0.0.0",
        "input_signature": list(map(_variable, arguments)),
        "output_signature": list(map(_variable, lowered.signature.results)),
        "input_locations": [location(slot.name, slot.role) for slot in arguments],
        "unused_inputs": [
            [location(name), {"shape": [], "dtype": str(type(value)), "dynamic_dims": []}]
            for name, value in lowered.input_rules.fixed.items()
        ],
        "input_pytree_spec": pytree.treespec_dumps(pytree.tree_structure(call)),
        "output_pytree_spec": pytree.treespec_dumps(pytree.tree_structure(_plain(structure.outputs))),
    }
    (folder / "functions/forward.meta").write_bytes(json.dumps(meta).encode())
    (folder / "functions/forward.bytecode").write_bytes(modules.portable(lowered.module, target_version or _VERSION))
    (folder / "functions/forward.mlir").write_bytes(modules.text(lowered.module).encode())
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
    if signature.ranges:
        refuse(f"size ranges, and the program has {', '.join(signature.ranges)}; specialize it first")
    for slot in signature.results:
        if slot.replaces:
            refuse(f"state updates, and the program updates {slot.replaces}")
        if slot.role != "output":
            refuse("the status of run-time checks" if slot.role == "status" else "sizes that depend on data")
    if lowered.fixed_outputs:
        refuse(f"outputs that are not tensors, such as {next(iter(lowered.fixed_outputs))}")
    for slot in signature.arguments:
        if slot.role in WEIGHT_ROLES:
            if slot.dtype.is_floating_point and slot.dtype.itemsize < 4 and hlo.dtype_name(slot.dtype) != "float16":
                refuse(f"{hlo.dtype_name(slot.dtype)} weights, such as {slot.name}")
            if lowered.weights[slot.name].is_meta:
                refuse(f"weights on the meta device, such as {slot.name}")
            if slot.name in lowered.state_dict_names and ("/" in slot.name or "\0" in slot.name):
                refuse(f"a weight whose name cannot be a file's: {slot.name!r}")
