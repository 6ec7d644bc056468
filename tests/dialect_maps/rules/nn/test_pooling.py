import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_eager

IMAGE = {0: "batch", 2: "height", 3: "width"}


def awkward(*shape):
    """Negative numbers with many ties, among NaN and infinities."""
    x = torch.randint(-4, 0, shape).float()
    kind = torch.rand(shape)
    return x.masked_fill(kind < 0.3, -torch.inf).masked_fill(kind < 0.1, torch.nan).masked_fill(kind > 0.97, torch.inf)


def maxima(x):
    return (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, (2, 3), return_indices=True),
        F.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        F.max_pool1d(x[0], 3, 2, ceil_mode=True, return_indices=True),
        F.max_pool3d(x, 2, 1, 1, return_indices=True),
        F.adaptive_max_pool2d(x, (3, 11), return_indices=True),
        F.adaptive_max_pool1d(x[0], 4, return_indices=True),
        F.adaptive_max_pool3d(x, (2, 1, 5), return_indices=True),
    )


def averages(x):
    return (
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, (3, 4), 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, 3, 1, 1, divisor_override=-5),
        F.avg_pool1d(x[0], 3, 2, 1, count_include_pad=False),
        F.avg_pool3d(x, 2, 1, 1),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (4, 3)),
        F.adaptive_avg_pool2d(x, (None, 13)),
        F.adaptive_avg_pool1d(x[0], 5),
        F.adaptive_avg_pool3d(x, (2, 1, 5)),
    )


@pytest.mark.parametrize("model", [maxima, averages])
def test_ties_nan_and_infinities_stay_in_their_windows(model):
    assert_matches_eager(model, (awkward(2, 3, 8, 7),), (torch.randn(2, 3, 8, 7),))


@pytest.mark.parametrize("model", [maxima, averages])
def test_one_module_serves_every_image_size(model):
    calls = [(torch.randn(shape),) for shape in [(2, 3, 8, 9), (3, 3, 13, 6), (1, 3, 7, 12)]]
    assert_matches_eager(model, *calls, dynamic_shapes=(IMAGE,))
