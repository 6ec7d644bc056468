"""What the runtime asks of a back end, and how one can fail."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fxhlo.transforms import modules
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error

HOST = torch.device("cpu")

Executable = Callable[[Sequence[Any]], list[Any]]  # from a back end's own arrays to more of them
Loaded = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class Backend(ABC):
    """Compiles modules, and holds the arrays that they run on. Each method changes the module that it is given."""

    is_foreign = True  # whether it must get exactly the module that is dumped

    def prepare(self, module: Any) -> None:  # noqa: B027
        """Edit a module so that this back end computes what it says."""

    @abstractmethod
    def compile(self, module: Any) -> Executable:
        """For a module that is prepared."""

    @abstractmethod
    def put(self, tensor: torch.Tensor) -> Any:
        """The tensor as an array, which may share its memory."""

    @abstractmethod
    def get(self, array: Any, where: torch.device = HOST) -> torch.Tensor:
        """Waits for the array, and takes over its memory if it is already where it is wanted."""

    def put_weight(self, name: str, tensor: torch.Tensor, *, is_state: bool) -> Any:
        """State may be updated in place."""
        return self.put(tensor)

    def shares(self, tensor: torch.Tensor, dtype: torch.dtype) -> bool:
        """Whether `put` gives an array of this dtype in the tensor's own memory."""
        return False

    def wait(self, array: Any) -> None:  # noqa: B027
        """Until the call that gives this array has ended."""

    def text(self, executable: Executable) -> str:
        raise Error("only XLA shows the text of what it has compiled")

    def executable(self, module: Any) -> Executable:
        self.prepare(module)
        return self.compile(module)

    def call(self, module: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [*map(self.get, self.executable(module)([*map(self.put, tensors)]))]


class NumpyBackend(Backend):
    """One that takes and gives NumPy arrays at each call. Between calls, they are tensors on the host."""

    @abstractmethod
    def load(self, module: Any) -> Loaded:
        """For a module that is prepared."""

    def compile(self, module: Any) -> Executable:
        count = len(modules.result_types(module))
        loaded = self.load(module)

        def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            results = loaded([*map(_read_only, tensors)])
            if len(results) != count:
                raise ProtocolError(f"the back end gave {len(results)} results, but the module has {count}")
            return [*map(hlo.from_numpy, results)]

        return run

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()

    def get(self, array: torch.Tensor, where: torch.device = HOST) -> torch.Tensor:
        return array.to(where)

    def shares(self, tensor: torch.Tensor, dtype: torch.dtype) -> bool:
        return tensor.is_cpu and is_row_major(tensor, dtype)


def _read_only(tensor: torch.Tensor) -> np.ndarray:
    """By way of DLPack, since torch never again resizes a tensor that NumPy has seen."""
    array = hlo.to_numpy(torch.from_dlpack(tensor))
    array.flags.writeable = False
    return array


def is_row_major(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether its memory holds just its values, in this dtype."""
    is_dense = tensor.numel() > 0 and tensor.is_contiguous()
    return is_dense and tensor.dtype == dtype and not (tensor.is_conj() or tensor.is_neg())


def require_static(module: Any, who: str) -> None:
    kind = modules.main_of(module).attributes["function_type"].value
    if not all(tensor.has_static_shape for tensor in (*kind.inputs, *kind.results)):
        raise Error(f"{who} only static shapes; fix the sizes with Program.specialize first")


class ProtocolError(Error):
    """A back end is not one, or gives something other than the results of `@main`."""


class BackendFailure(Error):
    """A back end gave no results for a module. The `kind` is "refused", "crash" or "hang"."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return f"the back end {FAILURES[self.kind]}: {self.message}"


FAILURES = {"refused": "refused the module", "crash": "crashed", "hang": "hung"}


def message_of(error: Exception) -> str:
    """With what a compiler said, if it ran as a command."""
    said = getattr(error, "stderr", None) or ""
    text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return f"{text}\n{said.decode(errors='replace') if isinstance(said, bytes) else said}".strip()
