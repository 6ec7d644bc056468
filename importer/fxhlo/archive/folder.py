"""Writes and reads the files of a saved program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from fxhlo.archive import evidence, format_1, manifest, signatures, tensors
from fxhlo.archive.replacing import located
from fxhlo.archive.samples import Sample
from fxhlo.archive.trees import DTYPES
from fxhlo.lowering import Lowered
from fxhlo.lowering.weights import Origins, Weights
from fxhlo.runtime.store import joined_weights
from fxhlo.transforms import checks, large_constants, serializing
from fxhlo_maps.errors import ArchiveError
from fxhlo_maps.hlo import dtype_name
from fxhlo_maps.targets import OpSet

BYTECODE, TEXT, CHECKS = "module.mlirbc", "module.mlir", "checks.mlirbc"
WEIGHTS, EXTRAS = "weights.safetensors", "extras.safetensors"
SAMPLE = ("sample_inputs.safetensors", "sample_outputs.safetensors")


@dataclass(frozen=True)
class Saved:
    """What a folder holds. A bundle's entry points have names, and a lone program's is None."""

    entry_points: Mapping[str | None, Sequence[Lowered]]  # a call takes the first module that fits
    sample: Sample | None = None
    generation: Mapping[str, Any] | None = None  # a generator's settings, as JSON
    attachments: Mapping[str, bytes] = field(default_factory=dict)  # further files by name, such as a tokenizer's

    @property
    def modules(self) -> list[Lowered]:
        return [lowered for modules in self.entry_points.values() for lowered in modules]

    @property
    def by_name(self) -> dict[str, Sequence[Lowered]]:
        return {name: modules for name, modules in self.entry_points.items() if name is not None}

    @property
    def is_bundle(self) -> bool:
        return None not in self.entry_points


def write(folder: Path, saved: Saved, target_version: str | None) -> None:
    """A program of one module keeps format 2, which older releases read."""
    modules, sample = saved.modules, saved.sample
    is_plain = len(modules) == 1 and not saved.is_bundle
    contents: dict[str, Any] = {"stablehlo_version": target_version or serializing.newest_version()}
    if is_plain:
        contents |= _write_module(folder, modules[0], target_version)
    else:
        contents["modules"] = [
            {"entry_point": name, "folder": place, "constants": sorted(_baked(lowered))}
            | _write_module(folder / place, lowered, target_version)
            for name, place, lowered in _places(saved)
        ]
    weights = joined_weights(modules)
    contents["state_dict"] = dict(weights.holders)
    for file, side in zip(SAMPLE, (sample.inputs, sample.outputs) if sample else ()):
        tensors.write(folder / file, side)
    if sample and sample.evidence:
        contents["evidence"] = evidence.write(folder, sample.evidence)
    contents["weights"] = _write_weights(folder, weights)
    if saved.generation is not None:
        contents["generation"] = dict(saved.generation)
    if saved.attachments:
        contents["attachments"] = sorted(saved.attachments)
    for name, data in saved.attachments.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    manifest.write(folder, manifest.FORMAT, contents, 2 if is_plain else 3)


def _places(saved: Saved) -> Iterator[tuple[str | None, str, Lowered]]:
    """Each module with its entry point and its folder. An entry point's name is a dotted Python name."""
    for name, modules in saved.entry_points.items():
        for number, lowered in enumerate(modules):
            yield name, f"modules/{name or 'main'}" + f"-{number}" * (len(modules) > 1), lowered


def _write_module(folder: Path, lowered: Lowered, target_version: str | None) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    module = large_constants.dumped(lowered)
    (folder / BYTECODE).write_bytes(serializing.portable(module, target_version, lowered.ops))
    (folder / TEXT).write_bytes(serializing.text(module).encode())
    if lowered.checks is not None:
        (folder / CHECKS).write_bytes(serializing.portable(lowered.checks, target_version))
    contents = signatures.encode(lowered.signature)
    if lowered.weights.unread:
        contents["unread"] = sorted(lowered.weights.unread)
    if lowered.ops is not None:
        contents["ops"] = lowered.ops.listed()
    return contents


def _write_weights(folder: Path, weights: Weights) -> dict[str, Any]:
    stored, in_state_dict = weights.tensors, set(weights.holders.values())
    homes = {
        name: None if tensor.is_meta else WEIGHTS if name in in_state_dict else EXTRAS
        for name, tensor in stored.items()
    }
    for file in {WEIGHTS, *filter(None, homes.values())}:
        tensors.write(folder / file, {name: stored[name] for name, home in homes.items() if home == file})
    return {
        name: {"file": homes[name], "dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        for name, tensor in stored.items()
    }


def _baked(lowered: Lowered) -> set[str]:
    return lowered.weights.tensors.keys() - {slot.name for slot in lowered.signature.stored} - lowered.weights.unread


def read(folder: Path) -> Saved:
    """Starts again if a save replaces the folder meanwhile, since the files read so far are another program's."""
    while True:
        edition = _edition(folder)
        try:
            saved = _read_once(folder)
        except ArchiveError:
            if _edition(folder) == edition:
                raise
        else:
            if _edition(folder) == edition:
                return saved


def _edition(folder: Path) -> tuple[int, int] | None:
    try:
        status = (located(folder) / manifest.NAME).stat()
    except (OSError, RuntimeError, ValueError):
        return None
    return status.st_ino, status.st_mtime_ns


def _read_once(folder: Path) -> Saved:
    try:
        return _read(located(folder))
    except (ArchiveError, OSError, SafetensorError) as error:
        raise ArchiveError(f"cannot load {folder}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ArchiveError(f"cannot load {folder}: {manifest.NAME} is malformed: {cause}") from error


def _read(folder: Path) -> Saved:
    if not folder.is_dir():
        raise ArchiveError("it is not a folder" if folder.exists() else "there is no such folder")
    contents = manifest.read(folder)
    paths = {name: folder / name for name in contents["files"]}  # no other file has been checked
    weights = Weights(_weights(paths, contents["weights"]), dict(contents["state_dict"]))
    entry_points: dict[str | None, list[Lowered]] = {}
    if contents["format_version"] < 3:
        entry_points[None] = [_read_module(paths, "", contents, weights)]
    for entry in contents["modules"] if contents["format_version"] >= 3 else ():
        lowered = _read_module(paths, entry["folder"] + "/", contents | entry, _part_for(entry, weights))
        entry_points.setdefault(entry["entry_point"], []).append(lowered)
    if set(entry_points) != {None} and not (entry_points and all(map(is_entry_name, entry_points))):
        raise ValueError("its entry points are not a program's or a bundle's")
    attachments = {name: paths[name].read_bytes() for name in contents.get("attachments", ())}
    sample = _sample(paths, contents, next(iter(entry_points.values()))[0]) if SAMPLE[0] in paths else None
    return Saved(entry_points, sample, contents.get("generation"), attachments)


def is_entry_name(name: Any) -> bool:
    return isinstance(name, str) and all(part.isidentifier() or part.isdecimal() for part in name.split("."))


def _part_for(entry: Mapping[str, Any], weights: Weights) -> Weights:
    names = {*entry["constants"], *entry.get("unread", ()), *(slot.name for slot in signatures.decode(entry).stored)}
    holders = {name: holder for name, holder in weights.holders.items() if holder in names}
    return Weights({name: tensor for name, tensor in weights.tensors.items() if name in names}, holders)


def _read_module(paths: Mapping[str, Path], place: str, contents: Mapping[str, Any], weights: Weights) -> Lowered:
    weights = replace(weights, unread=frozenset(contents.get("unread", ())).intersection(weights.tensors))
    ops = OpSet(contents["ops"]) if "ops" in contents else None
    lowered = Lowered(_module(paths[place + BYTECODE], contents), signatures.decode(contents), weights, ops=ops)
    signatures.verify(lowered)
    lowered = _ready(lowered)
    if place + CHECKS in paths:
        return replace(lowered, checks=_checks(_module(paths[place + CHECKS], contents), lowered))
    return format_1.upgraded(lowered, contents) if contents["format_version"] == 1 else lowered


def _sample(paths: Mapping[str, Path], contents: Mapping[str, Any], lowered: Lowered) -> Sample:
    sides = zip(SAMPLE, (lowered.signature.arguments, lowered.signature.results))
    inputs, outputs = (
        tensors.read(paths[file], {slot.name: slot.model_dtype for slot in slots}) for file, slots in sides
    )
    is_weight = lowered.weights.tensors.__contains__
    proof = evidence.read(paths, contents["evidence"], is_weight) if "evidence" in contents else None
    return Sample(inputs, outputs, proof)


def _ready(lowered: Lowered) -> Lowered:
    """With the large constants held once, and the weights that it only reads to be followed."""
    weights, signature = lowered.weights.tensors, lowered.signature
    template = large_constants.taken_out(lowered.template, {name: weights[name] for name in _baked(lowered)})
    followed = {slot.name: weights[slot.name] for slot in signature.stored if slot.name not in signature.state}
    return replace(lowered, template=template, weights=replace(lowered.weights, origins=Origins(followed)))


def _checks(module: Any, lowered: Lowered) -> Any:
    if not checks.fits(module, lowered.template):
        raise ArchiveError(f"{CHECKS} does not belong to {BYTECODE}")
    return module


def _module(path: Path, contents: Mapping[str, Any]) -> Any:
    saved, newest = contents["stablehlo_version"], serializing.newest_version()
    if serializing.version_number(saved) > serializing.version_number(newest):
        raise ArchiveError(
            f"its bytecode is StableHLO {saved}, and this jax reads up to {newest}; "
            f'upgrade jax, or save it again with target_version="{newest}"'
        )
    try:
        return serializing.from_portable(path.read_bytes())
    except ValueError:
        raise ArchiveError(f"{path.name} is not a StableHLO portable artifact") from None


def _weights(paths: Mapping[str, Path], listed: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """In memory that a device can share. They are copied one at a time, so that no more is held twice."""
    dtypes = {name: DTYPES[entry["dtype"]] for name, entry in listed.items()}
    files = {file: tensors.read(paths[file], dtypes) for file in {entry["file"] for entry in listed.values()} - {None}}
    return {
        name: files[entry["file"]].pop(name).clone()
        if entry["file"] is not None
        else torch.empty(entry["shape"], dtype=dtypes[name], device="meta")
        for name, entry in listed.items()
    }
