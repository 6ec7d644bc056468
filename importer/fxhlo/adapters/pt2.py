"""Reads `.pt2` files with torch's private deserialiser.

`torch.export.load` takes only a model called "model", in its own version of the schema, on devices that are here. And
it only logs the cause of a failure.
"""

import functools
import io
import json
import re
import zipfile
from typing import IO, Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.export.pt2_archive import _package

from fxhlo_maps.errors import UnsupportedError

_FLAT_PROGRAM = "serialized_exported_program.json"  # the layout before torch 2.8
_OLDEST_SCHEMA = 3


def model_names(archive: zipfile.ZipFile) -> list[str]:
    """The exported programs in the file. One that is only compiled, by AOTInductor, is not among them."""
    if _FLAT_PROGRAM in archive.namelist():
        return ["model"]
    return [found[1] for name in archive.namelist() if (found := re.fullmatch(r"[^/]*/models/(.+)\.json", name))]


def load_model(file: IO[bytes], name: str) -> ExportedProgram:
    """What was on a device that is not here goes to the CPU."""
    with zipfile.ZipFile(file) as archive:
        if _FLAT_PROGRAM in archive.namelist():
            return _load_flat(archive)
    file.seek(0)
    return _package._load_exported_programs(_Reader(file), [f"models/{name}.json"], None)[name]


def _load_flat(archive: zipfile.ZipFile) -> ExportedProgram:
    """Its pickles were once called .json, and the oldest files keep no example."""
    names = [name for name in archive.namelist() if name.startswith("serialized_")]
    members = {name.partition(".")[0]: _translated(name, archive.read(name)) for name in names}
    parts = "exported_program", "state_dict", "constants", "example_inputs"
    return serialize.deserialize(
        serialize.SerializedArtifact(*(members.get(f"serialized_{part}", b"") for part in parts))
    )


class _Reader(_package.PT2ArchiveReader):
    def read_bytes(self, name: str) -> bytes:
        return _translated(name, super().read_bytes(name))


def _translated(name: str, data: bytes) -> bytes:
    """A member of the archive, as this version of torch would have written it on this machine."""
    if data.startswith(b"PK\x03\x04"):
        return _placed_pickle(data)
    if not name.endswith(".json") or not data:
        return data
    contents = json.loads(data, object_hook=_placed)
    return json.dumps(_upgraded(contents) if "schema_version" in contents else contents).encode()


@functools.cache
def _is_here(device: str) -> bool:
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError):
        return False
    return True


def _placed(entry: dict[str, Any]) -> dict[str, Any]:
    if entry.keys() == {"type", "index"} and isinstance(entry["type"], str):
        device = entry["type"] if entry["index"] is None else f"{entry['type']}:{entry['index']}"
        return entry if _is_here(device) else {"type": "cpu", "index": None}
    if str(entry.get("target")).endswith("wrap_with_autocast"):
        device, _, enabled, *_ = (next(iter(each["arg"].values())) for each in entry["inputs"])
        if enabled and not _is_here(device):
            raise UnsupportedError(
                f"it has an autocast region for {device}, whose casts need that device; "
                "save the program after run_decompositions(), which writes them out"
            )
    return entry


def _placed_pickle(data: bytes) -> bytes:
    """For what `torch.save` wrote. It names each storage's device by a string, and compresses nothing."""
    if all(_is_here(device.decode()) for device in re.findall(rb"(?:cuda|xpu|mps):\d+", data)):
        return data
    moved = io.BytesIO()
    torch.save(torch.load(io.BytesIO(data), map_location="cpu", weights_only=False), moved)
    return moved.getvalue()


def _upgraded(program: dict[str, Any]) -> dict[str, Any]:
    version = program["schema_version"]
    major = version["major"] if isinstance(version, dict) else version
    if major == 0 or major >= schema.SCHEMA_VERSION[0]:
        return program
    if major < _OLDEST_SCHEMA:
        raise UnsupportedError(f"it has version {major} of torch's schema, and the oldest we read is {_OLDEST_SCHEMA}")
    current = dict(zip(("major", "minor"), schema.SCHEMA_VERSION))
    return json.loads(json.dumps(program), object_hook=_upgraded_entry) | {"schema_version": current}


def _upgraded_entry(entry: dict[str, Any]) -> dict[str, Any]:
    if entry.get("as_none") == []:
        return {"as_none": True}
    if isinstance(entry.get("as_tensor"), str):
        return {"as_tensor": {"name": entry["as_tensor"]}}
    if isinstance(entry.get("storage_offset"), int):
        return entry | {"storage_offset": {"as_int": entry["storage_offset"]}}
    if entry.keys() == {"expr_str", "hint"} and "Symbol(" not in entry["expr_str"]:  # printed, without assumptions
        text = re.sub(r"\bs\d+\b", r"Symbol('\g<0>', positive=True, integer=True)", entry["expr_str"])
        return entry | {"expr_str": re.sub(r"\b[ui]\d+\b", r"Symbol('\g<0>', integer=True)", text)}
    if entry.keys() == {"buffer"} and "buffer_name" in entry["buffer"]:
        return {"buffer": {"persistent": True} | entry["buffer"]}
    return entry
