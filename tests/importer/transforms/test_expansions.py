"""Each expansion gives what XLA gives for the op itself."""

import itertools

import jax
import numpy as np
import pytest
from jax import lax

from fxhlo import backends
from fxhlo.transforms import editing, expansions, modules, serializing


def normal(*shape, dtype=np.float32):
    real, imaginary = np.random.default_rng(sum(shape)).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.issubdtype(dtype, np.complexfloating) else real).astype(dtype)


def lowered(function, *arrays):
    """For a platform on which JAX calls no library."""
    with jax.enable_x64(True):
        return jax.jit(function).trace(*arrays).lower(lowering_platforms=("tpu",)).as_text()


def expanded(text, op, expansion):
    module = modules.parse(text)
    assert f"stablehlo.{op}" in modules.op_counts(module)
    editing.rewrite(module, {op: expansion})
    return module


def assert_alike(text, module, arrays, tolerance=1e-5):
    for ours, theirs in zip(backends.run(serializing.text(module), arrays), backends.run(text, arrays), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


def assert_replaces(op, function, *arrays, tolerance=1e-5):
    text = lowered(function, *arrays)
    module = expanded(text, op, getattr(expansions, op))
    assert f"stablehlo.{op}" not in modules.op_counts(module)
    assert_alike(text, module, arrays, tolerance)


def test_triangular_solve():
    forms = [
        dict(left_side=left, lower=lower, unit_diagonal=left == lower, transpose_a=turns > 0, conjugate_a=turns > 1)
        for left, lower, turns in itertools.product([False, True], [False, True], range(3))
    ]
    a, b = normal(2, 4, 4, dtype=np.complex64) + 4 * np.eye(4, dtype=np.float32), normal(2, 4, 4, dtype=np.complex64)
    assert_replaces("triangular_solve", lambda a, b: [lax.linalg.triangular_solve(a, b, **f) for f in forms], a, b)


@pytest.mark.parametrize("lower", [False, True])
def test_cholesky(lower):
    kind, root = "tensor<2x3x3xcomplex<f32>>", normal(2, 3, 5, dtype=np.complex64)
    text = f"""func.func @main(%a: {kind}) -> {kind} {{
      %factor = stablehlo.cholesky %a, lower = {str(lower).lower()} : {kind}
      return %factor : {kind}
    }}"""
    a = root @ root.conj().mT
    given = np.tril(a) if lower else np.triu(a)
    (factor,) = backends.run(serializing.text(expanded(text, "cholesky", expansions.cholesky)), [given])
    np.testing.assert_allclose(factor, np.linalg.cholesky(a, upper=not lower), atol=1e-5)


@pytest.mark.parametrize("lengths", [(1,), (2, 3, 7), (3, 8), (134,)])
def test_fft(lengths):
    def transforms(z):
        half = lax.fft(z.real, lax.FftType.RFFT, lengths)
        both = [lax.fft(z, kind, lengths) for kind in (lax.FftType.FFT, lax.FftType.IFFT)]
        return half, lax.fft(half, lax.FftType.IRFFT, lengths), *both

    assert_replaces("fft", transforms, normal(2, *lengths, dtype=np.complex128), tolerance=1e-11)


@pytest.mark.parametrize("batching", [(), (1,)])
def test_flat_scatter(batching):
    numbers = lax.ScatterDimensionNumbers((1,), (0,) if batching else (0, 1), (2, 0), batching, batching)
    indices = np.array([[[0, 1], [3, 2]], [[1, 1], [0, -1]], [[2, 4], [3, 2]]])
    arrays = normal(4, 2, 5), indices, normal(3, 2, 2)
    text = lowered(lambda *operands: lax.scatter_add(*operands, numbers), *arrays)
    assert_alike(text, expanded(text, "scatter", expansions.flat_scatter), arrays)


EDGES = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 10, 1e-9, -1e-20, 27, 1000, -1001, 1e30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("op", "name", "function"),
    [
        ("power", "power", lax.pow),
        ("cbrt", "cbrt", lax.cbrt),
        ("exponential_minus_one", "expm1", lax.expm1),
        ("log_plus_one", "log1p", lax.log1p),
    ],
)
def test_functions_give_what_c_gives(op, name, function, dtype):
    arrays = np.meshgrid(*[np.array(EDGES, dtype)] * getattr(np, name).nin)
    (ours,) = backends.run(
        serializing.text(expanded(lowered(function, *arrays), op, getattr(expansions, name))), arrays
    )
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*arrays)
    info, is_whole = np.finfo(dtype), (abs(expected) < 1e6) & (expected == expected.round())
    np.testing.assert_allclose(ours, expected, rtol=max(4 * info.eps, 1e-13), atol=info.tiny)
    assert ours[is_whole].tobytes() == expected[is_whole].tobytes()
