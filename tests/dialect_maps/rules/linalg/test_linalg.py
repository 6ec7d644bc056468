"""Linear algebra on awkward matrices, which go through each program as one batch."""

import math

import pytest
import torch
from torch import linalg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxhlo
from support import assert_matches_eager, assert_same

both_kinds = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=["real", "complex"])
BATCH_AND_SQUARE = {0: "batch", 1: "n", 2: "n"}


def run(function, *args):
    return fxhlo.export(function, args)(*args)


def awkward(m, n, dtype):
    """Random, rank-deficient, graded, huge, tiny, with repeated singular values, with zero rows, constant and zero."""
    random = torch.randn(m, n, dtype=dtype)
    u, s, vh = linalg.svd(random, full_matrices=False)
    graded = random * torch.logspace(0, -12, n, dtype=torch.float64)
    repeated = (u * (s > s.median()).add(1)) @ vh
    gaps = random * (torch.arange(m) % 2)[:, None]
    kinds = [random, u[:, :2] @ vh[:2], graded, random * 1e200, random * 1e-200, repeated, gaps]
    return torch.stack([*kinds, torch.ones_like(random), torch.zeros_like(random)])


def size_of(a):
    return a.abs().amax((-2, -1), keepdim=True).clamp_min(1e-300)


def assert_near(actual, expected, a, tolerance=1e-12):
    """To within rounding errors of the size of each matrix in `a`."""
    assert_close(actual / size_of(a), expected / size_of(a), rtol=0, atol=tolerance)


def assert_orthonormal(columns):
    gram = columns.mH @ columns
    assert_close(gram, torch.eye(gram.shape[-1], dtype=gram.dtype).expand_as(gram), rtol=0, atol=1e-13)


@pytest.mark.parametrize(("m", "n", "dtype"), [(40, 33, torch.float64), (6, 11, torch.complex128)])
def test_svd_and_qr(m, n, dtype):
    a = awkward(m, n, dtype)
    (u, s, vh), (q, r) = run(lambda a: (tuple(linalg.svd(a)), tuple(linalg.qr(a, "complete"))), a)
    assert_near(s[:, None], linalg.svdvals(a)[:, None], a)
    assert_near((u[..., : min(m, n)] * s[:, None]) @ vh[:, : min(m, n)], a, a)
    assert_near(q @ r.triu(), a, a)
    for columns in (u, vh, q):
        assert_orthonormal(columns)


@pytest.mark.parametrize(("n", "dtype"), [(40, torch.float64), (7, torch.complex128)])
def test_eigh_reads_one_triangle(n, dtype):
    a = awkward(n, n, dtype)
    a = torch.cat([a + a.mH, a[[1, 2, 5, 6]] @ a[[1, 2, 5, 6]].mH])
    values, vectors = run(lambda a: tuple(linalg.eigh(a, "U")), a.triu() + torch.full_like(a, math.nan).tril(-1))
    assert_near(values[:, None], linalg.eigvalsh(a)[:, None], a)
    assert_near((vectors * values[:, None]) @ vectors.mH, a, a)
    assert_orthonormal(vectors)


@both_kinds
def test_eig(dtype):
    n = 12
    cycle, scales = torch.eye(n, dtype=dtype).roll(1, 0), torch.logspace(0, 20, n, dtype=torch.float64)
    a = awkward(n, n, dtype)
    a = torch.cat([a, torch.stack([cycle, a[0] * scales / scales[:, None], a[0] - a[0].mT, a[0].tril(), cycle.tril()])])
    values, vectors = run(lambda a: tuple(linalg.eig(a)), a)
    assert_near(a.to(vectors.dtype) @ vectors, vectors * values[:, None], a)
    assert_close(vectors.norm(dim=-2), torch.ones(len(a), n, dtype=torch.float64))
    expected = linalg.eigvals(a)
    distances = (values[:, None] - expected[..., None]).abs() / size_of(expected[:, None])
    assert max(distances.amin(1).max(), distances.amin(2).max()) < 1e-9
    if not dtype.is_complex:
        assert torch.equal(values.imag.sort().values, (-values.imag).sort().values)


@both_kinds
def test_factorisations_have_lapacks_form(dtype):
    def factor(tall, a, b):
        packed, taus = torch.geqrf(tall)
        products = torch.ormqr(packed, taus, b, transpose=True), torch.ormqr(packed, taus, b.mT, left=False)
        lu, pivots = linalg.lu_factor(a)
        solved = linalg.lu_solve(lu, pivots, b, adjoint=True), linalg.solve(a, b.mT, left=False)
        return packed, taus, products, tuple(linalg.lu(tall)), lu, pivots, solved, tuple(linalg.slogdet(a))

    assert_matches_eager(factor, tuple(torch.randn(2, 40, n, dtype=dtype) for n in (9, 40, 3)))


@pytest.mark.parametrize(
    ("dtype", "hermitian"), [(torch.float64, False), (torch.complex128, False), (torch.complex128, True)]
)
def test_ldl_pivots_in_blocks(dtype, hermitian):
    def solve(a, b):
        packed, pivots = linalg.ldl_factor(a, hermitian=hermitian)
        return packed, pivots, linalg.ldl_solve(packed, pivots, b, hermitian=hermitian)

    a, b = torch.randn(8, 13, 13, dtype=dtype), torch.randn(8, 13, 2, dtype=dtype)
    assert (solve(a, b)[1] < 0).any()
    assert_matches_eager(solve, (a, b))


def test_solving_is_backward_stable():
    u, _, vh = linalg.svd(torch.randn(40, 40, dtype=torch.float64))
    a = (u * torch.logspace(0, -14, 40, dtype=torch.float64)) @ vh
    b = a @ torch.randn(40, 2, dtype=torch.float64)
    assert_close(a @ run(lambda a, b: linalg.solve(a, b), a, b), b, rtol=0, atol=1e-14)


def test_failures_are_reported_as_in_eager():
    def statuses(a):
        infos = [f(a).info for f in (linalg.cholesky_ex, linalg.inv_ex, linalg.lu_factor_ex, linalg.ldl_factor_ex)]
        return infos, linalg.det(a), tuple(linalg.slogdet(a)), a.logdet(), linalg.matrix_rank(a), linalg.pinv(a)

    indefinite = torch.tensor([[1.0, 2, 3], [2, 1, 5], [3, 5, 1]])
    a = torch.stack([torch.eye(3), indefinite, torch.ones(3, 3), torch.zeros(3, 3), torch.tensor([1.0, -1, 0]).diag()])
    assert_matches_eager(statuses, (a,))


@pytest.mark.parametrize(
    ("function", "fill", "problem"),
    [
        (linalg.cholesky, -1.0, "not positive-definite"),
        (linalg.inv, 1.0, "singular"),
        (linalg.svdvals, math.nan, "holds NaN"),
    ],
)
def test_checks_raise_where_eager_does(function, fill, problem):
    program = fxhlo.export(lambda a: function(a), (torch.eye(2),), checks=True)
    assert_close(program(torch.eye(2)), function(torch.eye(2)))
    with pytest.raises(fxhlo.Error, match=problem):
        program(torch.full((2, 2), fill))


@pytest.mark.slow
def test_dynamic_batches_and_sizes():
    def functions(a):
        positive = a @ a.mT + torch.eye(a.shape[-1], dtype=a.dtype)
        spectra = linalg.eigvalsh(positive), linalg.svdvals(a)
        return linalg.cholesky(positive), linalg.inv(a), linalg.det(a), tuple(linalg.qr(a)), spectra, a.matrix_exp()

    calls = [(torch.randn(batch, n, n, dtype=torch.float64),) for batch, n in ((2, 3), (3, 8))]
    assert_matches_eager(functions, *calls, dynamic_shapes=[BATCH_AND_SQUARE])


def test_the_module_does_not_grow_with_the_matrix():
    def counts(n):
        return fxhlo.export(lambda a: (linalg.inv(a), tuple(linalg.svd(a))), (torch.eye(n),)).op_counts().total()

    assert counts(500) == counts(300)  # the masks of a small one are folded


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
def test_empty_matrices(shape):
    functions = (
        linalg.cholesky,
        linalg.inv,
        linalg.det,
        linalg.eigvalsh,
        linalg.eigvals,
        linalg.pinv,
        torch.matrix_exp,
    )
    assert_matches_eager(lambda a: [function(a) for function in functions], (torch.zeros(shape),))


def test_matrix_exp_of_small_large_and_broken_matrices():
    a = torch.randn(4, 6, 6, dtype=torch.float64) * torch.tensor([1e-9, 1, 20, math.nan])[:, None, None]
    assert_matches_eager(lambda a: linalg.matrix_exp(a), (a,))


@pytest.mark.parametrize(("driver", "m", "n"), [("gels", 7, 3), ("gelsd", 3, 7)])
def test_least_squares(driver, m, n):
    a, b = torch.randn(2, m, n, dtype=torch.float64), torch.randn(2, m, 2, dtype=torch.float64)
    if driver != "gels":
        a[0, 1] = a[0, 0]
    graph = make_fx(lambda a, b: tuple(linalg.lstsq(a, b, driver=driver)))(a, b)
    assert_same(fxhlo.import_graph(graph, (a, b))(a, b), graph(a, b))


def test_distances():
    def distances(x, y):
        return [(torch.cdist(x, y, p), torch.pdist(x, p)) for p in (0, 0.5, 1, 2, 3, math.inf)]

    x = 1000 + torch.randn(5, 3)  # far from the origin, where a formula with squares would cancel
    assert_matches_eager(distances, (x, x[None, :2] + torch.tensor([0, 0, 1])))


def test_a_decomposed_program_keeps_its_checks_and_its_writes():
    class Model(torch.nn.Module):
        def forward(self, a):
            return linalg.inv(a.mul_(2)), linalg.cholesky(a)

    program = fxhlo.import_program(torch.export.export(Model(), (torch.eye(2),)).run_decompositions(), checks=True)
    a = torch.eye(2) * 2
    torch.testing.assert_close((*program(a), a), (torch.eye(2) / 4, torch.eye(2) * 2, torch.eye(2) * 4))
    with pytest.raises(fxhlo.InputError, match="singular"):
        program(torch.zeros(2, 2))
