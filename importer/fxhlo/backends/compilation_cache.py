"""Compiled executables on disk, so that a later process skips XLA's compile."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


class CompilationCache:
    """One file for each executable: a digest, then the bytes. Any number of processes may share the folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()

    def path(self, ingredients: Sequence[bytes]) -> Path:
        """The file for everything that an executable depends on."""
        digests = b"".join(hashlib.sha256(ingredient).digest() for ingredient in ingredients)
        return self.folder / f"{hashlib.sha256(digests).hexdigest()}.executable"

    def read(self, path: Path) -> bytes | None:
        """None for an entry that is missing or damaged, which is then compiled and written again."""
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        digest, executable = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return executable if hashlib.sha256(executable).digest() == digest else None

    def write(self, path: Path, serialize: Callable[[], bytes]) -> None:
        """A cache that cannot be written is worth a warning, but not a failed call."""
        try:
            executable = serialize()
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                draft = Path(scratch, path.name)
                draft.write_bytes(hashlib.sha256(executable).digest() + executable)
                draft.replace(path)
        except (OSError, RuntimeError) as error:
            warnings.warn(f"cannot keep the executable in {self.folder}: {error}", RuntimeWarning, stacklevel=2)
