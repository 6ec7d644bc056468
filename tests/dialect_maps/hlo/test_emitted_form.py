"""The forms that make a module quick: what is folded away, and what stays channels-last."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import fxhlo
from support import assert_matches_eager, assert_same

aten = torch.ops.aten


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(nn.Conv2d(4, 5, 1), nn.ReLU(), nn.Conv2d(5, 6, 3, 2, 1))
        self.skip = nn.Conv2d(4, 6, 1, 2)
        nn.init.normal_(self.stem[1].running_mean)

    def forward(self, x):
        x = self.stem(x)
        return (self.body(x) + self.skip(x)).relu()


def test_images_stay_channels_last_and_pointwise_convolutions_are_products():
    calls = [(torch.randn(2, 3, *size),) for size in ((18, 19), (24, 21))]
    program = assert_matches_eager(Residual().eval(), *calls, dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},))
    counts = program.op_counts()
    assert (counts["stablehlo.convolution"], counts["stablehlo.dot_general"]) == (2, 2)
    assert counts["stablehlo.transpose"] == 2  # the input and the output


@pytest.mark.parametrize(("side", "sums"), [(9, 0), (40, 1)])
def test_global_pooling_of_a_small_image_is_a_product(side, sums):
    convolution = nn.Conv2d(3, 4, 3)

    def model(x):
        return nn.functional.adaptive_avg_pool2d(convolution(x), 1), convolution(x).mean((-1, -2))

    calls = [(torch.randn(batch, 3, side, side),) for batch in (2, 3)]
    counts = assert_matches_eager(model, *calls, dynamic_shapes=({0: "batch"},)).op_counts()
    assert (min(counts["stablehlo.reduce"], 1), counts["stablehlo.dot_general"]) == (sums, 1 - sums)


def test_repeated_dead_and_cancelling_ops_leave_nothing():
    def model(x):
        x.cos()
        return x.sin() + x.permute(1, 2, 0).permute(2, 0, 1).sin()

    assert assert_matches_eager(model, (torch.randn(2, 3, 4),)).op_counts() == {"stablehlo.sine": 1, "stablehlo.add": 1}


def test_replacing_the_op_behind_a_shortcut_takes_effect():
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.LayerNorm(3)), torch.randn(1, 2, 3)
    table = {
        aten.convolution: lambda x, *_: -x,
        aten.native_layer_norm: lambda x, *rest: aten.native_layer_norm(x, *rest[:3], 1.0),
    }
    assert_same(fxhlo.export(model, (x,), decompositions=table)(x), nn.functional.layer_norm(-x, [3], eps=1.0))


def test_a_symbolic_size_that_is_always_one_broadcasts():
    def model(x):
        return x + x[:1].narrow(0, 0, 1 - torch.sym_max(0, 1 - x.shape[0]))

    assert_matches_eager(model, (torch.randn(3, 2),), (torch.randn(5, 2),), dynamic_shapes=({0: Dim.AUTO},))


@pytest.mark.parametrize("shapes", [None, [{0: Dim.AUTO, 2: Dim.AUTO}] * 3])
def test_attention_reads_grouped_heads_that_the_model_copied_in_place(shapes):
    def grouped(x):
        return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)

    def tiled(x):  # the same shapes, but another pairing of heads
        return x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2)

    def attend(copy):
        return lambda q, k, v: nn.functional.scaled_dot_product_attention(q, copy(k), copy(v))

    lengths = (4, 7) if shapes else (4,)
    calls = [tuple(torch.randn(2, heads, length, 5) for heads in (6, 2, 2)) for length in lengths]
    assert "x2x3x" not in assert_matches_eager(attend(grouped), *calls, dynamic_shapes=shapes).text()
    assert_matches_eager(attend(tiled), *calls, dynamic_shapes=shapes)


def test_a_decoding_step_copies_neither_weights_nor_cache():
    class Step(nn.Linear):
        def forward(self, x, position):
            self.cache.index_copy_(2, position, super().forward(x).view(1, 3, 1, 8))
            return nn.functional.scaled_dot_product_attention(
                x.view(1, 6, 1, 8), self.cache, self.cache, enable_gqa=True
            )

    model, calls = Step(48, 24), [(torch.randn(1, 48), torch.tensor([position])) for position in (0, 5)]
    model.register_buffer("cache", torch.zeros(1, 3, 16, 8))
    text = assert_matches_eager(model, *calls, options={"device": "cpu"}).compiled_text(*calls[0])
    assert not re.findall(r"f32\[(24,48|48,24|1,3,16,8)\]\S* (copy|transpose)\(", text)


def test_reshapes_in_a_row_are_one():
    program = assert_matches_eager(lambda x: x.view(6, 4).unsqueeze(0).view(3, 8), (torch.randn(2, 3, 4),))
    assert program.op_counts() == {"stablehlo.reshape": 1}
