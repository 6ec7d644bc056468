"""Writes and reads the files of a saved program."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from safetensors import SafetensorError

from fxhlo.archive import evidence, format_1, manifest, signatures, tensors
from fxhlo.archive.replacing import located
from fxhlo.archive.samples import Sample
from fxhlo.archive.trees import DTYPES
from fxhlo.lowering import Lowered
from fxhlo.lowering.weights import Origins, Weights
from fxhlo.transforms import checks, large_constants, serializing
from fxhlo_maps.errors import ArchiveError
from fxhlo_maps.hlo import dtype_name

BYTECODE, TEXT, CHECKS = "module.mlirbc", "module.mlir", "checks.mlirbc"
WEIGHTS, EXTRAS = "weights.safetensors", "extras.safetensors"
SAMPLE = ("sample_inputs.safetensors", "sample_outputs.safetensors")


class Saved(NamedTuple):
    lowered: Lowered
    sample: Sample | None


def write(folder: Path, lowered: Lowered, sample: Sample | None, target_version: str | None) -> None:
    contents = signatures.encode(lowered.signature) | {"state_dict": dict(lowered.weights.holders)}
    module, stored = large_constants.dumped(lowered), lowered.weights.tensors
    (folder / BYTECODE).write_bytes(serializing.portable(module, target_version))
    (folder / TEXT).write_bytes(serializing.text(module).encode())
    if lowered.checks is not None:
        (folder / CHECKS).write_bytes(serializing.portable(lowered.checks, target_version))
    in_state_dict = set(lowered.weights.holders.values())
    homes = {
        name: None if tensor.is_meta else WEIGHTS if name in in_state_dict else EXTRAS
        for name, tensor in stored.items()
    }
    for file in {WEIGHTS, *filter(None, homes.values())}:
        tensors.write(folder / file, {name: stored[name] for name, home in homes.items() if home == file})
    for file, side in zip(SAMPLE, (sample.inputs, sample.outputs) if sample else ()):
        tensors.write(folder / file, side)
    if sample and sample.evidence:
        contents["evidence"] = evidence.write(folder, sample.evidence)
    weights = {
        name: {"file": homes[name], "dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        for name, tensor in stored.items()
    }
    version = target_version or serializing.newest_version()
    manifest.write(folder, manifest.FORMAT, {"stablehlo_version": version, **contents, "weights": weights})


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
    lowered = Lowered(_module(paths[BYTECODE], contents), signatures.decode(contents), weights)
    signatures.verify(lowered)
    lowered = _ready(lowered)
    if CHECKS in paths:
        lowered = replace(lowered, checks=_checks(_module(paths[CHECKS], contents), lowered))
    elif contents["format_version"] == 1:
        lowered = format_1.upgraded(lowered, contents)
    if SAMPLE[0] not in paths:
        return Saved(lowered, None)
    sides = zip(SAMPLE, (lowered.signature.arguments, lowered.signature.results))
    inputs, outputs = (
        tensors.read(paths[file], {slot.name: slot.model_dtype for slot in slots}) for file, slots in sides
    )
    proof = evidence.read(paths, contents["evidence"], weights.tensors.__contains__) if "evidence" in contents else None
    return Saved(lowered, Sample(inputs, outputs, proof))


def _ready(lowered: Lowered) -> Lowered:
    """With the large constants held once, and the weights in memory that a device can share."""
    weights, signature = cast(dict[str, torch.Tensor], lowered.weights.tensors), lowered.signature
    taken = {slot.name for slot in signature.stored}
    baked = {name: weights[name] for name in weights.keys() - taken}
    lowered = replace(lowered, template=large_constants.taken_out(lowered.template, baked))
    for name in weights:
        weights[name] = weights[name].clone()  # one at a time, so that no more is held twice
    followed = {name: weights[name] for name in taken - signature.state.keys()}
    return replace(lowered, weights=replace(lowered.weights, origins=Origins(followed)))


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
    dtypes = {name: DTYPES[entry["dtype"]] for name, entry in listed.items()}
    files = {file: tensors.read(paths[file], dtypes) for file in {entry["file"] for entry in listed.values()} - {None}}
    return {
        name: files[entry["file"]][name]
        if entry["file"] is not None
        else torch.empty(entry["shape"], dtype=dtypes[name], device="meta")
        for name, entry in listed.items()
    }
