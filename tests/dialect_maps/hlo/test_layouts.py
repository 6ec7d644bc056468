"""`layout=`: real convolutions, with no transposes between them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxhlo
from support import assert_matches_eager, assert_same

IMAGE = {"nchw": "[b, f, 0, 1]", "nhwc": "[b, 0, 1, f]"}
layouts = pytest.mark.parametrize("layout", IMAGE)


class Zoo(nn.Module):
    """What lies between the convolutions of the usual models."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect")
        self.norm, self.up = nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.head = nn.Conv2d(16, 5, 1)

    def forward(self, x):
        y = self.stem(x)
        y = self.norm(self.depthwise(y * self.gate(y))) + y
        y = (y - y.mean(1, keepdim=True)).softmax(1) * y.mean((2, 3))[:, :, None, None]
        left, right = y.chunk(2, 1)
        smooth = F.interpolate(F.avg_pool2d(right, 2), scale_factor=4, mode="bilinear")
        parts = self.up(y), F.interpolate(left.flip(3), scale_factor=2), smooth
        return self.head(F.pad(torch.cat([*parts, smooth], 1), (1, 0, 0, 1)))


def transposes(program):
    return program.op_counts()["stablehlo.transpose"]


@layouts
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_only_the_input_and_the_output_are_transposed(layout, dynamic):
    calls = [(torch.randn(batch, 3, 8, 12),) for batch in (2, 3)[: 1 + dynamic]]
    shapes = ({0: "batch"},) if dynamic else None
    program = assert_matches_eager(Zoo().eval(), *calls, dynamic_shapes=shapes, options={"layout": layout})
    counts, text = program.op_counts(), program.text()
    assert counts["stablehlo.convolution"] == text.count(f"dim_numbers = {IMAGE[layout]}x") == 5
    assert transposes(program) == {"nchw": 0, "nhwc": 2}[layout]


@layouts
@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks(layout, rank):
    conv, pool = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "MaxPool"))
    model = nn.Sequential(conv(2, 4, 3), nn.ReLU(), pool(2), nn.GroupNorm(4, 4), conv(4, 3, 1))
    program = assert_matches_eager(
        model, (torch.randn(2, 2, *[8] * rank),), options={"layout": layout}, rtol=1e-4, atol=1e-4
    )
    assert program.op_counts()["stablehlo.convolution"] == 2
    assert transposes(program) == {"nchw": 0, "nhwc": 2}[layout]


@layouts
def test_gradients(layout):
    class Loss(Zoo):
        def forward(self, x):
            return super().forward(x).square().mean()

    model, x = Loss().eval(), torch.randn(2, 3, 8, 8)
    _, gradients = fxhlo.export_gradients(model, (x,), layout=layout)(x)
    model(x).backward()
    assert_same(gradients, {name: each.grad for name, each in model.named_parameters()}, rtol=1e-4, atol=1e-5)


def test_a_layout_wins_over_the_forms_that_are_only_faster():
    model, x = nn.Conv2d(4, 4, 3, groups=4), torch.randn(1, 4, 5, 5)
    assert "stablehlo.convolution" in fxhlo.export(model, (x,), target="cpu", layout="nhwc").op_counts()
    assert IMAGE["nchw"] in fxhlo.export(model, (x,), target=fxhlo.Target(layout="nchw")).text()
    with pytest.raises(ValueError, match='layout must be "nchw" or "nhwc"'):
        fxhlo.export(model, (x,), layout="hwcn")
