"""The compiled whole computes what eager does, step by step, on every route."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fxhlo
from fxhlo import backends
from fxhlo.backends import exact, underflow
from fxhlo.transforms import editing, modules, serializing
from fxhlo_maps import hlo
from property_settings import SETTINGS
from support import assert_matches_eager, assert_same


def loaded(program, folder):
    program.save(folder)
    return fxhlo.load(folder)


def through_jax(program, folder=None):
    weights, function = program.to_jax()

    def call(*args):
        results = jax.jit(function)(weights, *map(hlo.to_numpy, args))
        return jax.tree.map(lambda array: hlo.from_numpy(np.asarray(array)), results)

    return call


ROUTES = {
    "call": lambda program, folder: program,
    "loaded": loaded,
    "specialized": lambda program, folder: program.specialize(n=64),
    "sharded": lambda program, folder: program.shard(
        jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")), {"a": jax.sharding.PartitionSpec("d")}
    ),
    "jax": through_jax,
}


def root(x):
    """On some processors eager's own is an ulp off, so the reference is the one that is correctly rounded."""
    return x.sqrt() if torch.compiler.is_compiling() else x.double().sqrt().to(x.dtype)


def chains(a, b):
    unit = a / a
    return (
        1 - unit + 1e-8,
        (a + 3e7) - 3e7,
        a * a - b * b,
        (a * 0.3).flip(0) + -(b * 0.3).flip(0),
        a / 41 / 7,
        a / b.amax(),
        a / (b / 3),
        a * 1e30 * 1e30 * 1e-30,
        a / root(b.abs()),
        root(a * 1e20 * (a * 1e20)),
        a.bfloat16().float(),
        (a.bfloat16() * b.bfloat16() + a.bfloat16()).float(),
        (a.half() * 1e4 * 8 / 8).float(),
        (a * 200).exp().log().isinf(),
        (a * 1e-20 * (b * 1e-20)) / (a.abs() * 1e-21 * (b * 1e-20)),
    )


@pytest.mark.parametrize("route", ROUTES)
def test_chains_give_eagers_bits(route, tmp_path):
    a = torch.randn(64)
    program = fxhlo.export(chains, (a, a), dynamic_shapes=({0: "n"}, {0: "n"}))
    assert_same(ROUTES[route](program, tmp_path)(a, a.clone()), chains(a, a), rtol=0, atol=0)


def test_a_compiled_function_and_a_composite_give_eagers_bits():
    a = torch.randn(64)
    products = fxhlo.export(chains, (a, a), composites=[torch.ops.aten.mul, torch.ops.aten.div])
    for function in (torch.compile(chains, backend="fxhlo", fullgraph=True), products):
        assert_same(function(a, a.clone()), chains(a, a), rtol=0, atol=0)


LOGITS = torch.tensor([[0.0, 95.0, 3.0], [1.0, 2.0, 100.0]])
TINY = torch.tensor([1e-40, -3e-42, 0.0, 2e-39, 1.0])


def decay(x):
    return torch.while_loop(lambda i, p: i < 20, lambda i, p: (i + 1, p * 0.01), (torch.tensor(0), x))[1].log()


UNDERFLOWS = {
    "log of softmax": (lambda x: x.softmax(-1).log(), LOGITS),
    "entropy": (lambda x: (x.softmax(-1) * x.softmax(-1).log()).sum(-1), LOGITS),
    "log in float64": (lambda x: x.softmax(-1).double().log().float(), LOGITS),
    "bfloat16": (lambda x: (x * 0.9).softmax(-1).log(), LOGITS.bfloat16()),
    "mixture": (lambda x: (x.softmax(-1) @ torch.eye(3)).log(), LOGITS),
    "sigmoid": (lambda x: x.sigmoid().log(), torch.tensor([-88.0, -95.0, 1.0])),
    "normalised weights": (lambda x: x.exp() / x.exp().sum(), torch.tensor([-90.0, -91.0])),
    "reciprocal of a total": (lambda x: x.exp() * x.exp().sum().reciprocal(), torch.tensor([-88.0, -88.5])),
    "another row's maximum": (lambda x: (x - x.max()).exp().sum(-1).log(), torch.tensor([[95.0, 0], [0, 1]])),
    "unit vector": (lambda x: x / x.square().sum().sqrt(), torch.tensor([3e-20, 4e-20])),
    "rsqrt": (lambda x: (x * x).rsqrt(), torch.tensor([3e-20])),
    "power": (lambda x: x.exp() ** -0.1, torch.tensor([-90.0])),
    "product": (lambda x: x.prod().log(), torch.full((20,), 0.01)),
    "running product": (lambda x: x.cumprod(0).log(), torch.full((20,), 0.01)),
    "loop": (decay, torch.ones(2)),
    "support": (lambda x: x.softmax(-1) > 0, LOGITS),
    "least likely": (lambda x: x.softmax(-1).flip(-1).argmin(-1), LOGITS),
    "order": (lambda x: x.softmax(-1).flip(-1).argsort(), LOGITS),
    "rescaled": (lambda x: x.exp() * 1e38, torch.tensor([-90.0])),
    "tiny epsilon": (lambda x: (x + 1e-40).log(), torch.zeros(1)),
    "given": (lambda x: (x.abs().log(), x / x, x.sign(), x.bool(), x.ceil(), x == 0), TINY),
}


@pytest.mark.parametrize("name", UNDERFLOWS)
def test_a_subnormal_number_that_is_magnified_is_kept(name):
    function, x = UNDERFLOWS[name]
    program = fxhlo.export(function, (x,))
    for each in (program, through_jax(program)):
        assert_same(each(x), function(x), rtol=1e-3 + torch.finfo(x.dtype).eps, atol=1e-7)


def test_the_gradient_of_a_subnormal_probability():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.logits = torch.nn.Parameter(torch.tensor([0.0, 88.0]))

        def forward(self, x):
            return (x * self.logits.softmax(-1).log()).sum()

    model, x = Model(), torch.ones(2)
    loss, gradients = fxhlo.export_gradients(model, (x,))(x)
    assert_same((loss, gradients["logits"]), (model(x), *torch.autograd.grad(model(x), model.logits)))


def test_ordinary_layers_and_their_training_stay_in_float32():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer = torch.nn.BatchNorm1d(5), torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0)

        def forward(self, x, labels):
            return F.cross_entropy(self.layer(self.norm(x).relu()).flatten(1), labels)

    model, args = Model(), (torch.randn(4, 5, 16), torch.arange(4))
    step = fxhlo.export_training_step(model, torch.optim.Adam(model.parameters()), args)
    module = modules.parse(step.text())
    carried = underflow.ops_to_carry(module)
    assert [str(op) for op in carried if op.results[0].type.rank] == []


def test_the_quotient_for_cuda_is_correctly_rounded():
    x = torch.cat([torch.randn(4096), torch.tensor([0, 0, 1, torch.inf, torch.inf, 41 * 41])])
    y = torch.cat([torch.randn(4096), torch.tensor([0, 1, 0, torch.inf, -2, 41])])
    module = modules.parse(fxhlo.export(torch.div, (x, y)).text())
    editing.rewrite(module, {"divide": exact.rounded_quotient})
    assert "f64" in serializing.text(module)
    np.testing.assert_array_equal(backends.run(serializing.text(module), [x.numpy(), y.numpy()])[0], x / y)


def test_passes_that_the_user_turned_off_stay_off():
    code = "from fxhlo.backends import pjrt; print(pjrt.Pjrt('cpu').overrides()['xla_disable_hlo_passes'])"
    environment = os.environ | {"XLA_FLAGS": "--xla_disable_hlo_passes=cse,fusion"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert {"cse", "fusion", "algsimp"} <= {*done.stdout.strip().split(",")}


# Numbers that cancel each other, absorb their neighbours, overflow and underflow.
NUMBERS = [1.0, -1.0, 3.0, 0.1, 255.0, 1e-8, 12582912.0, 1e19, 3e38, 1e-19, 1e-30]
STEPS = {
    "add": lambda x, y, n: x + y,
    "subtract": lambda x, y, n: x - y,
    "multiply": lambda x, y, n: x * y,
    "divide": lambda x, y, n: x / y,
    "shift": lambda x, y, n: x + n,
    "complement": lambda x, y, n: n - x,
    "scale": lambda x, y, n: x * n,
    "shrink": lambda x, y, n: x / n,
    "by one element": lambda x, y, n: x / y[:1],
    "root": lambda x, y, n: root(x.abs()),
    "negate": lambda x, y, n: -x,
    "turn": lambda x, y, n: x.roll(1),
}
recent = st.sampled_from([0, 0, 0, 1, 1, 2, 3])
steps = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), recent, recent, st.sampled_from(NUMBERS)), min_size=8, max_size=20
)


def marking_lost_terms(name, x, y, number):
    """NaN where a subnormal number may be taken for 0, and the step makes that error larger, though still finite."""
    growing = {"multiply": [x, y], "root": [x], "scale": [x] * (number < 1e12), "shrink": [x] * (number > 1e-12)}
    growing |= {"divide": [x * (y.abs() > 1e-30)], "by one element": [x * (y[:1].abs() > 1e-30)]}
    result = STEPS[name](x, y, number)
    for operand in growing.get(name, []):
        result = result.masked_fill((operand != 0) & (operand.abs().float() < 1e-30), torch.nan)
    return result


@SETTINGS
@given(steps, st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]), st.booleans())
def test_random_chains_give_eagers_bits(steps, dtype, in_jax):
    def chain(a, b, step=lambda name, *operands: STEPS[name](*operands)):
        values = [a, b]
        for name, first, second, number in steps:
            values.append(step(name, values[-1 - first % len(values)], values[-1 - second % len(values)], number))
        return values[2:]

    generator = torch.Generator().manual_seed(0)
    a = torch.cat([torch.tensor(NUMBERS), torch.randn(21, generator=generator)]).to(dtype)
    a = torch.cat([a, a, a * 1e-20])
    b = torch.cat([a[:32], a[32:].flip(0)])
    program = fxhlo.export(chain, (a, b))
    results = (through_jax(program) if in_jax else program)(a, b)
    for ours, eagers, marked in zip(results, chain(a, b), chain(a, b, marking_lost_terms)):
        is_promised = ~marked.isnan()
        assert_same(ours[is_promised], eagers[is_promised], rtol=0, atol=1e-30)


def test_a_complex_constant_is_no_obstacle():
    x = torch.randn(3, dtype=torch.complex64)
    assert_matches_eager(lambda x, index: x[index] / torch.full_like(x, 2j), (x, torch.tensor([2, 0, 1])))


@pytest.mark.parametrize("route", ROUTES)
def test_a_product_is_rounded_before_a_reduction_or_as_an_outer_product(route, tmp_path):
    def spreads(a):
        variance = (a[None] * a[None]).mean(0) - a[None].mean(0) * a[None].mean(0)
        return variance, torch.outer(a, a) - a[:, None] * a, (torch.stack([a, a]) * torch.stack([a, -a])).sum(0)

    a = torch.randn(64)
    program = ROUTES[route](fxhlo.export(spreads, (a,), dynamic_shapes=[{0: "n"}]), tmp_path)
    assert not any(result.any() for result in program(a))


class Prior(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.tensor([0.0, -95.0]))
        self.register_buffer("epsilon", torch.tensor(0.0))

    def forward(self, a, index):
        chances = a.softmax(-1)
        weighted = self.logits.softmax(0) * a.abs().clamp(1, 2)
        return weighted.log(), (chances + self.epsilon).log(), chances.gather(1, index).log(), chances.logit()


@pytest.mark.parametrize("route", ["call", "sharded"])
def test_subnormals_of_weights_and_across_devices(route, tmp_path):
    args = torch.tensor([[0.0, -95.0], [1.0, -92.0]]), torch.tensor([[1], [1]])
    assert_same(ROUTES[route](fxhlo.export(Prior(), args), tmp_path)(*args), Prior()(*args), rtol=1e-3, atol=0)


def test_the_checker_takes_no_lost_subnormal_for_a_tie():
    report = fxhlo.check(lambda x: x.exp().log(), (torch.tensor([-720.0, 1.0], dtype=torch.float64),))
    assert not report.ok and "subnormal" in str(report)
    report = fxhlo.check(lambda x: x.erfc().log(), (x := torch.tensor([9.5, 1.0]),))
    assert report.ok == fxhlo.export(lambda x: x.erfc().log(), (x,))(x).isfinite().all()


@pytest.mark.parametrize("shape", [(512, 7, 32), (512, 1, 7, 32)])
def test_a_large_reduction_that_is_broadcast_along_its_first_axis(shape):
    def spread(x):
        return x.amax(0, keepdim=True).expand(2, *x.shape[1:]) * 2, x.amin(0).expand(2, *x.shape[-2:]) + 1

    x = torch.randn(shape)
    torch.testing.assert_close(fxhlo.export(spread, (x,))(x), spread(x), rtol=0, atol=0)


def test_a_sum_along_a_broadcast_is_not_left_to_racing_threads():
    def sums(x):
        twice = (x - x.sum(1, keepdim=True))[None].expand(2, *x.shape)
        return twice.sum(0), twice.mT.amax(0)

    x = torch.randn(16, 512, 32)
    program = fxhlo.export(sums, (x,))
    for _ in range(20):
        torch.testing.assert_close(program(x), sums(x), rtol=1e-4, atol=1e-4)
    compiled = program.compiled_text(x)
    for name in re.findall(r"kind=kCustom, calls=(%[\w.]+)", compiled):  # YNNPACK's
        assert not re.search(
            r"(?s)f32\[2,[^\n]* broadcast\(.* reduce\(", compiled.partition(f"{name} (")[2].partition("\n}")[0]
        )


LARGE_REDUCTIONS = {
    "maximum": lambda x: (x.max(), x.amax(0), x.amin(1), x.norm(torch.inf, 1)),
    "pooling": lambda x: torch.nn.functional.max_pool1d(x[None], 8),
    "before a sum": lambda x: (x.relu().sum(1), x.clamp(0, 1).mean(1), torch.minimum(x, x.flip(0)).sum(1)),
    "after a sum": lambda x: (x - x.sum(1, keepdim=True)).relu(),
    "softmax": lambda x: (x.softmax(1), x.flip(0).log_softmax(1)),
    "not quite softmax": lambda x: ((y := (x - x.amax(1, keepdim=True)).exp()) / y.sum(1, keepdim=True), y),
    "a round trip": lambda x: (x + 1000).bfloat16().float().sum(1),
}


@pytest.mark.parametrize("name", LARGE_REDUCTIONS)
def test_a_large_reduction_keeps_nan_and_rounding(name):
    function, x = LARGE_REDUCTIONS[name], torch.randn(16, 512)
    x[3, 40] = torch.nan
    program = fxhlo.export(function, (x,))
    for each in (program, through_jax(program)):
        assert_same(each(x), function(x), rtol=1e-5, atol=1e-4)
