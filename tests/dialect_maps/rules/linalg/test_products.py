import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxhlo
from support import assert_matches_eager


def test_products_of_bytes_do_not_overflow():
    a, b = torch.randint(-128, 128, (17, 32), dtype=torch.int8), torch.randint(-128, 128, (32, 8), dtype=torch.int8)

    def products(a, b, scales):
        return torch._int_mm(a, b), torch._weight_int8pack_mm(a.float(), b.T.contiguous(), scales)

    assert_matches_eager(products, (a, b, 2.0 ** torch.arange(-4, 4)))


def test_scaled_products_of_float8():
    def product(a, b, a_scale, b_scale, bias):
        return torch._scaled_mm(a, b.T, a_scale, b_scale, bias, out_dtype=torch.float32)

    a, b = (torch.randn(16, 32).to(torch.float8_e4m3fn) for _ in range(2))
    assert_matches_eager(product, (a, b, torch.tensor(0.5), torch.tensor(3.0), torch.randn(16)))


def test_a_batch_of_products_of_any_size():
    calls = [(torch.randn(4), torch.randn(n, 3, 2), torch.randn(n, 2, 4)) for n in (5, 2)]
    shapes = None, {0: "n"}, {0: "n"}
    assert_matches_eager(lambda bias, a, b: bias.addbmm(a, b, beta=2, alpha=-0.5), *calls, dynamic_shapes=shapes)


def test_an_alpha_of_zero_discards_the_product():
    def products(bias, a):
        return bias.addmm(a, a, alpha=0), bias.addmv(a, bias, alpha=0, beta=2)

    for dtype in (torch.float32, torch.complex64):
        assert_matches_eager(products, (torch.randn(2, dtype=dtype), torch.full((2, 2), torch.nan, dtype=dtype)))


def test_a_vector_takes_a_bias_that_is_a_row():
    assert_matches_eager(torch.nn.functional.linear, (torch.randn(3), torch.randn(2, 3), torch.randn(1, 2)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.bfloat16])
def test_an_alpha_of_zero_discards_a_batch_of_products_from_the_size_that_eager_does(dtype):
    calls = [
        (torch.ones(2, dtype=dtype), torch.full((2, rows, 2), torch.nan, dtype=dtype), torch.ones(2, 2, 2, dtype=dtype))
        for rows in (99, 100)
    ]
    shapes = None, {1: "rows"}, None
    assert_matches_eager(lambda bias, a, b: bias.baddbmm(a, b, alpha=0), *calls, dynamic_shapes=shapes)


@pytest.fixture
def medium_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def stated(model, *args, **options):
    """The precisions in the module. Products and convolutions print theirs differently."""
    return set(re.findall(r"precision(?: = \[| )([A-Z]+)", fxhlo.export(model, args, **options).text()))


def test_the_matmul_precision_reaches_matrix_products(medium_precision):
    x = torch.randn(2, 2, 4, 4)

    def products(x):
        attended = F.scaled_dot_product_attention(x, x, x)
        return x @ x, F.linear(x, x[0, 0]), torch.einsum("abij,abjk->ik", x, x), x[0].baddbmm(x[0], x[1]), attended

    assert stated(products, x) == stated(nn.GRU(4, 4), x[0]) == {"DEFAULT"}


def test_the_matmul_precision_reaches_nothing_else(medium_precision):
    x = torch.randn(2, 2, 4, 4)

    def others(x):
        return (
            [each @ each for each in (x.double(), x.half(), x.cfloat())],
            F.conv2d(x, x).mean((2, 3)),
            F.conv2d(x, x[..., :1, :1]).mean((2, 3)),
            torch.cholesky_inverse(x),
            torch.einsum("i,j->ij", x[0, 0, 0], x[0, 0, 1]),
            torch._weight_int8pack_mm(x[0, 0], x[0, 1].char(), x[1, 0, 0]),
        )

    assert stated(others, x) == stated(nn.LSTM(4, 4), x[0]) == stated(nn.GRU(4, 4).half(), x[0].half()) == {"HIGHEST"}
    assert stated(lambda x: torch.fft.fft(x), x, dynamic_shapes=({3: "n"},)) == {"HIGHEST"}


def test_convolutions_follow_their_own_setting():
    torch.backends.mkldnn.conv.fp32_precision = "tf32"
    try:
        assert stated(nn.Sequential(nn.Conv1d(2, 2, 3), nn.Conv1d(2, 2, 1)), torch.randn(1, 2, 4)) == {"HIGH"}
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"
