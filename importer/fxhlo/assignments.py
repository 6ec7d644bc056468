"""State that a model updates by assignment, as in `self.total = self.total + x`.

`torch.export` keeps that only for a buffer of the outermost module, so any other model would act at every call as at
its first. Here each assignment becomes a write in place at the end of the call.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from fxhlo.torch_internals import expression, pytree, stop_recording_assignments, storage_identity
from fxhlo.tying import overlap

_TORCHS_OWN = ("_parameters", "_buffers", "_modules")


def export_with_state(module: torch.nn.Module, export: Callable[[], ExportedProgram]) -> ExportedProgram:
    exported, lost = _export(module, export)
    with contextlib.ExitStack() as undo:
        # Keeping one assignment can make the program read another attribute, as in `self.a, self.b = self.b, x`.
        while lost and (attributes := _attributes(module) & {*lost}):
            undo.enter_context(_as_buffers(module, sorted(attributes)))
            exported, lost = _export(module, export)
    if lost:
        raise RuntimeError(why_lost(lost[0]))
    return exported


def why_lost(name: str) -> str:
    return (
        f"it reads {name} and assigns it a tensor that cannot take its place, as state must keep its shape and "
        "dtype, have its memory to itself, and lie in no list or dict. If only the first call does this, call the "
        "model once before importing it."
    )


def keep_assignments(
    module: torch.nn.Module,
    real: Mapping[str, torch.Tensor],
    before: Mapping[str, torch.Tensor],
    wanted: Container[str],
    outputs: Any,
) -> tuple[Any, set[str]]:
    """Write each `wanted` tensor that was replaced since `before` over the old one, if it can take its place.

    `real` is what the module held before it was lent fakes. Gives the outputs, made safe from these writes, and the
    names whose assignment was not kept.
    """
    after = held_tensors(module)
    assigned = [name for name, old in before.items() if not _is_same(old, after.get(name))]
    single = _unshared([name for name in assigned if name in wanted and name in after], real)
    kept = [name for name in single if _fits(before[name], after[name])]
    outputs = _write([(before[name], after[name]) for name in kept], outputs) if kept else outputs
    return outputs, {*assigned} - {*kept}


def _export(module: torch.nn.Module, export: Callable[[], ExportedProgram]) -> tuple[ExportedProgram, list[str]]:
    """Also gives the tensors whose assignment is not in the graph, although the next call would read it."""
    before: dict[str, torch.Tensor] = {}
    memory: dict[str, tuple[torch.Tensor, int]] = {}
    dropped: set[str] = set()
    real = held_tensors(module)

    def start(*_: Any) -> None:
        stop_recording_assignments()
        before.update(held_tensors(module))
        weights = before | {name: x for name, x in module.named_parameters() if x.layout == torch.strided}
        memory.update({name: (x, storage_identity(x)) for name, x in weights.items()})

    def finish(_: Any, args: Any, outputs: Any) -> Any:
        for name, (tensor, storage) in memory.items():
            if storage_identity(tensor) != storage:
                raise RuntimeError(f"it assigns to {name}.data, which tracing cannot follow; use {name}.copy_(...)")
        outputs, others = keep_assignments(module, real, before, dict(module.named_buffers()), outputs)
        dropped.update(others)
        return outputs

    # Torch lends the model fake weights and undoes its assignments, so both are only seen from inside the call.
    with module.register_forward_pre_hook(start, prepend=True), module.register_forward_hook(finish):
        exported = export()
    read = {node.name for node in exported.graph.find_nodes(op="placeholder") if node.users}
    targets = {spec.target for spec in exported.graph_signature.input_specs if spec.arg.name in read}
    constants = {id(tensor) for target, tensor in exported.constants.items() if target in targets}
    return exported, sorted(name for name in dropped if name in targets or id(before[name]) in constants)


def held_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The buffers, and the tensors in other attributes, those inside lists and dicts included."""
    return {
        name: tensor
        for path, owner in module.named_modules()
        for key, value in (*vars(owner).items(), *owner.named_buffers(recurse=False, remove_duplicate=False))
        if key not in _TORCHS_OWN
        for name, tensor in _tensors_in(f"{path}.{key}".lstrip("."), value)
    }


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        yield name, value
    elif type(value) in (list, tuple, dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(f"{name}.{key}", item)


def _attributes(module: torch.nn.Module) -> set[str]:
    """The tensors that could be made buffers."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, owner in module.named_modules()
        for name, value in vars(owner).items()
        if isinstance(value, torch.Tensor)
    }


def _unshared(names: Sequence[str], tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """A write in place reaches every tensor in the same memory, where an assignment reaches only one name."""
    by_storage = defaultdict(list)
    for tensor in tensors.values():
        by_storage[storage_identity(tensor)].append(tensor)

    def holders(x: torch.Tensor) -> int:
        return sum(other is x or overlap(x, other) for other in by_storage[storage_identity(x)])

    return [name for name in names if name in tensors and holders(tensors[name]) == 1]


def _fits(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.dtype == new.dtype and list(old.shape) == list(map(expression, new.shape))


def _is_same(old: torch.Tensor, new: torch.Tensor | None) -> bool:
    """Also for a fresh view of it all, which `self.table = self.table.to(x.device)` gives."""
    if new is None or new is old:
        return new is old
    is_view = storage_identity(old) == storage_identity(new) and _fits(old, new)
    return is_view and (old.stride(), old.storage_offset()) == (new.stride(), new.storage_offset())


def _write(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], outputs: Any) -> Any:
    """Old values are copied first: two buffers may have changed places, and an output may be the earlier state."""
    overwritten = {storage_identity(old) for old, _ in pairs}

    def safe(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if storage_identity(tensor) in overwritten else tensor

    outputs = pytree.tree_map_only(torch.Tensor, safe, outputs)
    for old, new in [(old, safe(new)) for old, new in pairs]:
        old.copy_(new.detach())
    return outputs


@contextlib.contextmanager
def _as_buffers(module: torch.nn.Module, names: Sequence[str]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for path, _, name in (name.rpartition(".") for name in names):
            owner = module.get_submodule(path)
            tensor = vars(owner).pop(name)
            undo.callback(setattr, owner, name, tensor)
            owner.register_buffer(name, tensor, persistent=False)
            undo.callback(delattr, owner, name)
        yield
