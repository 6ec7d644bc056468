import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_eager

IMAGE = {0: "batch", 2: "height", 3: "width"}


def whole(*shape, dtype=torch.float32):
    """Small integers, whose sums of products are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def planar(x, w, bias):
    return (
        F.conv2d(x, w, bias, (2, 1), (0, 2), (1, 2), groups=2),
        F.conv2d(x, w, padding="same", groups=2),
        F.conv2d(x, w, padding="same", dilation=3, groups=2),
        F.conv2d(x[0], w, bias, 2, padding="valid", groups=2),
        F.conv_transpose2d(x, w, bias, (2, 3), (1, 2), (1, 2), groups=2),
        F.conv_transpose2d(x, w, None, 1, 0, (2, 1), dilation=3),
        F.conv_transpose2d(x[0], w, None, 2, 3, 1, groups=4),
        torch.convolution(x, w, bias, [2], [1], [1], False, [0], 2),
    )


def test_one_module_serves_every_image_size():
    w, bias = whole(4, 2, 3, 2), whole(4)
    calls = [(whole(*shape), w, bias) for shape in [(2, 4, 8, 9), (3, 4, 11, 6), (1, 4, 7, 7)]]
    assert_matches_eager(planar, *calls, dynamic_shapes=(IMAGE, None, None))


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64, torch.float64])
def test_lines_and_volumes(dtype):
    def model(x, w):
        line, taps = x[:, :, 0, 0], w[:, :, 0, 0]
        return F.conv3d(x, w, None, 2, 1), F.conv1d(line, taps, padding="same"), F.conv_transpose1d(line, taps, None, 3)

    x, w = whole(2, 2, 3, 4, 5, dtype=dtype), whole(2, 2, 2, 3, 2, dtype=dtype)
    assert_matches_eager(model, (x * (1 + 2j), w * (2 - 1j)) if dtype.is_complex else (x, w))


def test_half_precision_is_summed_in_float32():
    args = tuple(whole(*shape, dtype=torch.bfloat16) for shape in [(1, 9, 6), (2, 9, 3), (2,)])
    program = assert_matches_eager(lambda x, w, bias: F.conv1d(x, w, bias), args)
    assert "(tensor<1x6x9xbf16>, tensor<2x9x3xbf16>) -> tensor<1x4x2xf32>" in program.text()


def test_empty_batch():
    assert_matches_eager(lambda x, w: F.conv2d(x, w), (whole(0, 2, 5, 5), whole(3, 2, 2, 2)))


def test_groups_strides_and_dilations_that_depend_on_a_size():
    def model(x, w):
        return F.conv2d(x, w, None, (2, 1), (1, 0), groups=x.shape[1]), F.conv2d(x[:, :1], w, None, w.shape[2], 2, 2)

    calls = [(whole(2, 3, 7, 8), whole(6, 1, 3, 2)), (whole(3, 4, 9, 6), whole(12, 1, 2, 3))]
    assert_matches_eager(model, *calls, dynamic_shapes=[[torch.export.Dim.AUTO] * 4] * 2)
