"""Runs a program on a mesh of devices. We say where the arguments lie, and XLA's partitioner does the rest."""

import fnmatch
import functools
import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec

from fxhlo.backends.pjrt import Pjrt
from fxhlo.backends.protocol import HOST, Executable
from fxhlo.bridges import jax_primitive
from fxhlo.lowering import Lowered
from fxhlo.signature import Slot, attributes
from fxhlo.transforms import modules
from fxhlo.transforms.editing import dtype_in
from fxhlo_maps import hlo
from fxhlo_maps.errors import InputError
from fxhlo_maps.hlo.dtypes import numpy_dtype

Pattern = str | re.Pattern[str]


class Mesh(Pjrt):
    """Serves the runtime as one device."""

    _takes_faster_forms = False  # XLA cannot share a loop over blocks, or a call of LAPACK, among devices

    def __init__(self, mesh: jax.sharding.Mesh, patterns: Mapping[Pattern, PartitionSpec], lowered: Lowered) -> None:
        if not isinstance(mesh, jax.sharding.Mesh):
            raise TypeError(f"expected a jax.sharding.Mesh, not a {type(mesh).__name__}")
        super().__init__(mesh.local_devices[0])
        # On explicit axes, which `jax.make_mesh` gives, JAX would propagate shardings itself. It cannot see inside.
        automatic = (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
        self.mesh = jax.sharding.Mesh(mesh.devices, mesh.axis_names, axis_types=automatic)
        self.signature, self.specs = lowered.signature, _match(patterns, lowered)
        self.positions = {slot.name: position for position, slot in enumerate(self.signature.stored)}
        for position in self.specs:
            self._sharding(position, self.signature.arguments[position].sizes)
        self._has_run = False
        if self.mesh.is_multi_process:
            weights = ((name, hlo.to_numpy(tensor)) for name, tensor in lowered.weights.tensors.items())
            _compare_between_processes(weights, "seed torch alike in all, or load one checkpoint")

    def _sharding(self, position: int | None, shape: Sequence[Any] = ()) -> NamedSharding:
        if position not in self.specs:
            return NamedSharding(self.mesh, PartitionSpec())
        name, spec = self.signature.arguments[position].name, self.specs[position]
        if len(spec) > len(shape):
            raise InputError(f"{name}: {spec} has more axes than its shape, {list(shape)}")
        used = [[] if entry is None else [entry] if isinstance(entry, str) else entry for entry in spec]
        for axis, (size, names) in enumerate(zip(shape, used)):
            if not isinstance(names, list | tuple) or not set(names) <= set(self.mesh.axis_names):
                raise InputError(f"{name}: {spec} names an axis that is not among the mesh's, {self.mesh.axis_names}")
            parts = math.prod(self.mesh.shape[each] for each in names)
            if isinstance(size, int) and size % parts:
                raise InputError(f"{name}: axis {axis} has the size {size}, which {parts} devices cannot share evenly")
        if len({each for names in used for each in names}) != sum(map(len, used)):
            raise InputError(f"{name}: {spec} uses an axis of the mesh twice")
        return NamedSharding(self.mesh, spec)

    def place(self, position: int | None, array: np.ndarray) -> jax.Array:
        """Each device of this process gets a copy of its share, and of nothing else."""
        with jax.enable_x64(True):
            sharding = self._sharding(position, array.shape)
            return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))

    def put(self, tensor: torch.Tensor) -> Any:
        """An input stays on the host until `_run` knows which argument it is."""
        return hlo.to_numpy(tensor)

    def can_view(self, tensor: torch.Tensor) -> bool:
        return False

    def shares(self, tensor: torch.Tensor, dtype: torch.dtype) -> bool:
        return False

    def put_weight(self, name: str, tensor: torch.Tensor, *, is_state: bool) -> Any:
        return self.place(self.positions.get(name), hlo.to_numpy(tensor))

    def compile(self, module: Any) -> Executable:
        main = modules.main_of(module)
        kind = main.attributes["function_type"].value
        rows = enumerate(attributes.read(main, "arg_attrs"))
        donors = {row[attributes.ALIAS].value: position for position, row in rows if attributes.ALIAS in row}
        given, types = (
            [(each.shape, numpy_dtype(dtype_in(each))) for each in side] for side in (kind.inputs, kind.results)
        )
        source = modules.to_bytes(module)
        inner = jax_primitive.Module(lambda platform: source)

        def call(*arrays: Any) -> list[Any]:
            return jax_primitive.call(inner, arrays, types)

        partitioned = jax.jit(
            call,
            in_shardings=[self._sharding(position, shape) for position, (shape, _) in enumerate(given)],
            # An output stays where XLA computes it, so that no device must hold all the gradients or all the logits.
            out_shardings=[
                self._sharding(donors[index], shape) if index in donors else None
                for index, (shape, _) in enumerate(types)
            ],
            donate_argnums=[*donors.values()],
            keep_unused=True,
        )
        with jax.enable_x64(True), jax.set_mesh(self.mesh):
            compiled = partitioned.lower(*(jax.ShapeDtypeStruct(*each) for each in given)).compile(self.overrides())
        return functools.partial(self._run, compiled)

    def text(self, executable: Any) -> str:
        return executable.args[0].as_text()

    def _run(self, compiled: Any, arguments: Sequence[Any]) -> list[Any]:
        if self.mesh.is_multi_process and not self._has_run:  # to compare at every call would cost a round trip
            inputs = [
                (slot.name, x) for slot, x in zip(self.signature.arguments, arguments) if isinstance(x, np.ndarray)
            ]
            _compare_between_processes(inputs, "give every process the whole batch, and it takes its share")
        self._has_run = True
        arrays = [x if isinstance(x, jax.Array) else self.place(position, x) for position, x in enumerate(arguments)]
        with jax.enable_x64(True), jax.set_mesh(self.mesh):
            return compiled(*arrays)

    def get(self, array: Any, where: torch.device = HOST) -> torch.Tensor:
        if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
            with jax.enable_x64(True), jax.set_mesh(self.mesh):
                array = jax.jit(_same, out_shardings=self._sharding(None))(array)
        return hlo.from_numpy(np.asarray(array)).to(where)


def _same(array: Any) -> Any:
    return array


def _compare_between_processes(arrays: Iterable[tuple[str, np.ndarray]], advice: str) -> None:
    """Each process fills its own devices, so an array that differed would go unnoticed."""
    from jax.experimental import multihost_utils

    sums = {name: zlib.crc32(array.tobytes()) for name, array in arrays}
    for name, column in zip(sums, multihost_utils.process_allgather(np.array([*sums.values()], np.uint32)).T):
        if len(set(column)) > 1:
            raise InputError(f"{name} differs between processes; {advice}")


def _match(patterns: Mapping[Pattern, PartitionSpec], lowered: Lowered) -> dict[int, PartitionSpec]:
    """The spec of each argument that is not simply copied to every device. The first pattern that fits wins."""
    if not isinstance(patterns, Mapping):
        raise TypeError(f"expected a dict from name patterns to PartitionSpecs, but got {patterns!r}")
    for pattern, spec in patterns.items():
        if not (isinstance(pattern, str | re.Pattern) and isinstance(spec, PartitionSpec)):
            raise TypeError(f"expected a name pattern and a jax.sharding.PartitionSpec, but got {pattern!r}: {spec!r}")
    signature = lowered.signature
    stored = {slot.name: slot for slot in signature.stored}
    names = {name: [name] for name in (*stored, *lowered.weights.unread)}
    for name, holder in lowered.weights.holders.items():
        names.get(holder, []).append(name)  # a tied weight answers to all its names
    for name, slot in stored.items():
        if owner := _parameter_behind(slot, stored):
            names[name] += names[owner]
    unread = [name for holder in lowered.weights.unread for name in names[holder]]
    specs, unused = {}, [pattern for pattern in patterns if not any(_fits(pattern, name) for name in unread)]
    for position, slot in enumerate(signature.arguments):
        own = names[slot.name] if position < len(stored) else [slot.name]
        fitting = [pattern for pattern in patterns if any(_fits(pattern, name) for name in own)]
        unused = [pattern for pattern in unused if pattern not in fitting]
        if fitting and slot.sizes and (slot.is_weight or position >= len(stored)):  # the random state is never split
            specs[position] = patterns[fitting[0]]
    if unused:
        inputs = ", ".join(slot.name for slot in signature.inputs) or "none"
        raise InputError(
            f"the pattern {unused[0]!r} matches no argument of the program. Patterns are like '*.weight'; "
            f"the inputs are {inputs}, and program.signature lists the weights"
        )
    return specs


def _fits(pattern: Pattern, name: str) -> bool:
    if isinstance(pattern, re.Pattern):
        return pattern.fullmatch(name) is not None
    return pattern == name or fnmatch.fnmatchcase(name, pattern)


def _parameter_behind(slot: Slot, slots: Mapping[str, Slot]) -> str | None:
    """An optimiser's state is named after its parameter, as `fc.weight.exp_avg` is, and answers to its names too."""
    owner = slots.get(slot.name.rpartition(".")[0])
    return owner.name if owner and owner.is_parameter and owner.sizes == slot.sizes else None
