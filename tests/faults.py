"""Small models, and faults to plant in their lowering."""

import inspect
import math

import torch
import torch.nn.functional as F
from torch import nn

from fxhlo import hlo

aten = torch.ops.aten


def source_of(function, text):
    """The file and line at which this text stands in the function."""
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getfile(function)}:{first + next(index for index, line in enumerate(lines) if text in line)}"


class Gate(nn.Module):
    """Holds each op that has a fault below. The models use it once, deep inside."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(2, width)

    def forward(self, x):
        wave = torch.sin(x)
        normed = self.norm(wave)
        shifted = F.pad(normed, (2, 2))[..., 1:-3]
        change = shifted - x
        return x + change.tanh() * torch.sqrt(change.abs() + 0.5)


class Layer(nn.Module):
    def __init__(self, width, gated):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.gate = Gate(width) if gated else None

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        x = x + self.mlp(self.second(x))
        return self.gate(x.mT).mT if self.gate else x


class Transformer(nn.Module):
    def __init__(self, layers=12, gated=7, width=16):
        super().__init__()
        self.tokens = nn.Embedding(50, width)
        self.layers = nn.Sequential(*(Layer(width, index == gated) for index in range(layers)))

    def forward(self, ids):
        return self.layers(self.tokens(ids)) @ self.tokens.weight.T


class Residual(nn.Module):
    def __init__(self, width, gated):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(2))
        self.gate = Gate(width) if gated else nn.Identity()

    def forward(self, x):
        y = self.norms[1](self.convs[1](self.norms[0](self.convs[0](x)).relu_()))
        y += x
        return self.gate(y).relu_()


class ResNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 7, 2, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.layers = nn.Sequential(*(Residual(width, index == 5) for index in range(8)))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))

    def forward(self, images):
        return self.head(self.layers(self.stem(images)))


def group_norm_rule(x, groups, weight, bias, eps, cudnn):
    rows = hlo.reshape(x, [x.shape[0], groups, math.prod(x.shape[1:]) // groups])
    centred = rows - hlo.reduce_sum(rows, [2], keepdim=True) / rows.shape[2]
    variance = hlo.reduce_sum(centred * centred, [2], keepdim=True) / rows.shape[2]
    return hlo.reshape(centred * hlo.rsqrt(variance + 100 * eps), x.shape)


def slice_rule(x, axis, start, end, step):
    return hlo.slice_axis(x, axis % x.rank, start + 1, x.shape[axis] + end - start)


# name: (op, the text of its line in Gate.forward, a wrong rule, a wrong decomposition)
FAULTS = {
    "sin": (aten.sin.default, "torch.sin", lambda x: hlo.cos(x), lambda x: x - x**3 / 6),
    "epsilon": (
        aten.group_norm.default,
        "self.norm",
        group_norm_rule,
        lambda x, groups, weight, bias, eps=1e-5, *_: F.group_norm(x, groups, weight, bias, 100 * eps),
    ),
    "slice": (
        aten.slice.Tensor,
        "1:-3",
        slice_rule,
        lambda x, axis, start, end: aten.slice.Tensor(x, axis, start + 1, end + 1),
    ),
    "swap": (aten.sub.Tensor, "shifted - x", lambda x, y: y - x, lambda x, y: y + -x),
    "nan": (aten.sqrt.default, "torch.sqrt", lambda x: hlo.sqrt(x - 1), lambda x: (x - 1) ** 0.5),
}
WRONG_SIN = {"decompositions": {aten.sin: torch.cos}}
