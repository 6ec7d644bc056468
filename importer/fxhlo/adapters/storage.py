"""Tensors as memory: which share it, and whether it may have been written to, without reading it.

A tensor's count of writes misses those through `.data` and by fused optimisers. Copy-on-write misses none: torch clears
that mark of a storage whenever it hands out the address for writing, and copies nothing if no twin is left.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

address = torch._C._data_address  # of a tensor's storage; `data_ptr` would count as a write
write_count = operator.attrgetter("_version")

from_capsule = torch._C._from_dlpack  # what `torch.from_dlpack` ends in, at half its cost

_editions: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
# Arrays that were made of such memory earlier may still read it.
_vacated: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def identity(tensor: torch.Tensor) -> int:
    """Equal for two Python objects that wrap one tensor."""
    return tensor._cdata


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def edit_count(tensor: torch.Tensor) -> int:
    """Grows with each in-place write. Tensors made in inference mode keep no count."""
    return 0 if tensor.is_inference() else write_count(tensor)


def likeness_test(examples: Sequence[torch.Tensor]) -> Callable[[Sequence[Any]], bool]:
    """Tells, in one call to C++, whether some arguments equal these tensors in all but their values and addresses."""
    test = torch._C._dynamo.guards.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    count = len(examples)

    def fits(given: Sequence[Any]) -> bool:
        for x in given:
            if getattr(x, "is_nested", True):  # torch's test would abort the process
                return False
        return len(given) == count and test(*given)

    return fits


def edition(tensor: torch.Tensor) -> int:
    """A number that stays the same only while the tensor's memory does.

    Memory that NumPy or another process can write to gets a new one each time.
    """
    storage = tensor.untyped_storage()
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        return next(_numbers)
    if not torch._C._is_cow_tensor(tensor) or storage not in _editions:
        _editions[storage] = next(_numbers)
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:  # its allocator, such as that of pinned memory, has no copy-on-write
            return next(_numbers)
    return _editions[storage]


def read_in(tensors: list[torch.Tensor]) -> None:
    """Move those that lie in a memory-mapped checkpoint to torch's own memory, with all their views.

    A file puts them at any address, where XLA cannot share them, and nothing tells of a write to them.
    """
    storages = [each.untyped_storage() for each in tensors if each.is_cpu]
    foreign = [each for each in storages if not each.resizable() and hasattr(each, "_swap_data_ptr_")]
    mapped = _private_file_mappings() if foreign else []
    for storage in foreign:
        if any(storage.data_ptr() in span for span in mapped):
            _vacated[storage] = storage.clone()
            storage._swap_data_ptr_(_vacated[storage])


def _private_file_mappings() -> list[range]:
    """Writes to these reach no file and no other process."""
    maps = Path("/proc/self/maps")
    rows = [line.split() for line in maps.read_bytes().splitlines()] if maps.exists() else []
    spans = [span.split(b"-") for span, mode, _, _, inode, *_ in rows if mode.endswith(b"p") and inode != b"0"]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]
