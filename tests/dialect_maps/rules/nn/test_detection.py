"""torchvision's ops. They are skipped where it is not installed."""

import pytest
import torch

import fxhlo
from support import assert_matches_eager, assert_one_module_serves, assert_same
from training_support import Loss, assert_gradients_match

ops = pytest.importorskip("torchvision.ops")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def boxes(count, spread=10):
    corners = torch.rand(count, 2) * spread - 2
    return torch.cat([corners, corners + torch.rand(count, 2) * 9], 1)


def regions(count):
    found = torch.cat([torch.randint(2, (count, 1)), boxes(count, 14)], 1)
    found[0, 3:] = found[0, 1:3]  # one of no extent
    return found


def test_suppression_keeps_any_number_of_boxes(tmp_path):
    calls = [(boxes(n), torch.rand(n).round(decimals=1)) for n in (30, 7, 1, 0)]
    calls.append((boxes(1).repeat(4, 1), torch.ones(4)))
    shapes = ({0: "n"}, {0: "n"})
    assert_one_module_serves(lambda b, s: b[ops.nms(b, s, 0.3)], calls, tmp_path, dynamic_shapes=shapes)


@pytest.mark.parametrize("threshold", [0.5, 0.2, 1 / 3])
def test_an_overlap_at_the_threshold(threshold):
    strips = torch.tensor([[0.0, 0, 1, 30], [0, 0, 1, 15], [0, 20, 1, 30], [0, 14, 1, 20]])
    assert_matches_eager(lambda b, s: ops.nms(b, s, threshold), (strips, torch.tensor([4.0, 3, 2, 1])))


def test_suppression_by_class_after_a_filter(tmp_path):
    def detect(found, scores, classes):
        sure = scores > 0.5
        return ops.batched_nms(found[sure], scores[sure], classes[sure], 0.2)[:5]

    calls = [(boxes(20), torch.rand(20) * top, torch.randint(3, (20,))) for top in (1, 1, 0.4)]
    assert_one_module_serves(detect, calls, tmp_path)


POOLINGS = {
    "adaptive": lambda x, r: ops.roi_align(x, r, (2, 3), 0.7),
    "aligned": lambda x, r: ops.roi_align(x, r, 2, 1.0, -1, aligned=True),
    "fixed ratio": lambda x, r: ops.roi_align(x, r, 3, 0.5, 2, aligned=True),
    "maxima": lambda x, r: ops.roi_pool(x, r, (2, 3), 0.9),
}


@pytest.mark.parametrize("name", POOLINGS)
def test_pooling_regions(name, tmp_path):
    calls = [(torch.randn(2, 3, 8, 9), regions(n)) for n in (12, 1)]
    calls.append((calls[0][0], torch.zeros(0, 5)))
    assert_one_module_serves(POOLINGS[name], calls, tmp_path, dynamic_shapes=(None, {0: "n"}))
    loss = Loss(lambda r, x: POOLINGS[name](x, r).sin().sum(), x=calls[0][0])
    assert_gradients_match(loss, calls[0][1:], tolerances=CLOSE)


@pytest.mark.parametrize("has_mask", [False, True])
def test_deformable_convolution(has_mask):
    def convolve(x, weight, offset, mask, bias):
        return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 2), (1, 2), mask if has_mask else None)

    def call(n):
        offset = torch.randn(n, 36, 3, 8) * 2
        offset[:, :12] = 0  # as they start in training, so that points lie on pixels and on the padding
        return torch.randn(n, 6, 5, 6), torch.randn(4, 3, 3, 2), offset, torch.rand(n, 18, 3, 8), torch.randn(4)

    batch = {0: "n"}
    assert_matches_eager(convolve, call(2), call(3), dynamic_shapes=(batch, None, batch, batch, None), **CLOSE)
    named = dict(zip(("x", "weight", "offset", "mask", "bias"), call(2)))
    assert_gradients_match(Loss(lambda *args: convolve(*args).sin().sum(), **named), (), tolerances=CLOSE)


def test_an_exported_program():
    class Head(torch.nn.Module):
        def forward(self, x, found, scores):
            return ops.roi_align(x, [found[ops.nms(found, scores, 0.4)]], 2)

    args = torch.randn(1, 2, 8, 8), boxes(9), torch.rand(9)
    assert_same(fxhlo.import_program(torch.export.export(Head(), args))(*args), Head()(*args))
