"""The pass. It works out all that follows from constants, and then stores the values that other ops read."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fxhlo.lowering import constants
from fxhlo.transforms import editing, large_constants
from fxhlo.transforms.folding import arrays, batch_norm, evaluation
from fxhlo.transforms.folding.identities import IDENTITIES
from fxhlo_maps import hlo
from fxhlo_maps.hlo.builder import run_passes
from fxhlo_maps.hlo.calls import remove_unused_composites

SMALL = 1024  # elements. A larger value is stored only in place of a constant that is no smaller.
LARGEST_SPLAT = 2**16  # one number in the module, but a compiler may well write it out
_REARRANGE = {"transpose", "reshape", "reverse", "slice"}
_WITH_BLOCKS = {"if", "while"}  # the bodies of the others work on single elements


def fold(
    module: Any, tensors: Mapping[str, torch.Tensor] | None = None, into_weights: bool = False
) -> dict[str, torch.Tensor]:
    """Given the `tensors` behind the large constants that the module names, it folds those too, and gives the new ones.

    With `into_weights`, batch norm is folded too.
    """
    folder = _Folder(tensors, into_weights)
    with editing.editing(module):
        for function in module.body.operations:
            folder.visit(function.regions[0].blocks[0].operations)
        folder.store()
    remove_unused_composites(module)
    run_passes(module, "trivial-dce")
    if folder.has_changed_weights:  # the new shifts are still to be broadcast
        folder.large |= fold(module, {**(tensors or {}), **folder.large})
    named = {*large_constants.named_in(module).values()} if folder.large else ()
    return {name: tensor for name, tensor in folder.large.items() if name in named}


class _Folder:
    def __init__(self, tensors: Mapping[str, torch.Tensor] | None, into_weights: bool) -> None:
        self.tensors, self.into_weights = tensors, into_weights
        self.large: dict[str, torch.Tensor] = {}
        self.known: dict[Any, np.ndarray | None] = {}  # None for a constant that nothing has read yet
        self.sources: dict[Any, str] = {}  # the ops that give those values, in order, with their names
        self.room: dict[Any, int] = {}  # the bytes of large constants that would go if a value were stored
        self.inverse_roots: set[Any] = set()
        self.triangles: set[Any] = set()
        self.has_changed_weights = False

    def array(self, handle: Any) -> np.ndarray | None:
        if handle in self.known and self.known[handle] is None:
            source = editing.producer(handle)
            name = large_constants.name_of(source)
            self.known[handle] = arrays.read(source) if name is None else hlo.to_numpy((self.tensors or {})[name])
        return self.known.get(handle)

    def uniform(self, handle: Any) -> np.ndarray | None:
        if handle not in self.known:
            source = editing.producer(handle)
            is_spread = source is not None and source.name == "stablehlo.dynamic_broadcast_in_dim"
            return self.uniform(source.operands[0]) if is_spread and source.operands[0] in self.known else None
        array = arrays.compact(self.array(handle))  # type: ignore[arg-type]
        if array.size > 1 and array.size <= evaluation.WORK and array.flat[0] == array.flat[-1]:
            array = arrays.without_repeats(array)
        return array.reshape(()) if array.size == 1 else None

    def visit(self, operations: Any) -> None:
        known = self.known
        for operation in [each.operation for each in operations]:
            name, operands = operation.name[len("stablehlo.") :], [*operation.operands]
            if name == "constant" or (name == "custom_call" and self.tensors and large_constants.name_of(operation)):
                self._note_constant(operation)
                continue
            if name in _WITH_BLOCKS:
                for region in operation.regions:
                    self.visit(region.blocks[0].operations)
            is_fixed = name in evaluation.NAMES and all(each in known for each in operands)
            if not (is_fixed and self._evaluate(operation, name, operands)) and name in IDENTITIES:
                self._simplify(operation, name)

    def _note_constant(self, operation: Any) -> None:
        kind = operation.result.type
        if editing.has_dtype(kind):
            self.known[operation.result], self.sources[operation] = None, "constant"
            if (count := math.prod(kind.shape)) > SMALL and not getattr(arrays.elements_of(operation), "is_splat", 0):
                self.room[operation.result] = count * editing.dtype_in(kind).itemsize

    def _evaluate(self, operation: Any, name: str, operands: list[Any]) -> bool:
        room = sum(
            self.room[each] for each in operands if each in self.room and (name in _REARRANGE or len([*each.uses]) == 1)
        )
        kind, most = operation.results[0].type, evaluation.WORK
        if room and editing.has_dtype(kind):
            most = max(most, room // editing.dtype_in(kind).itemsize)
        results = evaluation.evaluated(operation, [*map(self.array, operands)], most)  # type: ignore[list-item]
        if results is None:
            return False
        self.sources[operation] = name
        for handle, array in zip(operation.results, results):
            self.known[handle] = array
            if room:
                self.room[handle] = min(room, array.nbytes)
            if self.into_weights and (name == "rsqrt" or not self.inverse_roots.isdisjoint(operands)):
                self.inverse_roots.add(handle)
        return True

    def _simplify(self, operation: Any, name: str) -> None:
        handles = IDENTITIES[name](operation, self)
        if handles is None and name == "multiply" and self.inverse_roots:
            handles = batch_norm.fold(operation, self, self.inverse_roots.__contains__, self._weight)
            self.has_changed_weights |= handles is not None
        if handles is None and name == "select":
            self._keep_triangle(operation.operands[0])
        for old, new in zip(operation.results, handles or ()):
            if old.type == new.type:
                old.replace_all_uses_with(new)

    def _weight(self, array: np.ndarray) -> Any:
        if array.nbytes < constants.LARGE_BYTES or self.tensors is None or arrays.compact(array).size == 1:
            return arrays.constant(array).handle
        # By its contents, since the modules of one program share their tensors by name.
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        digest.update(arrays.bits(array := np.ascontiguousarray(array)).view(np.uint8).data)
        name = f"folded@{digest.hexdigest()[:32]}"
        self.large[name] = hlo.from_numpy(array)
        return constants.constant(name, self.large[name]).handle

    def _keep_triangle(self, mask: Any) -> None:
        """`tril` and `triu` of data store no mask, whatever its size."""
        steps = [editing.producer(mask)] if mask in self.known else []
        while steps and self.sources[steps[-1]] in ("broadcast_in_dim", "compare"):
            steps.append(editing.producer(steps[-1].operands[0]))
        if steps and self.sources[steps[-1]] == "subtract":
            ranges = [*map(editing.producer, steps[-1].operands)]
            if all(self.sources[each] == "iota" and each.result.type.rank == 2 for each in ranges):
                self.triangles.update(steps, ranges)

    def store(self) -> None:
        stored: list[tuple[Any, Any, np.ndarray | None]] = []
        gone = set()
        for operation, name in reversed(self.sources.items()):
            read = [x for x in operation.results if any(use.owner.operation not in gone for use in x.uses)]
            forms = [None if name == "constant" else self._form(operation, name, x) for x in read]
            if name == "constant":
                stored += [(operation, x, None) for x in read]
            elif operation not in self.triangles and all(form is not None for form in forms):
                stored += [(operation, x, form) for x, form in zip(read, forms)]
                gone.add(operation)
        made: dict[Any, Any] = {}  # so that a block has each constant once
        for operation, handle, form in reversed(stored):
            new = handle
            if form is not None:
                with editing.before(operation):
                    new = self._stored(form)
            if (elements := arrays.elements_of(editing.producer(new))) is not None:
                new = made.setdefault((operation.block, elements), new)
            if new != handle:
                handle.replace_all_uses_with(new)

    def _form(self, operation: Any, name: str, handle: Any) -> np.ndarray | None:
        """The value as it is stored, or None if its op had better stay."""
        array = self.known[handle]
        assert array is not None
        if array.size <= SMALL:
            return array
        few = arrays.compact(array)
        few = arrays.without_repeats(few) if 1 < few.size <= evaluation.WORK else few
        is_one_op = few.size == 1 and array.size <= LARGEST_SPLAT
        if name == "iota" or (name == "broadcast_in_dim" and not is_one_op):  # its operand may yet be stored
            return None
        return (
            np.broadcast_to(few, array.shape) if few.size <= SMALL or few.nbytes <= self.room.get(handle, 0) else None
        )

    def _stored(self, array: np.ndarray) -> Any:
        few = arrays.compact(array)
        if array.size > (LARGEST_SPLAT if few.size == 1 else SMALL) and few.size < array.size:
            return arrays.broadcast_constant(array).handle
        return self._weight(array)
