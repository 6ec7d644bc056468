"""Named tensors in `.npz` and `.safetensors` files."""

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch

from fxhlo_tools.errors import CommandError, UsageError, first_line

SUFFIXES = (".npz", ".safetensors")
_DAMAGE = (EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)


def read(path: Path, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """Arrays that `numpy.savez` was given by position take the `names`, in order."""
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as file:
            tensors = {name: _as_tensor(name, array) for name, array in file.items()}
    except (OSError, *_DAMAGE) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from error
    by_position = {f"arr_{index}": name for index, name in enumerate(names) if name not in tensors}
    return {by_position.get(name, name): tensor for name, tensor in tensors.items()}


def _as_tensor(name: str, array: np.ndarray | bytes) -> torch.Tensor:
    if not isinstance(array, np.ndarray):
        raise ValueError(f"it holds {name}, which is not an array; write it with numpy.savez")
    if array.dtype.kind not in "biufc":
        raise ValueError(f"{name} holds {array.dtype}, not numbers; bfloat16 and float8 need a .safetensors file")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def encode(path: Path, tensors: Mapping[str, torch.Tensor]) -> bytes:
    """In the format that the path's suffix names."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.save(tensors)
        buffer = io.BytesIO()
        np.savez(buffer, **{name: tensor.numpy() for name, tensor in tensors.items()})
        return buffer.getvalue()
    except (TypeError, KeyError, safetensors.SafetensorError) as error:
        other = next(suffix for suffix in SUFFIXES if suffix != path.suffix.lower())
        raise CommandError(f"cannot write {path}: it cannot hold an output's dtype ({error}); use {other}") from error
