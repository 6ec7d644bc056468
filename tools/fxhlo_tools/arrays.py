"""Named tensors in `.npz` and `.safetensors` files."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch

from fxhlo_tools.errors import CommandError, UsageError, first_line

SUFFIXES = (".npz", ".safetensors")


def read(path: Path, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """Arrays that `numpy.savez` was given by position take the `names`, in order."""
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as file:
            arrays = {name: np.asarray(array) for name, array in file.items()}
        if arrays.keys() == {f"arr_{index}" for index in range(len(names))}:
            arrays = {name: arrays[f"arr_{index}"] for index, name in enumerate(names)}
        return {name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="))) for name, array in arrays.items()}
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from error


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
