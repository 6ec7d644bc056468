import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_eager


def sampled(x, grid):
    modes = ("bilinear", "nearest", "bicubic")[: 7 - x.dim()]
    paddings = ("zeros", "border", "reflection")
    return [
        F.grid_sample(x, grid, mode, padding, align)
        for mode in modes
        for padding in paddings
        for align in (False, True)
    ]


@pytest.mark.parametrize("space", [(4, 5), (2, 1, 4)])
def test_points_on_ties_far_outside_and_not_finite(space):
    grid = torch.randint(-24, 25, (2, *[4] * len(space), len(space))) / 8
    odd = grid.clone()
    odd.view(-1)[[0, 7, 13]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    x = torch.randn(2, 2, *space)
    assert_matches_eager(sampled, (x, grid), (x, odd))


def test_a_spatial_transformer_serves_every_image_size():
    def model(x, theta):
        shape = [*x.shape[:2], 4, 3]  # export fixes a grid's height and width
        grids = {align: F.affine_grid(theta, shape, align) for align in (False, True)}
        return grids, [F.grid_sample(x, grid, "bilinear", "reflection", align) for align, grid in grids.items()]

    calls = [(torch.rand(n, 2, h, w), torch.randn(n, 2, 3)) for n, h, w in [(2, 5, 6), (3, 7, 4)]]
    assert_matches_eager(model, *calls, dynamic_shapes=({0: "batch", 2: "height", 3: "width"}, {0: "batch"}))


def test_affine_grid_of_a_volume_with_a_single_row():
    assert_matches_eager(lambda theta: F.affine_grid(theta, [2, 1, 3, 1, 4], False), (torch.randn(2, 3, 4),))
