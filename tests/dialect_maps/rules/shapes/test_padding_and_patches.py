import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_eager


def padded(x):
    amounts = [(3, 0, 1, 2), (-1, 2, 2, -1), (0, 0, -1, -1)]
    every = [F.pad(x, each, mode) for each in amounts for mode in ("constant", "reflect", "replicate", "circular")]
    return every, F.pad(x, (0, 9), value=-torch.inf), F.pad(x, (0, -x.shape[3] % 4 + 1, 1, 0), "replicate")


def patches(x):
    settings = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}
    columns = F.unfold(x, **settings)
    shuffled = F.pixel_shuffle(x, 2)
    return columns, F.unfold(x[0], 2), shuffled, F.pixel_unshuffle(shuffled * 2, 2), F.channel_shuffle(x, 2)


def folded(x):
    settings = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}
    return F.fold(F.unfold(x, **settings), x.shape[2:], **settings), F.fold(F.unfold(x[0], 2), x.shape[2:], 2)


@pytest.mark.parametrize("model", [padded, patches, folded])
def test_one_module_serves_every_image_size(model):
    calls = [(torch.randn(shape),) for shape in [(2, 4, 6, 9), (3, 4, 7, 6)]]
    assert_matches_eager(model, *calls, dynamic_shapes=({0: "batch", 2: "height", 3: "width"},))
