"""`ops=` as users see it."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxhlo
from fxhlo.transforms import modules, serializing
from raw_modules import YOUNG, used
from shrunk_models import ARCHITECTURES, shrunk
from support import assert_matches_eager, assert_same, compiling_quickly

QUICK = ["gpt2", "llama", "resnet"]


@pytest.fixture(autouse=True)
def quickly():
    with compiling_quickly():
        yield


def assert_holds(ops, model, *calls, options=(), **more):
    program = assert_matches_eager(model, *calls, options={"ops": ops, **dict(options)}, **more)
    assert used(program) <= set(ops)
    return program


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in ARCHITECTURES]
)
def test_architectures(name):
    pytest.importorskip("transformers")
    model, make_inputs = shrunk(name)
    program, kwargs = fxhlo.export(model, (), make_inputs(2, 5), ops=YOUNG), make_inputs(2, 5)
    assert used(program) <= set(YOUNG) and "f64" not in program.text(elide=True)
    with torch.no_grad():
        expected = model(**kwargs)[0]
    assert_same(program(**kwargs)[0], expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())


def test_gradients():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.conv = nn.Embedding(9, 4), nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2)

        def forward(self, ids, target):
            features = F.max_pool2d(self.conv(self.table(ids)).tanh(), 2)
            return F.cross_entropy(features.flatten(1), target)

    model, args = Net(), (torch.randint(9, (3, 2, 4)), torch.tensor([1, -100, 3]))
    program = fxhlo.export_gradients(model, args, ops=YOUNG)
    model(*args).backward()
    assert used(program) <= set(YOUNG)
    assert_same(program(*args)[1], {name: each.grad for name, each in model.named_parameters()})


def test_complex_numbers_become_pairs():
    def filtered(x, angles):
        turned = torch.fft.rfft(x) * torch.polar(torch.ones_like(angles), angles)
        return torch.fft.irfft(turned[:, [0, 2, 1, 3]]), (turned / (turned.sum(0) + 9j)).abs()

    program = assert_holds(YOUNG, filtered, (torch.randn(2, 6), torch.randn(4)))
    assert "complex" not in program.text()
    with pytest.raises(fxhlo.UnsupportedError, match=r"(?s)stablehlo\.complex.*view_as_real"):
        fxhlo.export(torch.fft.rfft, (torch.randn(4),), ops=YOUNG)


def test_composites_are_inlined_unless_the_set_has_them():
    model, args = nn.Sequential(nn.Tanh()), (torch.randn(3),)
    assert_holds(YOUNG, model, args, options={"composites": [nn.Tanh]})
    assert "composite" in used(assert_holds([*YOUNG, "composite"], model, args, options={"composites": [nn.Tanh]}))


def test_the_status_is_in_the_set_too():
    program = assert_holds(YOUNG, nn.Embedding(5, 2), (torch.tensor([1, 4]),), options={"checks": True})
    for checked in (program, fxhlo.export(nn.Embedding(5, 2), (torch.tensor([1, 4]),), ops=YOUNG)):
        with pytest.raises(fxhlo.InputError):
            checked(torch.tensor([1, 5]))


def test_a_large_table_needs_no_value_much_larger_than_itself():
    with torch.device("meta"):
        table = nn.Embedding(50_000, 768)

    def lookup_and_score(ids, scores):
        return table(ids), scores.gather(1, ids[:, None])

    args = torch.empty(1024, dtype=torch.long, device="meta"), torch.empty(1024, 50_000, device="meta")
    module = serializing.from_portable(fxhlo.export(lookup_and_score, args, ops=YOUNG).bytecode())
    shapes = [torch.Size(x.type.shape) for each in modules.operations_in(module.operation) for x in each.results]
    assert max(shape.numel() for shape in shapes) <= 1024 * 50_000 and len(shapes) < 400


def test_one_error_lists_each_op_with_its_lines():
    def model(x):
        first = x.exp()
        second = (x + first).exp()
        return second.tanh()

    with pytest.raises(fxhlo.UnsupportedError) as caught:
        fxhlo.export(model, (torch.ones(2),), ops=["add"])
    text = str(caught.value)
    assert caught.value.ops == ("stablehlo.exponential", "stablehlo.tanh")
    assert "stablehlo.exponential (2 uses)" in text and "stablehlo.tanh (1 use): a rewrite would first need" in text
    assert len({*re.findall(r"test_op_sets\.py:\d+", text)}) == 3 and "second = (x + first).exp()" in text


def test_an_op_is_carried_out_in_a_dtype_that_the_set_has_for_it():
    def model(x, n):
        return (x * x + x).exp(), x.amax(0), n * n + 100, torch.maximum(n, n.flip(0))

    floats, moves = "exponential reduce maximum", "convert constant broadcast_in_dim"
    ops = dict.fromkeys(floats.split(), (torch.float32,)) | dict.fromkeys(moves.split())
    ops |= {"multiply": ["f32", "i32"], "add": ["float32", "int32"], "reverse": "f32"}
    args = torch.randn(3, 2).bfloat16(), torch.tensor([-128, 15, 90], dtype=torch.int8)
    lines = assert_holds(ops, model, args).text().splitlines()
    narrow = {found[1] for line in lines if (found := re.search(r"stablehlo\.(\w+).*(bf16|i8)>", line))}
    assert narrow <= {*moves.split()}


def test_no_op_is_carried_out_in_fewer_bits():
    ops, args = dict.fromkeys(YOUNG, ("f32", "i32", "i1")), (torch.tensor([3, 1]), torch.rand(5) + 1)

    def model(ids, x):
        return x[ids + 1] ** x[ids]

    with pytest.raises(fxhlo.UnsupportedError, match=r"(?s)stablehlo\.add for int64.*narrow=True"):
        fxhlo.export(model, args, ops=ops)
    for given in (ops, YOUNG):
        program = assert_holds(given, model, args, options={"target": "narrow"})
        assert not re.search(r"[if]64>", program.text())


def test_a_target_has_an_op_set_and_the_option_wins():
    target, args = fxhlo.Target(ops=YOUNG), (torch.rand(2),)
    assert used(fxhlo.export(torch.rsqrt, args, target=target)) == {"constant", "sqrt", "divide"}
    assert used(fxhlo.export(torch.rsqrt, args, target=target, ops=["stablehlo.rsqrt"])) == {"rsqrt"}


@pytest.mark.parametrize(
    ("ops", "error", "message"),
    [
        ("add", TypeError, "a list of StableHLO ops"),
        ([torch.ops.aten.add], TypeError, "by strings"),
        (["exp"], ValueError, "no op 'exp'; did you mean 'exponential'"),
        ({"add": ["float"]}, ValueError, "add has the dtype 'float'"),
        ({"add": []}, ValueError, "add has no dtypes"),
    ],
)
def test_bad_op_sets(ops, error, message):
    with pytest.raises(error, match=message):
        fxhlo.export(torch.neg, (torch.ones(1),), ops=ops)


def test_an_op_set_in_a_file(tmp_path):
    (path := tmp_path / "ops").write_text("reshape, stablehlo.slice  # moves\n\nadd multiply: f32 int32\nadd: bf16\n")
    ops = fxhlo.read_ops(path)
    assert ops.listed() == {
        "add": ["bfloat16", "float32", "int32"],
        "multiply": ["float32", "int32"],
        "reshape": None,
        "slice": None,
    }
    path.write_text('["add", "tanh"]')
    assert list(fxhlo.read_ops(path)) == ["add", "tanh"]
    path.write_text("add\nsubstract")
    with pytest.raises(ValueError, match=r"ops: .*'substract'; did you mean 'subtract'"):
        fxhlo.read_ops(path)


def test_an_older_version_brings_in_no_other_op():
    program = fxhlo.export(torch.tan, (torch.ones(2),), ops=["tan"])
    with pytest.raises(fxhlo.UnsupportedError, match="which the op set lacks"):
        program.bytecode(target_version="1.0.0")
