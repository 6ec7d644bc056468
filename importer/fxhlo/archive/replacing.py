"""Puts a new folder in the place of an old one, so that at every moment one of the two is whole."""

import contextlib
import ctypes
import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from safetensors import SafetensorError

from fxhlo.archive import manifest
from fxhlo_maps.errors import ArchiveError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_LONGEST_NAME = 48  # at four bytes a character, this leaves room for a suffix


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Gives an empty draft beside the folder. If the block succeeds, the draft becomes the folder."""
    try:
        target = folder.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = _beside(target, f"draft-{uuid.uuid4().hex[:12]}")
        with contextlib.ExitStack() as until_done:
            # Saves write their drafts side by side, but take turns at looking at the folder and at replacing it.
            with _claimed(target.parent, wait=True):
                _recover(target)
                _own_files(target)
                _remove_abandoned_drafts(target)
                draft.mkdir()
                until_done.callback(shutil.rmtree, draft, ignore_errors=True)  # by then it may hold the old folder
                until_done.enter_context(_claimed(draft))
            yield draft
            for path in [*draft.rglob("*"), draft]:
                _flush(path)
            with _claimed(target.parent, wait=True):
                _put_in_place(draft, target)
    except (ArchiveError, OSError, SafetensorError) as error:
        raise ArchiveError(f"cannot save to {folder}: {getattr(error, 'strerror', None) or error}") from error


def check_destination(folder: Path) -> None:
    """Refuse a hopeless folder before the long work of an import."""
    try:
        _own_files(folder.resolve())
    except (ArchiveError, OSError) as error:
        raise ArchiveError(f"cannot save to {folder}: {getattr(error, 'strerror', None) or error}") from error


def located(folder: Path) -> Path:
    """The folder, or the place where a save that was killed in mid-swap left it."""
    aside = _beside(folder.resolve(), "previous")
    return aside if not folder.exists() and aside.is_dir() else folder


def _beside(target: Path, purpose: str) -> Path:
    name = target.name
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}"
    return target.parent / f".{name}.fxhlo-{purpose}"


def _recover(target: Path) -> None:
    """Finish a swap in steps, wherever it stopped."""
    if (found := located(target)) != target:
        found.rename(target)
    shutil.rmtree(_beside(target, "previous"), ignore_errors=True)


def _own_files(target: Path) -> Collection[str]:
    """What an earlier save put in the folder. Raises if the folder is not one to replace."""
    if not target.exists():
        return ()
    if not target.is_dir():
        raise ArchiveError("it is a file, not a folder")
    if Path.cwd().is_relative_to(target) or target.is_mount():
        raise ArchiveError("the working folder or a mount point cannot be replaced; name a new folder inside it")
    if not any(target.iterdir()):
        return ()
    try:
        return {manifest.NAME, *manifest.peek(target)["files"]}
    except ArchiveError as error:
        raise ArchiveError(
            f"the folder is not empty, and is not a saved program that can be replaced ({error})"
        ) from None


@contextlib.contextmanager
def _claimed(folder: Path, *, wait: bool = False) -> Iterator[bool]:
    """Whether no other save holds this folder. A claim ends with its process, however that ends."""
    import fcntl  # only saving needs a POSIX system

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_ours = True
        except OSError:  # held, or the file system has no locks
            is_ours = False
        yield is_ours
    finally:
        os.close(descriptor)


def _remove_abandoned_drafts(target: Path) -> None:
    for draft in target.parent.glob(glob.escape(_beside(target, "draft-").name) + "[0-9a-f]" * 12):
        with contextlib.suppress(OSError), _claimed(draft) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(draft)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _put_in_place(draft: Path, target: Path) -> None:
    if not (own := _own_files(target)):
        draft.rename(target)  # which replaces an empty folder, and no other
    else:
        _carry_over(target, draft, own, target)
        shutil.copymode(target, draft)
        if not _exchange(draft, target):
            _exchange_in_steps(draft, target)
    _flush(target.parent)


def _carry_over(source: Path, destination: Path, own: Collection[str], root: Path) -> None:
    """Whatever the user has added to a saved folder stays in it."""
    for path in source.iterdir():
        name, copy = path.relative_to(root).as_posix(), destination / path.name
        if name in own:
            continue
        if path.is_dir() and not path.is_symlink():
            if not any(each.startswith(f"{name}/") for each in own):
                copy.mkdir(exist_ok=True)
            _carry_over(path, copy, own, root)
        elif os.path.lexists(copy):
            raise ArchiveError(f"it would overwrite {name}, which no earlier save put there")
        else:
            destination.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy, follow_symlinks=False)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0


def _exchange_in_steps(draft: Path, target: Path) -> None:
    try:
        target.rename(_beside(target, "previous"))
        draft.rename(target)
    finally:
        _recover(target)
