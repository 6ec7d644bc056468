"""Results that are not unique, reduced to what defines them.

A form takes a result and the arguments of its call, and returns values that every right answer shares and that no wrong
one has: for an SVD, the singular values, the product of the factors, and the Gram matrices of the vectors. Ours and
eager's go through the same form, and are then compared like any other result. Forms are keyed by the entry's name
without its variant, and receive float64 copies, so that they add no rounding of their own.
"""

import torch

UNIQUE_FORMS = {}


def unique_form(*names, changes_gradient=False):
    """`changes_gradient` says that the free choice also shows in the gradient, which then cannot be compared."""

    def register(form):
        form.changes_gradient = changes_gradient
        UNIQUE_FORMS.update(dict.fromkeys(names, form))
        return form

    return register


def _gram(vectors):
    return vectors.mH @ vectors


# Linear algebra


@unique_form("linalg.svd", changes_gradient=True)
def linalg_svd(result, *args, **kwargs):
    u, s, vh = result
    rank = s.shape[-1]
    return s, (u[..., :rank] * s.unsqueeze(-2)) @ vh[..., :rank, :], _gram(u), _gram(vh.mH)


@unique_form("svd", changes_gradient=True)
def svd(result, *args, **kwargs):
    u, s, v = result
    return linalg_svd((u, s, v.mH))


@unique_form("linalg.eigh", changes_gradient=True)
def eigh(result, *args, **kwargs):
    values, vectors = result
    return values, (vectors * values.unsqueeze(-2)) @ vectors.mH, _gram(vectors)


@unique_form("linalg.eig", changes_gradient=True)
def eig(result, a, *, out=None):
    values, vectors = result
    residual = a.to(vectors.dtype) @ vectors - vectors * values.unsqueeze(-2)
    return values, residual / torch.linalg.matrix_norm(a, keepdim=True), vectors.norm(dim=-2)


# Sorting and selecting: which of several equal values an index names is free, unless the sort is stable.


def _take(x, dim, indices):
    """The values that the indices name, and whether any is named twice."""
    if x.ndim == 0:
        return x, indices
    return x.gather(dim, indices), (indices.sort(dim).values.diff(dim=dim) == 0).any()


@unique_form("sort")
def sort(result, x, dim=-1, descending=False, *, stable=False, out=None):
    return result if stable else (result[0], _take(x, dim, result[1]))


@unique_form("argsort")
def argsort(result, x, dim=-1, descending=False, *, stable=False, out=None):
    return result if stable else _take(x, dim, result)


@unique_form("topk")
def topk(result, x, k, dim=-1, largest=True, sorted=True, *, out=None):
    values, indices = result
    if not sorted and x.ndim:
        values, order = values.sort(dim)
        indices = indices.gather(dim, order)
    return values, _take(x, dim, indices)


def _selected(result, x, dim, keepdim):
    values, indices = result
    return values, _take(x, dim, indices if keepdim or x.ndim == 0 else indices.unsqueeze(dim))


@unique_form("kthvalue")
def kthvalue(result, x, k, dim=-1, keepdim=False, *, out=None):
    return _selected(result, x, dim, keepdim)


@unique_form("median", "nanmedian", "mode")
def median(result, x, dim=-1, keepdim=False, *, out=None):
    return result if isinstance(result, torch.Tensor) else _selected(result, x, dim, keepdim)
