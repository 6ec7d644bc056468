"""Consumers other than XLA run our modules, and agree with eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxhlo
from fxhlo import backends
from importer import test_architectures
from importer.backends import test_exact_arithmetic
from support import assert_matches_eager, assert_same

aten = torch.ops.aten


@pytest.fixture
def iree():
    pytest.importorskip("iree.compiler")
    return "iree"


@pytest.fixture(params=["interpreter", "iree"])
def backend(request):
    return request.getfixturevalue("iree") if request.param == "iree" else request.param


def run(program, backend, *args, **kwargs):
    """With nothing but the bytecode and the arrays, as a consumer has it."""
    return list(map(torch.tensor, backends.run(program.bytecode(), program.arguments(*args, **kwargs), backend)))


def slow_but_for(quick, names):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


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


@pytest.mark.parametrize("name", slow_but_for(["llama", "resnet"], ARCHITECTURES))
def test_iree_runs_whole_models(iree, name):
    model, kwargs = build(name), inputs(name, 2, 5)
    assert_same(run(fxhlo.export(model, (), kwargs), iree, **kwargs), list(model(**kwargs).to_tuple()))


def test_iree_runs_a_dynamic_model_with_composites_once_it_is_specialised(iree):
    model, kwargs = build("llama"), inputs("llama", 3, 7)
    named = [aten.scaled_dot_product_attention, type(model.norm)]
    shapes = {name: {0: "batch", 1: "length"} for name in kwargs}
    program = fxhlo.export(model, (), inputs("llama", 2, 5), dynamic_shapes=shapes, composites=named)
    with pytest.raises(fxhlo.Error, match="(?s)IREE cannot compile the module: .*dynamic_.*specialize") as refusal:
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


@pytest.mark.parametrize("name", SMALL)
def test_small_models(name, backend):
    model, calls, options = SMALL[name]()
    assert_matches_eager(model, *calls, options=options | {"backend": backend})


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "iree"], indirect=True)
def test_a_convolution_with_one_window(backend):
    args = (torch.randn(2, 3, 4, 4), torch.randn(2, 3, 3, 3))
    assert_same(run(fxhlo.export(lone_windows, args), backend, *args), lone_windows(*args))


def functions(x, y):
    near = x.double() * 1e-12
    return x**4, x**y, torch.atan2(x, y), x.sin(), x.cos(), x.tan(), near.expm1() * 1e12, near.log1p() * 1e12


def writes(x, index):
    shifted = torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y.slice_scatter(y[:3], 0, 1, 4)), (index[0], x))
    return x.index_add(0, index, x[:3]), x.diag_embed(), x + 1, shifted[1]


def sums(x, ids):
    ones = (x == x).bfloat16()[:600].view(1, 150, 2, 2)
    pooled = F.avg_pool3d(x[:48].view(1, 1, 3, 4, 4), 2)
    return x.sum(), F.conv2d(ones, ones), x[:0].view(2, 0) @ x[:0].view(0, 3), pooled, ids.median(), (ids == ids).sum()


def long_sort(x):
    return (x * 2).argsort(stable=True)


def unsigned(x):
    return x.flip(0), x.cumsum(0, dtype=x.dtype), F.max_pool2d(x[None], 2), x @ x


def complex_numbers(z):
    wide = z.cdouble() * 1e200
    return F.pad(z, (1, 1)), z @ z, (z * 1e25).abs() / 1e25, wide.abs() / 1e200, wide / wide.flip(0), torch.fft.fft(z)


def halves(x, y):
    scale = x.bfloat16()[:, None]
    return y.bfloat16() * scale, y[:, :1].bfloat16() * scale, (x.double() * 1e-5).half() * 1e4


def systems(a):
    return torch.linalg.solve(a, a.flip(-1)), torch.linalg.cholesky(a @ a.mT)


def edges():
    numbers = torch.tensor([0, -0.0, -1, -2.5, 3, 1e3, 1e9])
    return numbers[:, None], torch.cat([numbers, torch.tensor([-torch.inf, torch.nan])])


PITFALLS = {
    functions: edges,
    writes: lambda: (torch.arange(5.0), torch.tensor([0, 4, 4])),
    sums: lambda: (torch.full((20000,), 0.1), torch.tensor([5, -3, 8, 1, 2])),
    long_sort: lambda: (torch.randn(9000),),
    unsigned: lambda: (torch.tensor([[200, 3], [100, 129]], dtype=torch.uint8),),
    complex_numbers: lambda: (torch.randn(3, 3, dtype=torch.complex64),),
    halves: lambda: (torch.randn(1, 5), torch.randn(2, 2, 5)),
    systems: lambda: (torch.randn(2, 3, 3) + 4 * torch.eye(3),),
}


@pytest.mark.parametrize("function", PITFALLS)
def test_what_needs_a_workaround(function, backend):
    assert_matches_eager(function, PITFALLS[function](), options={"backend": backend})


def test_chains_give_eagers_bits(backend):
    a, options = torch.randn(64), {"backend": backend}
    assert_matches_eager(test_exact_arithmetic.chains, (a, a.clone()), options=options, rtol=0, atol=0)


@pytest.mark.parametrize("name", slow_but_for(["log of softmax", "given"], test_exact_arithmetic.UNDERFLOWS))
def test_a_subnormal_number_that_is_magnified_is_kept(name, backend):
    function, x = test_exact_arithmetic.UNDERFLOWS[name]
    options = {"backend": backend}
    assert_matches_eager(function, (x,), options=options, rtol=1e-3 + torch.finfo(x.dtype).eps, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", test_architectures.ARCHITECTURES)
def test_check_raises_no_false_alarm(name, dtype, backend):
    if (name, dtype) == ("fnet", torch.bfloat16):
        pytest.skip("eager has no Fourier transform of bfloat16")
    make_inputs, settings = test_architectures.ARCHITECTURES[name]
    transformers = test_architectures.transformers
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings)).eval().to(dtype)
    kwargs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in make_inputs(2, 5).items()}
    report = fxhlo.check(model, (), kwargs, backend=backend)
    assert report.ok, str(report)
