"""Which files a flag may write: new ones, and earlier outputs of the same kind."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from fxhlo_tools.errors import UsageError
from fxhlo_tools.sources import saved

_HEAD = 2**22  # enough for the locations that come before a module


def check_writable(path: Path, source: str, is_earlier: Callable[[Path], bool]) -> None:
    """Refuse a hopeless output path before the long work, not after it."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if path.resolve() in (Path(source).resolve(), Path(source.rpartition(":")[0]).resolve()):
        raise UsageError(f"cannot write {path}: it is the model's own file")
    saved.refuse_overwriting(path)
    try:
        if path.is_file() and path.stat().st_size and not is_earlier(path):
            raise UsageError(
                f"cannot write {path}: it is not an earlier output of this kind; delete it or name another"
            )
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def is_dump(path: Path) -> bool:
    """Our modules label their results, and torch-mlir's are in its own dialect."""
    head = _head(path)
    if re.search(rb"^module\b|func\.func\b", head, re.MULTILINE):
        return bool(re.match(rb"(#.*\n)*module\b", head) and re.search(rb"fxhlo\.role = |@main\(.*!torch\.", head))
    # Named as a dump, and neither a checkpoint nor a module of the user's own.
    return path.resolve().suffix.lower() == ".mlir" and head.isascii() and b"\0" not in head


def is_report(path: Path) -> bool:
    return re.match(rb"<!doctype html>.{,300}: fxhlo check</title>", _head(path), re.DOTALL) is not None


def is_junit(path: Path) -> bool:
    return re.search(rb"<testsuites?\b", _head(path)[:1000]) is not None


def holds_outputs(path: Path) -> bool:
    """By the names of its arrays. A checkpoint may have a layer that is called `output`."""
    from safetensors import SafetensorError, safe_open

    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                names = [name.removesuffix(".npy") for name in archive.namelist()]
        else:
            with safe_open(path, "numpy") as file:
                names = list(file.keys())
    except (zipfile.BadZipFile, SafetensorError):
        return False
    return all(name.partition(".")[0] == "output" and not name.endswith((".weight", ".bias")) for name in names)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)
