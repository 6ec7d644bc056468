import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_eager

IMAGE = {0: "batch", 2: "height", 3: "width"}
SHAPES = [(2, 3, 8, 9), (3, 3, 13, 6), (1, 3, 7, 22)]
LANCZOS = ["lanczos"] if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa") else []
TARGETS = [{"size": (7, 13)}, {"size": (1, 3)}, {"scale_factor": (0.7, 2.1)}, {"scale_factor": (2, 1.05)}]


def resized(x, mode, **settings):
    return [F.interpolate(x, mode=mode, **target, **settings) for target in TARGETS]


def nearest(x):
    return resized(x, "nearest"), resized(x, "nearest-exact"), F.interpolate(x[0], scale_factor=2.1)


def smooth(x):
    return [resized(x, mode, align_corners=align) for mode in ("bilinear", "bicubic") for align in (False, True)]


def antialiased(x):
    aligned = resized(x, "bilinear", antialias=True, align_corners=True)
    return aligned, [resized(x, mode, antialias=True) for mode in ("bilinear", "bicubic", *LANCZOS)]


def other_ranks(x):
    return (
        F.interpolate(x[0], 5, mode="linear"),
        F.interpolate(x[None], (2, 9, 4), mode="trilinear"),
        resized(x, "area"),
    )


@pytest.mark.parametrize("model", [nearest, smooth, antialiased, other_ranks])
def test_one_module_serves_every_image_size(model):
    assert_matches_eager(model, *[(torch.randn(shape),) for shape in SHAPES[:2]], dynamic_shapes=(IMAGE,))


@pytest.mark.parametrize("model", [smooth, antialiased])
def test_bytes_are_resized_in_eagers_fixed_point(model):
    assert_matches_eager(model, (torch.randint(0, 256, (1, 3, 8, 9), dtype=torch.uint8),))


def test_nearest_rounds_its_coordinates_in_float32():
    """At these sizes, exact arithmetic picks other pixels."""

    def model(x):
        return [
            F.interpolate(x, count, mode=mode) for count in (22, 46, 82, 94) for mode in ("nearest", "nearest-exact")
        ]

    calls = [(torch.arange(float(size)).view(1, 1, -1),) for size in (14, 2, 26)]
    assert_matches_eager(model, *calls, dynamic_shapes=({2: "length"},))
    assert_matches_eager(model, calls[0])


def test_nan_and_infinity_reach_only_their_neighbours():
    x = torch.randn(1, 1, 8, 9)
    x[..., 1, 2], x[..., 6, 7] = torch.nan, torch.inf
    assert_matches_eager(lambda x: (resized(x, "bilinear"), resized(x, "bicubic", antialias=True)), (x,))


def test_resizing_to_the_size_of_another_input():
    def model(x, like):
        return [F.interpolate(x, like.shape[2:], mode=mode) for mode in ("nearest", "bilinear", "area")]

    calls = [(torch.randn(a), torch.randn(b)) for a, b in zip(SHAPES, [(2, 1, 5, 11), (2, 1, 13, 12), (2, 1, 3, 4)])]
    assert_matches_eager(model, *calls, dynamic_shapes=(IMAGE, {2: "rows", 3: "columns"}))
