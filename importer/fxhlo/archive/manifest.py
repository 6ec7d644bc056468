"""The manifest as a file: its version, its limits, and the checksums that it keeps of itself and of the other files."""

import hashlib
import json
import stat
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from fxhlo_maps.errors import ArchiveError

NAME = "manifest.json"
FORMAT, TORCH_XLA_FORMAT = "fxhlo", "fxhlo-torch-xla"
# Raise this with any change that an older reader would misread, and keep reading the older versions.
FORMAT_VERSION = 3
LARGEST_SIZE = 32 * 2**20
DEEPEST_NESTING = 100


def write(folder: Path, format: str, contents: Mapping[str, Any], version: int = 2) -> None:
    """Call this last: it lists the files that are in the folder. `version` is the oldest that has these contents."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {path.relative_to(folder).as_posix(): _fingerprint(path) for path in paths}
    manifest = {"format": format, "format_version": version, "files": files, **contents}
    _check_nesting(manifest)
    text = _laid_out(manifest | {"checksum": _checksum(manifest)})
    _check_size(len(text))
    (folder / NAME).write_bytes(text)


def _laid_out(manifest: Mapping[str, Any]) -> bytes:
    """A line for each argument, weight or file."""

    def section(value: Any, levels: int, indent: str) -> str:
        if not (value and levels and isinstance(value, list | dict)):
            return json.dumps(value)
        if isinstance(value, list):
            lines, ends = [section(item, levels - 1, indent + " ") for item in value], "[]"
        else:
            depths = {key: 3 if value is manifest and key == "modules" else levels - 1 for key in value}
            lines = [f"{json.dumps(key)}: {section(value[key], depths[key], indent + ' ')}" for key in value]
            ends = "{}"
        return ends[0] + ",".join(f"\n{indent} {line}" for line in lines) + f"\n{indent}{ends[1]}"

    return (section(manifest, 2, "") + "\n").encode()


def peek(folder: Path) -> dict[str, Any]:
    """The manifest of a folder that fxhlo wrote, in a version that this one knows. It may have been edited."""
    path = _inside(folder, NAME)
    _check_size(path.stat().st_size)
    try:
        manifest = json.loads(path.read_bytes())
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ArchiveError(f"{NAME} is not valid JSON, so it may be truncated: {error}") from None
    _check_nesting(manifest)
    if not isinstance(manifest, dict) or manifest.get("format") not in (FORMAT, TORCH_XLA_FORMAT):
        raise ArchiveError(f"{NAME} is not the manifest of a saved program")
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise ArchiveError(f"{NAME} has no valid format_version")
    if version > FORMAT_VERSION:
        raise ArchiveError(f"it has format version {version}, and needs a newer fxhlo: this one reads {FORMAT_VERSION}")
    if not isinstance(manifest.get("files"), dict):
        raise ArchiveError(f"{NAME} lists no files")
    return manifest


def read(folder: Path) -> dict[str, Any]:
    """The manifest, once it and every file that it lists have proved to be as they were saved."""
    manifest = peek(folder)
    if manifest["format"] == TORCH_XLA_FORMAT:
        raise ArchiveError("it was saved in the torch-xla format, which is for torch_xla's loader")
    paths = {name: _inside(folder, name) for name in manifest["files"]}
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise ArchiveError(f"{NAME} was edited: it does not match its checksum")
    for name, saved in manifest["files"].items():
        if (size := paths[name].stat().st_size) != saved["bytes"]:
            cause = "is truncated" if size < saved["bytes"] else "was edited"
            raise ArchiveError(f"{name} {cause}: it has {size} bytes, but was saved with {saved['bytes']}")
        if _fingerprint(paths[name]) != saved:
            raise ArchiveError(f"{name} was edited or damaged: it does not match its checksum")
    return manifest


def _inside(folder: Path, name: str) -> Path:
    """A link may lead anywhere, as it does in Hugging Face's cache: the checksums vouch for what it leads to."""
    parts = PurePosixPath(name)
    if parts.is_absolute() or ".." in parts.parts or "\\" in name or "\0" in name:
        raise ArchiveError(f"{NAME} names a file outside the folder: {name!r}")
    path = folder / name
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        raise ArchiveError(f"{name} is missing") from None
    if not stat.S_ISREG(mode):
        raise ArchiveError(f"{name} is not a regular file")
    return path


def _fingerprint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _checksum(manifest: Mapping[str, Any]) -> str:
    """Of the contents, so that white space and the order of keys do not count."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _check_size(size: int) -> None:
    if size > LARGEST_SIZE:
        raise ArchiveError(f"{NAME} has {size} bytes, and the limit is {LARGEST_SIZE // 2**20} MiB")


def _check_nesting(manifest: Any) -> None:
    level = [manifest]
    for _ in range(DEEPEST_NESTING + 1):
        containers = [
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        ]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise _too_deep()


def _too_deep() -> ArchiveError:
    return ArchiveError(f"{NAME} nests more than {DEEPEST_NESTING} levels deep")
