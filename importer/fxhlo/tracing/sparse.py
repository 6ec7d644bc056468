"""Sparse matrices, as their rows, columns and values. A product with one is a gather and a scattered sum."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxhlo.adapters.patching import intercepted
from fxhlo.adapters.torch_internals import FakeTensor
from fxhlo_maps.errors import UnsupportedError


class Sparse:
    """What a model is given for a sparse matrix. Entries at one place add up, as in torch."""

    def __init__(self, rows: Tensor, columns: Tensor, entries: Tensor, shape: Any, layout: torch.layout) -> None:
        self._rows, self._columns, self._entries, self.layout = rows, columns, entries, layout
        self.shape, self.dtype, self.device, self.ndim = torch.Size(shape), entries.dtype, entries.device, 2
        self.is_sparse = layout == torch.sparse_coo

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise UnsupportedError(f"{name} of a sparse matrix cannot be imported; products, sums and to_dense can")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_").removeprefix("sparse_")
        if name in ("mm", "spmm", "matmul", "mv") and len(args) == 2 and not kwargs:
            a, b = args
            return a @ b if isinstance(a, Sparse) else (b.t() @ a.mT).mT
        if name == "sum":
            return Sparse.sum(*args, **kwargs or {})
        if name == "addmm":
            scales = kwargs or {}
            return scales.get("beta", 1) * args[0] + scales.get("alpha", 1) * (args[1] @ args[2])
        if name == "linear" and isinstance(args[0], Tensor) and not kwargs:
            x, weight, *bias = args
            product = (weight @ x.reshape(-1, x.shape[-1]).T).T.reshape(*x.shape[:-1], weight.shape[0])
            return product if not bias or bias[0] is None else product + bias[0]
        raise UnsupportedError(f"{name} of a sparse matrix cannot be imported; products, sums and to_dense can")

    def __matmul__(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise UnsupportedError("a product of two sparse matrices cannot be imported")
        if x.dim() == 1:
            return (self @ x[:, None])[:, 0]
        torch._check(x.shape[-2] == self.shape[1])
        terms = x.index_select(-2, self._columns) * self._entries[:, None]
        return terms.new_zeros(*x.shape[:-2], self.shape[0], x.shape[-1]).index_add(-2, self._rows, terms)

    mm = matmul = mv = __matmul__

    def __mul__(self, factor: float) -> "Sparse":
        if not isinstance(factor, int | float):
            raise UnsupportedError("a sparse matrix can be multiplied elementwise only by a number; use to_dense")
        return Sparse(self._rows, self._columns, self._entries * factor, self.shape, self.layout)

    __rmul__ = __mul__

    def sum(self, dim: Any = None) -> Tensor:
        """Dense, where eager's is sparse."""
        axes = {axis % 2 for axis in ((0, 1) if dim is None else [dim] if isinstance(dim, int) else dim)}
        if len(axes) == 2:
            return self._entries.sum()
        matrix = self if 1 in axes else self.t()
        return matrix @ self._entries.new_ones(matrix.shape[1])

    def t(self) -> "Sparse":
        return Sparse(self._columns, self._rows, self._entries, self.shape[::-1], self.layout)

    T = mT = property(t)

    def to(self, *args: Any, **kwargs: Any) -> "Sparse":
        return Sparse(self._rows, self._columns, self._entries.to(*args, **kwargs), self.shape, self.layout)

    def float(self) -> "Sparse":
        return self.to(torch.float32)

    def coalesce(self) -> "Sparse":
        return self

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def dim(self) -> int:
        return 2

    def to_dense(self) -> Tensor:
        return self._entries.new_zeros(self.shape).index_put((self._rows, self._columns), self._entries, True)


def parts_of(matrix: Tensor) -> dict[str, Tensor]:
    """The entries lie in the matrix's own memory."""
    if matrix.dim() != 2 or matrix.dense_dim() or matrix.layout not in (torch.sparse_coo, torch.sparse_csr):
        raise UnsupportedError(f"a {matrix.layout} tensor of shape {list(matrix.shape)} is no plain sparse matrix")
    if matrix.layout == torch.sparse_coo:
        return dict(zip(("rows", "columns"), matrix._indices()), entries=matrix._values())
    rows = torch.repeat_interleave(matrix.crow_indices().diff())
    return {"rows": rows, "columns": matrix.col_indices(), "entries": matrix.values()}


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    with (
        intercepted(torch, "sparse_coo_tensor", _from_coordinates),
        intercepted(FakeTensor, "to_sparse", _from_dense),
        intercepted(FakeTensor, "to_sparse_csr", functools.partial(_from_dense, layout=torch.sparse_csr)),
    ):
        yield


def constructed(_: Any, kind: Any, indices: Any, values: Any, size: Any = None) -> Sparse:
    """For `torch.sparse.FloatTensor` and its kin."""
    return _from_coordinates(None, indices, values, size, dtype=kind.dtype)


def _from_dense(_: Any, x: Tensor, *, layout: torch.layout = torch.sparse_coo) -> Sparse:
    if x.dim() != 2:
        raise UnsupportedError("a sparse tensor can be imported only as a matrix")
    rows, columns = x.nonzero().unbind(1)
    return Sparse(rows, columns, x[rows, columns], x.shape, layout)


def _from_coordinates(
    _: Any, indices: Any, values: Any, size: Any = None, *, dtype: Any = None, **others: Any
) -> Sparse:
    indices, values = torch.as_tensor(indices), torch.atleast_1d(torch.as_tensor(values, dtype=dtype))
    if size is None or len(size) != 2 or values.dim() != 1:
        raise UnsupportedError("a sparse tensor can be imported only as a matrix whose size is given")
    return Sparse(indices[0], indices[1], values, size, torch.sparse_coo)
