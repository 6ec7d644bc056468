"""XLA's faster forms give eager's results, and are really taken."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn

import fxhlo
from support import assert_same


def assert_form(function, inputs, has=(), lacks=(), **tolerances):
    program = fxhlo.export(function, inputs)
    with torch.no_grad():
        assert_same(program(*inputs), function(*inputs), **tolerances)
    compiled = program.compiled_text(*inputs)
    assert all(word in compiled for word in has) and not any(word in compiled for word in lacks)
    assert "custom_call" not in program.text()
    return program


def awkward(dtype, *shape):
    """With many ties, and for floats both zeros, both NaNs, infinities and subnormal numbers."""
    x = (torch.randn(shape) * 20).round().abs().to(dtype)
    if dtype.is_floating_point:
        odd = torch.tensor([0.0, -0.0, math.inf, -math.inf, torch.finfo(dtype).tiny / 4, -torch.finfo(dtype).tiny / 4])
        x.view(-1)[torch.randperm(x.numel())[:60]] = odd.to(dtype).repeat(10)
        x.view(-1)[:2] = torch.tensor([math.nan, -math.nan])
    return x - 9 if dtype.is_signed and not dtype.is_floating_point else x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.uint8], ids=str)
def test_sorts(dtype):
    def sorts(x):
        return x.sort(dim=1, stable=True), x.sort(dim=1, stable=True, descending=True), (x + x).sort(1).values

    assert_form(sorts, (awkward(dtype, 2, 300, 2),), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
def test_a_long_vector_of_integers_is_counted_or_sorted_by_its_span(dtype):
    def sorts(x):
        return x.sort().values, (x + 1).sort(descending=True).values

    n, least, most = 2**13, torch.iinfo(dtype).min, torch.iinfo(dtype).max
    order = torch.randperm(n)
    program = fxhlo.export(sorts, (order.to(dtype),))
    for x in (order - 5, order * 0, order % 7 + least, most - order % 7, order + (order > 0), order * (most // n)):
        assert_same(program(x.to(dtype)), sorts(x.to(dtype)))
    assert "scatter" in program.compiled_text(x.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int16], ids=str)
def test_top_k_takes_the_first_of_equals(dtype):
    x = awkward(dtype, 2, 400, 3)
    program = fxhlo.export(lambda x: (x.topk(30, 1), x.topk(7, 1, largest=False)), (x,))
    for ours, count, descending in zip(program(x), (30, 7), (True, False)):
        theirs = x.sort(dim=1, stable=True, descending=descending)
        assert_same([*ours], [each[:, :count] for each in theirs], rtol=0, atol=0)
    assert "TopK" in program.compiled_text(x) and " sort(" not in program.compiled_text(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_one_element_is_selected_without_a_sort(dtype):
    x = awkward(dtype, 3, 300)
    program = fxhlo.export(lambda x: (x.nanmedian(1), (x + x).kthvalue(17, 1), x[1:].median()), (x,))
    on_the_plain_module = fxhlo.export(lambda x: (x.nanmedian(1), (x + x).kthvalue(17, 1)), (x,), backend="interpreter")
    assert_same(program(x)[:2], on_the_plain_module(x), rtol=0, atol=0)
    assert_same([program(x)[0].values, program(x)[2]], [x.nanmedian(1).values, x[1:].median()], rtol=0, atol=0)
    assert " sort(" not in program.compiled_text(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_extremes(dtype):
    x = awkward(dtype, 4, 300)
    x[3] = x[3].abs().nan_to_num(posinf=1)
    assert_form(lambda x: (x.max(1), x.min(1, keepdim=True), x.argmin()), (x,), lacks=["f64"], rtol=0, atol=0)


def rebuilt(a):
    (u, s, vh), (w, v), (q, r) = linalg.svd(a, full_matrices=False), linalg.eigh(a @ a.mH), linalg.qr(a)
    return u * s[..., None, :] @ vh, s, linalg.svdvals(a.mT), v * w[..., None, :] @ v.mH, w, q, r


@pytest.mark.parametrize(("shape", "dtype"), [((2, 26, 30), torch.float64), ((30, 25), torch.complex128)])
def test_spectral_kernels(shape, dtype):
    a = torch.randn(shape, dtype=dtype)
    assert_form(rebuilt, (a,), has=["gesdd", "evd", "geqrf"])


def test_a_general_eigenproblem():
    assert_form(lambda a: linalg.eigvals(a).abs().sort().values, (a := torch.randn(25, 25).double(),), ["gees"])
    values, vectors = fxhlo.export(lambda a: linalg.eig(a), (a,))(a)
    torch.testing.assert_close(a.to(vectors.dtype) @ vectors, vectors * values)


def test_a_kernel_that_fails_leaves_the_answer_to_the_loop():
    def factors(a):
        return linalg.lu_factor_ex(a)[:2], linalg.cholesky_ex(a).info, linalg.cholesky_ex(a).L[:20, :20]

    a = (x := torch.randn(40, 40).double()) @ x.T + torch.eye(40)
    program = assert_form(factors, (a,), has=["getrf", "potrf"])
    a[30, 30] = -1
    assert_same(program(a), factors(a))
    assert program(a)[1] == 31


def test_a_padded_matrix_takes_no_kernel():
    a = (x := torch.randn(26, 26).double()) @ x.T + torch.eye(26)
    program = fxhlo.export(lambda a: linalg.inv(a), (a,), dynamic_shapes=({0: "n", 1: "n"},)).bounded(n=30)
    assert_same(program(a), linalg.inv(a))
    assert "fxhlo.algorithm" not in program.text()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_row_of_half_precision(dtype):
    x, weight = torch.randn(1, 160).to(dtype), torch.randn(160, 160).to(dtype)
    assert_form(lambda x, weight: (F.linear(x, weight), x @ weight), (x, weight), lacks=[" dot("])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(8, 8, (3, 2), (2, 1), (1, 2), (1, 2), groups=8), (2, 8, 31, 30)),
        (nn.ConvTranspose1d(8, 8, 4, 3, 2, 1, groups=8), (2, 8, 99)),
    ],
    ids=["plain", "transposed"],
)
def test_depthwise_convolutions(layer, shape):
    assert_form(layer, (torch.randn(shape),), lacks=[" convolution("])


@pytest.mark.parametrize("settings", [(4, 2, 0, 0, 1), ((3, 1, 2), (2, 2, 3), (1, 0, 1), (1, 0, 2), 2)], ids=str)
def test_transposed_convolutions_in_three_dimensions(settings):
    assert_form(nn.ConvTranspose3d(4, 6, *settings), (torch.randn(2, 4, 4, 5, 6),), lacks=["lhs_dilate"])


def test_convolutions_in_three_dimensions():
    layer = nn.Conv3d(4, 6, (3, 2, 1), (2, 1, 2), (2, 1, 0), (2, 1, 1), groups=2)
    assert_form(layer, (torch.randn(2, 4, 13, 9, 12),), lacks=["b012f"])


def test_inverse_roots():
    x = awkward(torch.float32, 300)
    assert_form(torch.rsqrt, (x,), lacks=["rsqrt(", "f64["], rtol=2e-7, atol=0)
    assert_form(torch.rsqrt, (awkward(torch.float16, 300),), lacks=["rsqrt(", "f64["])


def test_sums_of_a_few_terms():
    x = awkward(torch.float32, 2, 4096, 2).nan_to_num(0, 0, 0).round()
    x[:, 0] = -0.0
    program = assert_form(lambda x: (x.sum(0), x.sum((0, 2))), (x,), lacks=["reduce("], rtol=0, atol=0)
    assert not program(x)[1][0].signbit()


def test_a_residual_sum_is_stored_once():
    def blocks(x, weight):
        for _ in range(3):
            x = (x + x @ weight).relu()
        return x

    inputs = torch.randn(512, 32), torch.randn(32, 32) / 8
    compiled = assert_form(blocks, inputs, atol=1e-4, rtol=1e-4).compiled_text(*inputs)
    assert compiled.count(" maximum(") == 3


def test_the_weights_of_a_sampling_are_computed_once_for_all_channels():
    inputs = torch.randn(1, 16, 8, 8), torch.randn(1, 32, 32, 2).tanh()
    assert_form(lambda *inputs: F.grid_sample(*inputs, align_corners=True), inputs, has=["opt-barrier"])
