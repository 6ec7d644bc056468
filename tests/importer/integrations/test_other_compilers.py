"""Consumers other than XLA run our modules, and agree with eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxhlo
from fxhlo import backends
from support import assert_matches_eager, assert_same

aten = torch.ops.aten


@pytest.fixture
def iree():
    pytest.importorskip("iree.compiler")
    return "iree"


def run(program, backend, *args, **kwargs):
    """With nothing but the bytecode and the arrays, as a consumer has it."""
    return list(map(torch.tensor, backends.run(program.bytecode(), program.arguments(*args, **kwargs), backend)))


TEXT = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2, vocab_size=50)
ARCHITECTURES = {
    "bert": TEXT,
    "llama": TEXT | dict(num_key_value_heads=1, use_cache=False),
    "resnet": dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
}


def inputs(name, batch, length):
    if name == "resnet":
        return {"pixel_values": torch.randn(batch, 3, 32, 32)}
    mask = torch.arange(length) < torch.arange(length, 0, -1)[:batch, None]
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}


def build(name):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **ARCHITECTURES[name])).eval()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_iree_runs_whole_models(iree, name):
    model, kwargs = build(name), inputs(name, 2, 5)
    assert_same(run(fxhlo.export(model, (), kwargs), iree, **kwargs), list(model(**kwargs).to_tuple()))


def test_iree_runs_a_dynamic_model_with_composites_once_it_is_specialised(iree):
    model, kwargs = build("llama"), inputs("llama", 3, 7)
    named = [aten.scaled_dot_product_attention, type(model.norm)]
    shapes = {name: {0: "batch", 1: "length"} for name in kwargs}
    program = fxhlo.export(model, (), inputs("llama", 2, 5), dynamic_shapes=shapes, composites=named)
    with pytest.raises(fxhlo.Error, match="(?s)IREE cannot compile the module: .*dynamic_") as refusal:
        run(program, iree, **kwargs)
    assert len(str(refusal.value)) < 1000
    static = program.specialize(batch=3, length=7)
    assert static.op_counts()["stablehlo.composite"] == 4
    assert_same(run(static, iree, **kwargs), list(model(**kwargs).to_tuple()))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.mix = nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 12)

    def forward(self, ids):
        query, key, value = self.mix(self.norm(self.table(ids))).chunk(3, -1)
        scores = F.gelu(F.scaled_dot_product_attention(query, key, value, is_causal=True))
        return scores.log_softmax(-1), scores.argmax(-1), scores.cumsum(1), *scores.sort(-1)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 3))

    def forward(self, x):
        self.total += x.sum(0)
        return torch.cond(x.sum() > 0, lambda t: t.expand(2, 3) * 2, lambda t: t.expand(2, 3) - 1, (self.total,))


def lone_windows(x, kernel):
    """One window on an axis, which stops short of the end of the padding or of the input."""
    return [
        F.conv2d(x, kernel, stride=step, padding=pad) for step, pad in [(2, 0), (4, 1), ((5, 1), 1), (9, 3), (12, 5)]
    ]


def images():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 2, 1)
    return nn.Sequential(*layers).eval(), [(torch.randn(1, 2, 4, 6),)], {}


SMALL = {
    "attention": lambda: (Attention(), [(torch.randint(7, (2, 3)),)], {}),
    "narrow": lambda: (Attention(), [(torch.randint(7, (2, 3)),)], {"target": "narrow", "weights": "constants"}),
    "images": images,
    "state and tiles": lambda: (Counter(), [(torch.rand(2, 3),), (-torch.rand(2, 3),)], {"target": "tiled"}),
}


@pytest.mark.parametrize("backend", ["interpreter", "iree"])
@pytest.mark.parametrize("name", SMALL)
def test_small_models(request, name, backend):
    backend = request.getfixturevalue("iree") if backend == "iree" else backend
    model, calls, options = SMALL[name]()
    assert_matches_eager(model, *calls, options=options | {"device": backends.device_for(backend)})


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "iree"])
def test_a_convolution_with_one_window(request, backend):
    backend = request.getfixturevalue("iree") if backend == "iree" else backend
    args = (torch.randn(2, 3, 4, 4), torch.randn(2, 3, 3, 3))
    assert_same(run(fxhlo.export(lone_windows, args), backend, *args), lone_windows(*args))
