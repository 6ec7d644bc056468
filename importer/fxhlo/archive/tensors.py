"""Tensors in safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from fxhlo.adapters import storage


def write(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """safetensors has no complex128, so that goes as float64 with a last axis of two."""
    owners: set[int] = set()
    plain = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        tensor = torch.view_as_real(tensor) if tensor.dtype == torch.complex128 else tensor
        tensor = tensor.view(torch.uint8) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor  # it misreads those
        # It refuses tensors that share memory.
        plain[name] = tensor.clone() if storage.storage_identity(tensor) in owners else tensor
        owners.add(storage.storage_identity(plain[name]))
    path.touch()
    mode = path.stat().st_mode
    save_file(plain, path, metadata={"format": "pt"})
    path.chmod(mode)  # it leaves a file that only its owner can read


def read(path: Path, dtypes: Mapping[str, torch.dtype]) -> dict[str, torch.Tensor]:
    """`dtypes` tells which tensors are complex128 or float4."""
    stored = load_file(path, backend="pread")  # a mapped file could change under a program
    return {name: with_dtype(tensor, dtypes.get(name)) for name, tensor in stored.items()}


def with_dtype(stored: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if (dtype, stored.dtype) == (torch.float4_e2m1fn_x2, torch.uint8):
        return stored.view(dtype)
    is_pairs = (dtype, stored.dtype, stored.shape[-1:]) == (torch.complex128, torch.float64, (2,))
    return torch.view_as_complex(stored) if is_pairs else stored
