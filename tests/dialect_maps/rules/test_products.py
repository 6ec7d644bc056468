import torch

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
