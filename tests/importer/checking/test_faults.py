"""A wrong back end never passes, a right one never fails, and each fault is reduced."""

import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxhlo
from faults import source_of
from fxhlo import archive, backends
from fxhlo.checking import sample_verdict
from fxhlo.checking.search import Search
from fxhlo.runtime import Runtime
from fxhlo.transforms import editing, modules, serializing
from mutation.mutants import DroppedUpdate, Mutant, only_user
from young_compilers import Counting, fragile, lacking, limited


def wrong(edit, choose=list, then=None):
    mutant = Mutant("planted", edit, choose)
    return mutant if then is None else lambda module, arrays: then(mutant.edited(module), arrays)


FUSED = wrong("tanh", lambda ops: [op for op in ops if only_user(op) == "multiply"])


def summary(report):
    return [(fault.kind, [node.node for node in fault.nodes]) for fault in report.faults]


class Blocks(nn.Module):
    def __init__(self, count=2, width=8):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh() * x + x.sin()
        return x.cos()


X = torch.linspace(-2, 2, 32).view(4, 8)


def test_each_fault_is_listed_once_with_the_nodes_that_share_it():
    report = fxhlo.check(Blocks(), (X,), backend=lacking("cosine", backend=wrong("sine", then=FUSED)))
    assert summary(report) == [
        ("wrong", ["tanh", "mul", "tanh_1", "mul_1"]),
        ("wrong", ["sin", "sin_1"]),
        ("refused", ["cos"]),
    ]
    assert [fault.together for fault in report.faults] == [2, 1, 1]
    assert report.faults[2].message == "NotImplementedError: no kernel for cosine"
    assert len(re.findall(r"^Fault \d of 3", str(report), re.MULTILINE)) == 3
    assert [fault["kind"] for fault in json.loads(report.to_json())["faults"]] == ["wrong", "wrong", "refused"]


@pytest.mark.parametrize("limits", [dict(results=1), dict(ops=8)], ids=str)
def test_a_back_end_that_takes_little(limits):
    faults = summary(fxhlo.check(Blocks(), (X,), backend=limited(wrong("cosine", then=FUSED), **limits)))
    assert ("wrong", ["cos"]) in faults
    if "results" in limits:
        assert faults == [("wrong", ["tanh", "mul", "tanh_1", "mul_1"]), ("wrong", ["cos"])]
        assert fxhlo.check(Blocks(1), (X,), backend=limited(backends.run, **limits), every_node=True)


def test_one_use_of_an_op():
    for choose, node in ((lambda ops: ops[-1:], "sin_2"), (lambda ops: ops[1:2], "sin_1")):
        report = fxhlo.check(Blocks(3), (X,), backend=wrong("sine", choose))
        assert (len(report.faults), report.first_divergence.node) == (1, node)


def test_a_dropped_update_names_the_node_that_computes_it():
    report = fxhlo.check(nn.BatchNorm1d(8).bfloat16(), (X.bfloat16(),), backend=DroppedUpdate("running_var"))
    assert [output.name for output in report.outputs if not output.ok] == ["running_var"]
    assert (report.first_divergence.op, report.faults[0].together) == ("aten.batch_norm.default", 0)


@pytest.mark.parametrize(
    "hide",
    [lambda y: y > -9, lambda y: (y + torch.arange(8) * 9).argmax(-1), lambda y: (y - 9).relu(), F.dropout],
    ids=["mask", "index", "saturated", "random"],
)
def test_outputs_that_cannot_show_a_fault_are_not_enough(hide):
    def model(x):
        return hide(x.tanh() * x)

    assert fxhlo.check(model, (X,), backend=backends.run)
    assert summary(fxhlo.check(model, (X,), backend=FUSED)) == [("wrong", ["tanh", "mul"])]


def test_wrong_random_numbers():
    def noisy(x):
        return F.dropout(x.repeat(8, 8), 0.5)

    unscaled = {torch.ops.aten.dropout: lambda x, chance, train: x * (torch.rand_like(x) > 0.9)}
    assert "eager's distribution" in str(fxhlo.check(noisy, (X,), decompositions=unscaled))
    assert summary(fxhlo.check(noisy, (X,), backend=wrong("select"))) == [("wrong", ["dropout"])]


def test_a_search_that_cannot_run_is_no_pass(monkeypatch):
    monkeypatch.setattr(Search, "find_wrong_results", lambda *args, **kwargs: 1 / 0)
    report = fxhlo.check(lambda x: x.sin() > 0, (X,))
    assert not report.ok and not report.faults and "could not be examined" in str(report)


ILL_CONDITIONED = {
    "constant row": lambda x: F.layer_norm(torch.full((2, 768), 0.7) + x[0, 0], [768]) @ x.repeat(192, 1),
    "cancelling": lambda x: ((x + 1000).square().mean(-1) - (x + 1000).mean(-1).square()).clamp(min=1e-3).rsqrt(),
    "sum of nothing": lambda x: (x.exp() - x.exp().mean()).sum().sign() * x,
    "ties": lambda x: (x.exp().log() - x).topk(3).indices,
    "rounding at a half": lambda x: ((x * 0 + 3).log().exp() / 2).round() * x,
    "signs": lambda x: torch.linalg.svd(x.sin() + torch.eye(4, 8)).Vh[:4].relu().sum(0),
    "nearly singular": lambda x: torch.linalg.inv(x.T @ x + 1e-3 * torch.eye(8)),
}


@pytest.mark.parametrize("name", ILL_CONDITIONED)
@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_right_back_end_passes(name, backend):
    report = fxhlo.check(ILL_CONDITIONED[name], (X,), backend=backend)
    assert report.ok, report


def multiplying_in(dtype, then=backends.run):
    def coarse(op, a, b):
        return editing.copy_of(op, [x.to(dtype).to(x.dtype) for x in (a, b)])

    def backend(artifact, arrays):
        module = serializing.from_portable(artifact)
        editing.rewrite(module, {"dot_general": coarse, "convolution": coarse})
        return then(serializing.portable(module), arrays)

    return backend


@pytest.mark.parametrize(("precision", "dtype"), [("bfloat16", torch.bfloat16), ("tf32", torch.float16)])
def test_hardware_with_coarse_products(precision, dtype):
    model = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.TransformerEncoderLayer(8, 2, 8, dropout=0), Blocks(1))
    args, backend = (torch.randn(3, 4, 8),), multiplying_in(dtype)
    report = fxhlo.check(model, args, backend=backend)
    assert not report.ok and f'precision="{precision}"' in str(report)
    assert fxhlo.check(model, args, backend=backend, precision=precision)
    slightly_off = multiplying_in(dtype, Mutant("planted", "tanh's scale"))
    assert summary(fxhlo.check(model, args, backend=slightly_off, precision=precision)) == [("wrong", ["tanh"])]


def test_bfloat16_products_are_not_tf32():
    assert not fxhlo.check(Blocks(1), (X,), backend=multiplying_in(torch.bfloat16), precision="tf32")


def test_gradients():
    class Wavy(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu().cos()

    model = Wavy(8, 8)
    for subject in (model, model.forward, lambda x: x.cos()):
        assert fxhlo.check(subject, (X,), gradients=True)
    assert fxhlo.check(model, (X,), backend=wrong("sine"))
    report = fxhlo.check(model, (X,), gradients=True, backend=wrong("sine"))
    assert report.first_divergence.source == source_of(Wavy.forward, ".cos()")
    assert [each.name for each in report.outputs if not each.ok] == ["output.gradient.weight", "output.gradient.bias"]
    assert model.weight.grad is None


def test_a_refusal_inside_a_branch():
    def model(x):
        return torch.cond(x.sum() > -1, lambda x: x.sin() * 2, lambda x: x * 2, (x,))

    (fault,) = fxhlo.check(model, (X,), backend=lacking("sine")).faults
    assert (fault.kind, fault.nodes[0].op, fault.nodes[0].inside) == ("refused", "aten.sin.default", ("cond",))


def test_a_crash_and_a_hang_are_survived_and_located(capsys):
    report = fxhlo.check(lambda x: x.sin().cos(), (X,), backend=fragile, timeout=3)
    assert summary(report) == [("crash", ["sin"]), ("hang", ["cos"])]
    assert "SIGSEGV" in report.faults[0].message and "assertion failed in the sine kernel" in report.faults[0].message
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "backend",
    [
        FUSED,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (lacking("tanh"), limited(wrong("tanh"), results=2))),
    ],
    ids=["fused", "refused", "few results"],
)
def test_a_fault_among_a_thousand_nodes_takes_at_most_25_compilations(backend):
    turn = torch.eye(8).roll(1, 0)

    def model(x):
        for index in range(333):
            x = -x @ turn + (x.tanh() * x if index == 211 else 0.1)
        return x

    counting = Counting(backend)
    report = fxhlo.check(model, (X,), backend=counting)
    assert (len(report.faults), report.first_divergence.node) == (1, "tanh")
    assert len(counting.modules) <= 25


def test_each_fault_has_a_reproducer_that_needs_no_python(tmp_path):
    report = fxhlo.check(Blocks(), (X,), backend=lacking("cosine", backend=FUSED))
    folders = report.write_reproducer(tmp_path)
    assert folders == [tmp_path, tmp_path / "fault_2"]
    for folder, ops in zip(folders, ({"tanh", "multiply"}, {"cosine"})):
        text = (folder / "op.mlir").read_text()
        assert set(re.findall(r"stablehlo\.(\w+)", text)) == ops
        inputs = [np.load(path) for path in sorted(folder.glob("input_*.npy"))]
        np.testing.assert_allclose(backends.run(text, inputs)[0], np.load(folder / "expected.npy"), rtol=1e-5)
        # JAX lacks the check dialect, so the one line of it is read here, and the rest is run.
        contained = (folder / "check.mlir").read_text()
        line = re.search(r"check.expect_almost_eq_const %result0, (.*) : (\S+) {tolerance = (\S+) : f64}", contained)
        ending = f"%want = stablehlo.constant {line[1]} : {line[2]}\nreturn %result0, %want : {line[2]}, {line[2]}\n}}"
        runnable = contained[: line.start()].replace("@main()", f"@main() -> ({line[2]}, {line[2]})") + ending
        np.testing.assert_allclose(*backends.run(runnable, []), rtol=0, atol=float(line[3]))
        assert 0 < float(line[3]) < 1e-4
    assert fxhlo.check(Blocks(), (X,), backend=FUSED).write_reproducer(tmp_path) == [tmp_path]
    assert not (tmp_path / "fault_2").exists()


def test_subnormal_doubles_are_named():
    report = fxhlo.check(lambda x: x.exp().log(), (torch.tensor([-720.0], dtype=torch.float64),), device="cpu")
    assert not report.ok and "subnormal numbers" in str(report)


def test_an_ill_conditioned_row_excuses_no_other():
    x = torch.cat([torch.randn(7, 768), torch.full((1, 768), 1000.1)])
    assert fxhlo.check(nn.LayerNorm(768), (x,)).ok
    report = fxhlo.check(nn.LayerNorm(768), (x,), backend=edited("stablehlo.rsqrt ", "stablehlo.sqrt "))
    assert [fault.ops for fault in report.faults] == ["aten.layer_norm.default"]


def edited(old, new):
    def backend(module, arrays):
        text = serializing.text(serializing.from_portable(module))
        return backends.run(text.replace(old, new), arrays)

    return backend


@pytest.mark.parametrize("fault", ["output", "random_state"])
def test_random_numbers_hide_no_fault_of_the_whole_module(fault):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1), nn.Linear(16, 4)), torch.randn(8, 16)

    def backend(module, arrays):
        output, *others = backends.run(module, arrays)
        if 'fxhlo.name = "output",' not in serializing.text(serializing.from_portable(module)):
            return [output, *others]
        return [output * 1.01, *others] if fault == "output" else [output, arrays[-2]]

    assert fxhlo.check(model, (x,), backend="interpreter").ok
    (found,) = fxhlo.check(model, (x,), backend=backend).faults
    assert found.message.startswith(fault)


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(8, 16).bfloat16())

    def forward(self, x):
        self.mean.lerp_(x, 0.01)
        return x.tanh()


def test_a_dropped_update_below_one_rounding_is_listed_beside_another_fault(tmp_path):
    x, dropping = torch.rand(8, 16).bfloat16(), DroppedUpdate("mean")

    def backend(module, arrays):
        text = serializing.text(serializing.from_portable(module)).replace("stablehlo.tanh ", "stablehlo.sine ")
        return dropping(serializing.portable(modules.parse(text)), arrays)

    assert [fault.together for fault in fxhlo.check(Average(), (x,), backend=backend).faults] == [1, 0]
    fxhlo.export(Average(), (x,)).save(tmp_path, (x,))
    saved = archive.read(tmp_path)
    (lowered,), sample = saved.modules, saved.sample
    rows = sample_verdict.judge(Runtime(lowered, backends.find(dropping)), sample)[1]
    assert [row.label for row in rows if not row.ok] == ["mean (state)"]


def test_each_fault_of_several_calls_is_listed_once():
    wrong_sine = edited("stablehlo.sine ", "stablehlo.cosine ")

    def backend(module, arrays):
        text = serializing.text(serializing.from_portable(module))
        text = text.replace("stablehlo.tanh ", "stablehlo.logistic ") if "<9xf32>" in text else text
        return wrong_sine(serializing.portable(modules.parse(text)), arrays)

    calls = dict(dynamic_shapes=[{0: "n"}], more_inputs=[((torch.randn(9),), None)])
    report = fxhlo.check(lambda x: (x.sin(), x.tanh()), (torch.randn(4),), backend=backend, **calls)
    assert [fault.ops for fault in report.faults] == ["aten.sin.default", "aten.tanh.default"]


def test_two_reasons_to_refuse_one_op_are_two_faults():
    def backend(module, arrays):
        text = serializing.text(serializing.from_portable(module))
        for mark, reason in {"rhs_dilate = [2": "no dilation", "stride = [2": "no stride"}.items():
            if mark in text:
                raise NotImplementedError(reason)
        return backends.run(module, arrays)

    model = nn.Sequential(nn.Conv1d(2, 2, 3, dilation=2), nn.Conv1d(2, 2, 3, stride=2))
    faults = fxhlo.check(model, (torch.randn(1, 2, 16),), backend=backend).faults
    assert [fault.message.split()[-1] for fault in faults] == ["dilation", "stride"]


def test_a_back_end_that_gives_only_its_first_result_is_searched():
    wrong_sine = edited("stablehlo.sine ", "stablehlo.tanh ")
    report = fxhlo.check(lambda x: x.sin().cos(), (torch.randn(8),), backend=lambda *call: wrong_sine(*call)[:1])
    assert [fault.ops for fault in report.faults] == ["aten.sin.default"]


def test_a_count_that_rounding_decides_is_no_fault():
    assert fxhlo.check(lambda x: (x.sin() ** 2 + x.cos() ** 2).unique(), (torch.randn(8, 16),)).ok
