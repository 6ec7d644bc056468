"""Ops that name one of eager's own kernels."""

import pytest
import torch
import torch.nn.functional as F

import fxhlo
from support import assert_matches_eager

aten = torch.ops.aten


def randn(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def test_convolutions():
    def model(x, w, bias):
        return (
            aten._slow_conv2d_forward(x, w, [2, 3], bias, [2, 1], [1, 0]),
            aten.thnn_conv2d(x, w, [2, 3]),
            aten.slow_conv3d(x[:, :, None], w[:, :, None], [1, 2, 3], bias, [1, 2, 1], [0, 1, 0]),
            aten.slow_conv_dilated2d(x, w, [2, 3], None, [1, 2], [0, 1], [2, 1]),
            aten.slow_conv_transpose2d(x, w, [2, 3], bias, [2, 1], [1, 0], [1, 0], [1, 2]),
            torch.conv_tbc(x[0], w[..., 0].view(2, 4, 4).repeat(1, 2, 1)[:, :6], bias, 1),
        )

    assert_matches_eager(model, randn((2, 4, 5, 6), (4, 4, 2, 3), (4,)))


def test_small_kernels():
    def model(x, y):
        return (
            aten._add_relu(x, y, alpha=2),
            aten._aminmax(x),
            aten._aminmax(x, 1, True),
            aten._is_all_true(x > 0),
            aten._is_any_true(x > 0),
            aten._stack([x, y], 1),
            (x.abs() + 1).polygamma_(2),
            aten._compute_linear_combination(x, y[:, :3]),
            aten._trilinear(x, y, x[0], [1], [0], [0, 1], [2], 0),
            aten._weight_norm_interface_backward(x, y, x[:, :1].contiguous(), y.norm(dim=1, keepdim=True), 0),
            aten._masked_softmax(x, y > 1, 1, 2),
            aten._masked_softmax_backward(x, y.softmax(1), y > 1, 1),
        )

    assert_matches_eager(model, randn((3, 4), (3, 4)))


@pytest.mark.parametrize(("mask_type", "norm_first"), [(None, False), (0, True), (1, False), (2, True)])
def test_fused_transformer_layer(mask_type, norm_first):
    def model(x, mask, attention, norms, dense):
        return (
            aten._native_multi_head_attention(x, x.flip(1), x * 2, 4, 2, *attention, mask, True, norm_first, mask_type),
            aten._transformer_encoder_layer_fwd(
                x, 4, 2, *attention, norm_first, norm_first, 1e-3, *norms, *dense, mask, mask_type
            ),
        )

    mask = None
    if mask_type is not None:
        mask = torch.rand([(5, 5), (3, 5), (3, 2, 5, 5)][mask_type]) > 0.5
        mask[..., 0] = False
    weights = randn((12, 4), (12,), (4, 4), (4,)), randn(*[(4,)] * 4), randn((6, 4), (6,), (4, 6), (4,))
    doubled = [[each.double() for each in group] for group in weights]
    assert_matches_eager(model, (torch.randn(3, 5, 4).double(), mask, *doubled))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this version of torch lacks it")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_chunked_loss_and_its_gradients(reduction):
    import torch.nn.modules.linear_cross_entropy

    def model(x, weight, bias, class_weights, target):
        settings = reduction, 1, 0.0, 2, "accurate", torch.float32, True, True, True, True
        return torch.ops.torch_nn._linear_cross_entropy_batch_chunked(x, weight, target, bias, class_weights, *settings)

    assert_matches_eager(model, (*randn((5, 3), (4, 3), (4,)), torch.rand(4), torch.tensor([0, 1, 3, 3, 2])))


def test_weight_norm_of_a_vector_scales_each_element_alone():
    call = torch.tensor([3.0, -4.0]), torch.tensor([2.0, 5.0])
    assert assert_matches_eager(lambda v, g: torch._weight_norm(v, g, 0), call)(*call).tolist() == [2, -5]
    assert_matches_eager(lambda v, g: torch._weight_norm(v, g, 0), randn((3, 4), (3, 1)))
    with pytest.raises(fxhlo.UnsupportedError, match="norms of a vector"):
        fxhlo.export(lambda v, g: aten._weight_norm_interface(v, g, 0), call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_statistics_of_a_batch(dtype):
    def model(x):
        return [torch.batch_norm_update_stats(each, None, None, 0.1) for each in (x, x[:1, :, 0])]

    assert_matches_eager(model, (torch.randn(4, 3, 5, dtype=dtype),))


def test_running_statistics_that_would_change_unannounced_are_refused():
    with pytest.raises(fxhlo.UnsupportedError, match="batch_norm_update_stats"):
        fxhlo.export(lambda *given: torch.batch_norm_update_stats(*given, 0.1), randn((4, 3), (3,), (3,)))
