import pytest
import torch
import torch.nn.functional as F

import fxhlo
from support import assert_matches_eager, assert_same

on_the_cpu = {"device": "cpu"}


def whole(*shape, dtype=torch.float32):
    """Small integers, whose sums of products are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def is_written_out(program, args):
    return "stablehlo.convolution" in program.text() and " convolution(" not in program.compiled_text(*args)


def planar(x, w):
    return (
        F.conv2d(x, w, None, 1, 1, groups=3),
        F.conv2d(x, w, None, (2, 3), (0, 2), (1, 2), groups=3),
        F.conv2d(x, w, padding="same", dilation=3, groups=3),
        F.conv2d(x, w, None, 20, groups=3),
        F.conv2d(x, w[:, :, :1, :1], None, 2, groups=3),
        F.conv_transpose2d(x, w, None, (2, 3), (1, 2), (1, 2), groups=3),
        F.conv_transpose2d(x, w, None, 2, 3, 1, groups=3, dilation=(1, 2)),  # its padding is negative
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_every_geometry_at_every_size(dtype):
    calls = [(whole(*shape, dtype=dtype), whole(3, 1, 3, 2, dtype=dtype)) for shape in [(2, 3, 8, 9), (3, 3, 11, 6)]]
    assert is_written_out(assert_matches_eager(planar, calls[0], options=on_the_cpu, rtol=0, atol=0), calls[0])
    dynamic = {0: "batch", 2: "height", 3: "width"}, None
    program = assert_matches_eager(planar, *calls, dynamic_shapes=dynamic, options=on_the_cpu, rtol=0, atol=0)
    assert is_written_out(program, calls[1])


def test_a_saved_program(tmp_path):
    args = whole(2, 3, 8, 9), whole(3, 1, 3, 2)
    fxhlo.export(planar, args).save(tmp_path / "saved")
    program = fxhlo.load(tmp_path / "saved", device="cpu")
    assert_same(program(*args), planar(*args))
    assert is_written_out(program, args)


def test_lines_and_volumes():
    def model(x, w):
        return F.conv3d(x, w, None, 2, 1, groups=2), F.conv1d(x[:, :, 0, 0], w[:, :, 0, 0], padding=2, groups=2)

    args = whole(2, 2, 3, 4, 5), whole(2, 1, 2, 3, 2)
    assert is_written_out(assert_matches_eager(model, args, options=on_the_cpu), args)


def test_values_that_are_not_finite_reach_only_their_own_windows():
    x, w = whole(1, 2, 9, 9), whole(2, 1, 3, 3)
    x[0, 0, 2, 2], x[0, 1, 8, 0] = torch.inf, torch.nan
    assert_matches_eager(lambda x, w: F.conv2d(x, w, None, 2, 1, groups=2), (x, w), options=on_the_cpu)


@pytest.mark.parametrize("kernel", [(8, 1, 3), (4, 2, 3), (4, 1, 90)], ids=["two a channel", "pairs", "long"])
def test_other_grouped_convolutions_stay_whole(kernel):
    args = whole(2, 4, 100), whole(*kernel)
    program = assert_matches_eager(lambda x, w: F.conv1d(x, w, groups=4 // kernel[1]), args, options=on_the_cpu)
    assert not is_written_out(program, args)


def test_a_module_of_another_form_is_left_to_xla():
    text = """
    func.func @main(%x: tensor<1x2x4xf32>, %w: tensor<2x1x2xf32>) -> tensor<1x2x3xf32> {
      %y = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {}
        {batch_group_count = 1 : i64, feature_group_count = 2 : i64}
        : (tensor<1x2x4xf32>, tensor<2x1x2xf32>) -> tensor<1x2x3xf32>
      return %y : tensor<1x2x3xf32>
    }"""
    x, w = whole(1, 2, 4), whole(2, 1, 2)
    (y,) = fxhlo.backends.run(text, [x.numpy(), w.numpy()], "cpu")
    assert y.tolist() == F.conv1d(x, w, groups=2).tolist()
