"""Padding never reaches a result, whatever it holds."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxhlo
from property_settings import EXAMPLES
from support import assert_same, cloned, with_hostile_padding

SHAPES = ({0: "batch", 1: "length"},)
KERNEL = torch.linspace(-1, 1, 48).view(4, 4, 3)


def assert_plain(program):
    assert not any(word in program.text() for word in ("?", "dimension_size", "bounds", "custom_call"))


def assert_serves(function, sizes=((2, 3), (4, 12), (3, 8)), **options):
    dynamic = fxhlo.export(function, (torch.randn(3, 7, 4),), dynamic_shapes=SHAPES, **options)
    program = dynamic.bounded(batch=4, length=12)
    assert_plain(program)
    for size in sizes:
        x = torch.randn(*size, 4)
        ours, theirs = cloned(x), cloned(x)
        assert_same((with_hostile_padding(program)(ours), ours), (function(theirs), theirs), rtol=1e-4, atol=1e-4)
    assert len(program._runtime.executables) == 1
    return program


def written(x):
    x[:, -2:] = x[:, :2].sum()
    return x.mul_(2)[:, 1:]


def branches(x):
    y = x.flatten(0, 1)
    y = y.cumsum(0) if x.mean() > 0 else y.flip(0)
    while y.abs().max() > 0.1:
        y = y / 3
    return y


def attention(x):
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    return [F.scaled_dot_product_attention(heads, heads, heads, is_causal=causal) for causal in (False, True)]


def scatters(x):
    index = (x[..., 0] * 100).long() % x.shape[1]
    return x.new_zeros(x.shape[:2]).scatter_add(1, index, x[..., 1]), x.flatten(0, 1).index_add(0, index[0], x[0])


def triangular(x):
    a = (x @ x.mT).tril() + 9 * torch.eye(x.shape[1])
    return torch.linalg.solve_triangular(a, x, upper=False), torch.linalg.solve_triangular(a.mT, x, upper=True)


PROGRAMS = {
    "reductions": lambda x: (x - x.mean((0, 1)), x.amax(1), x.flatten().argmin(), x.var(1), (x < 9).all(), x.prod(0)),
    "norms": lambda x: (x.softmax(1), x.logsumexp((0, 1)), F.group_norm(x.mT, 2), F.layer_norm(x, [4])),
    "attention": attention,
    "products": lambda x: (x.mT @ x, x.flatten(0, 1).T @ x.flatten(0, 1), torch.einsum("blc,dlc->bd", x, x)),
    "convolutions": lambda x: (
        F.conv1d(x.mT, KERNEL, padding=2, stride=2, dilation=2),
        F.conv_transpose1d(x.mT, KERNEL, stride=2),
        F.conv1d(x.mT, KERNEL[:, :2, :2], groups=2),
    ),
    "pooling": lambda x: (
        F.max_pool2d(x[None], 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool1d(x.mT, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool1d(x.mT, 2),
    ),
    "resizing": lambda x: (F.interpolate(x.mT, scale_factor=0.7, mode="linear"), F.interpolate(x.mT, size=5)),
    "scans": lambda x: (x.flatten(0, 1).cumsum(0), x.cummax(1), x.logcumsumexp(0)),
    "sorts": lambda x: (x.sort(1, descending=True), x.flatten().topk(3), x.flatten(0, 1).median(0)),
    "ends": lambda x: (x[:, -1] + x.flip(1)[:, 0], x.roll((1, -2), (0, 1)), x[-1, -2:], x[:, ::2], x.flatten().flip(0)),
    "joins": lambda x: (
        torch.cat([x, x[:, :1] * 2, x[:, 1:]], 1),
        torch.cat([x.flatten(0, 1), x[0]]),
        x.repeat(2, 2, 1),
    ),
    "reshapes": lambda x: (x.reshape(x.shape[1], -1), x.mT.reshape(-1, 2), x.flatten(1).view(x.shape[0], 4, -1)),
    "pads": lambda x: (
        F.pad(x, (0, 0, 2, 1), value=3),
        F.pad(x.mT, (2, 2), "reflect"),
        F.pad(x, (0, 0, x.shape[0], -1)),
    ),
    "crops": lambda x: KERNEL.view(3, 16)[:, -x.shape[0] - 2 : -x.shape[0]],
    "integers": lambda x: (7 // (x.long().abs() + 1), x.shape[0] * x.shape[1], x.view(torch.int16)[..., 1::2]),
    "scatters": scatters,
    "triangular": triangular,
    "fourier": lambda x: (torch.fft.rfft(x), torch.fft.fft(x, dim=1)),
    "written": written,
    "branches": branches,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_op(name):
    assert_serves(PROGRAMS[name])


def test_sizes_0_and_1():
    assert_serves(lambda x: (x.sum(1), x.flatten(0, 1).flip(0), x.mT @ x), [(0, 3), (2, 0), (1, 1)])


def test_a_recurrence():
    assert_serves(nn.GRU(4, 3, batch_first=True, bidirectional=True).requires_grad_(False))


@pytest.mark.parametrize(
    "options",
    [dict(target="narrow"), dict(composites=[torch.ops.aten.softmax, torch.ops.aten.layer_norm]), dict(checks=True)],
    ids=str,
)
def test_with_other_options(options):
    text = assert_serves(PROGRAMS["norms"], **options).text()
    assert ("i64>" in text.replace("array<i64>", "")) == (options != dict(target="narrow"))


def test_only_an_op_that_mixes_is_masked_and_a_merged_axis_is_not_moved():
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 2)).requires_grad_(False)
    assert {"stablehlo.select", "stablehlo.gather"}.isdisjoint(assert_serves(model).op_counts())


def test_a_convolution_and_its_reshapes_move_nothing():
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(3, 3, 1, 1), nn.Conv2d(3, 2, 3))
    dynamic = fxhlo.export(model, (torch.randn(2, 2, 20, 24),), dynamic_shapes=({0: "b", 2: "h", 3: "w"},))
    program = dynamic.bounded(b=3, h=30, w=33)
    assert "stablehlo.gather" not in program.op_counts()
    assert_same(with_hostile_padding(program)(x := torch.randn(2, 2, 21, 27)), model(x).detach())


def test_random_numbers_are_those_of_the_dynamic_module():
    dynamic = fxhlo.export(lambda x: torch.rand_like(x), (torch.randn(3, 7, 4),), dynamic_shapes=SHAPES)
    assert_same(dynamic.bounded(batch=4, length=12)(x := torch.randn(2, 5, 4)), dynamic(x))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4).requires_grad_(False)
        self.register_buffer("rows", torch.zeros(10, 4))

    def forward(self, x, start):
        self.rows[start : start + x.shape[0]] = self.norm(x)
        return self.rows.sum(0)


def test_state():
    model = Cache()
    program = fxhlo.export(model, (torch.randn(3, 4), 2), dynamic_shapes=({0: "n"}, "start")).bounded(n=6, start=9)
    for length, start in [(2, 0), (6, 3), (2, 8)]:
        assert_same(with_hostile_padding(program)(x := torch.randn(length, 4), start), model(x, start))
        torch.testing.assert_close(dict(program.weights), dict(model.state_dict()))


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.convolution, self.last = nn.Embedding(9, 4), nn.Conv1d(4, 4, 3, 2, 1), nn.Linear(4, 9)

    def forward(self, ids):
        logits = self.last(F.max_pool2d(self.convolution(self.table(ids).mT), (1, 2), 1).mT)
        return F.cross_entropy(logits.flatten(0, 1), ids[:, : logits.shape[1]].flatten())


def test_gradients_and_data_checks():
    model, ids = Loss(), torch.randint(9, (2, 9))
    program = fxhlo.export_gradients(model, (torch.randint(9, (3, 8)),), dynamic_shapes=SHAPES)
    call = with_hostile_padding(program.bounded(batch=4, length=14))
    loss = model(ids)
    gradients = dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, [*model.parameters()])))
    assert_same(call(ids), (loss.detach(), gradients))
    ids[1, 8] = 9
    with pytest.raises(fxhlo.InputError, match="embedding"):
        call(ids)


STEPS = [
    lambda x, k: x.flatten(k % x.dim(), min(k % x.dim() + 1, x.dim() - 1)),
    lambda x, k: x.movedim(k % x.dim(), 0),
    lambda x, k: x.reshape(x.shape[::-1]),
    lambda x, k: torch.stack([x, x.sin()], k % x.dim()),
    lambda x, k: torch.cat([x.cos(), x], k % x.dim()),
    lambda x, k: x.flip(k % x.dim()),
    lambda x, k: x.roll(1, k % x.dim()),
    lambda x, k: x.softmax(k % x.dim()) - x.mean(k % x.dim(), keepdim=True),
    lambda x, k: x.sort(k % x.dim()).values,
    lambda x, k: x + torch.arange(x.numel()).view(x.shape) / 64,
    lambda x, k: (x.flatten() * 2).view(x.shape) + x,
    lambda x, k: F.pad(x, (k % 3, 1), value=0.5),
    lambda x, k: x.movedim(k % x.dim(), 0)[k % 2 :: 1 + k % 3],
    lambda x, k: x.expand(2, *x.shape).flatten(0, 1),
]


@pytest.mark.parametrize("seed", range(EXAMPLES or 6))
def test_random_programs(seed):
    chosen = random.Random(seed)
    steps = [(chosen.choice(STEPS), chosen.randrange(12)) for _ in range(5)]

    def program(x):
        for step, number in steps:
            x = step(x, number)
        return x

    dynamic = fxhlo.export(program, (torch.randn(9, 11, 4),), dynamic_shapes=SHAPES)
    x = torch.randn(10, 13, 4)
    assert_same(with_hostile_padding(dynamic.bounded(batch=12, length=14))(x), program(x), rtol=1e-4, atol=1e-4)
