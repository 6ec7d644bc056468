import pytest
import torch
import torch.nn.functional as F

import fxhlo
from support import assert_matches_eager, assert_same

CPU = {"target": "cpu"}


def whole(*shape, dtype=torch.float32):
    """Small integers, whose sums of products are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def convolutions(program):
    return program.op_counts().get("stablehlo.convolution", 0)


def planar(x, w, bias):
    return (
        F.conv2d(x, w, bias, 1, 1, groups=3),
        F.conv2d(x, w, None, (2, 3), (0, 2), (1, 2), groups=3),
        F.conv2d(x, w, padding="same", dilation=3, groups=3),
        F.conv2d(x[0], w, None, 20, groups=3),
        F.conv2d(x, w[:, :, :1, :1], bias, 2, groups=3),
        torch.convolution(x, w, bias, [2], [1], [1], False, [0], 3),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_geometry(dtype, dynamic):
    shapes = [(2, 3, 8, 9), (3, 3, 11, 6)][: 1 + dynamic]
    calls = [tuple(whole(*each, dtype=dtype) for each in (shape, (3, 1, 3, 2), (3,))) for shape in shapes]
    model = planar if dtype.is_floating_point else lambda x, w, bias: F.conv2d(x, w, bias, 2, 1, groups=3)
    axes = ({0: "batch", 2: "height", 3: "width"}, None, None) if dynamic else None
    assert not convolutions(assert_matches_eager(model, *calls, dynamic_shapes=axes, options=CPU, rtol=0, atol=0))


def test_lines_and_volumes():
    def model(x, w):
        return F.conv3d(x, w, None, 2, 1, groups=2), F.conv1d(x[:, :, 0, 0], w[:, :, 0, 0], padding=2, groups=2)

    args = whole(2, 2, 3, 4, 5), whole(2, 1, 2, 3, 2)
    assert not convolutions(assert_matches_eager(model, args, options=CPU))
    assert convolutions(fxhlo.export(model, args)) == 2


def test_values_that_are_not_finite_reach_only_their_own_windows():
    x, w = whole(1, 2, 9, 9), whole(2, 1, 3, 3)
    x[0, 0, 2, 2], x[0, 1, 8, 0] = torch.inf, torch.nan
    assert_matches_eager(lambda x, w: F.conv2d(x, w, None, 2, 1, groups=2), (x, w), options=CPU)


def test_a_sum_of_negative_zeros_is_positive():
    args = torch.zeros(1, 2, 3), -torch.ones(2, 1, 3)
    assert_matches_eager(lambda x, w: 1 / F.conv1d(x, w, groups=2), args, options=CPU)


def test_other_convolutions_stay_whole():
    def model(x, w):
        return (
            F.conv1d(x, w[:, :1, :3], groups=4),  # two kernels a channel
            F.conv1d(x, w[:2, :, :3], groups=2),
            F.conv1d(x, w[:4, :1], groups=4),
            torch.convolution(x, w[:4, :1, :3], None, [2], [1], [1], True, [0], 4),
        )

    assert convolutions(assert_matches_eager(model, (whole(2, 4, 100), whole(8, 2, 90)), options=CPU)) == 4


def test_a_saved_program(tmp_path):
    args = whole(2, 3, 8, 9), whole(3, 1, 3, 2), whole(3)
    fxhlo.export(planar, args, **CPU).save(tmp_path / "saved")
    assert_same(fxhlo.load(tmp_path / "saved")(*args), planar(*args))
