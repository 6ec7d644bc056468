"""A wrong op is pinned to its node and line, and rounding is not."""

from unittest import mock

import pytest
import torch
from torch._higher_order_ops import scan, while_loop

import fxhlo
from faults import FAULTS, WRONG_SIN, Gate, ResNet, Transformer, aten, source_of
from fxhlo.backends.pjrt import Pjrt
from fxhlo.checking import finder
from young_compilers import Counting

MODELS = {
    "transformer": lambda: (Transformer(), torch.randint(50, (2, 6)), "layers.7.gate"),
    "resnet": lambda: (ResNet().eval(), torch.randn(1, 3, 24, 24), "layers.5.gate"),
    "gate": lambda: (torch.nn.Sequential(torch.nn.Linear(5, 5), Gate(4)), torch.randn(2, 4, 5), "1"),
}
SLOW = [pytest.mark.slow]
QUICK = {("transformer", "epsilon", "decompositions"), ("resnet", "slice", "rules")}
PLANTED = [
    pytest.param(model, fault, way, marks=[] if model == "gate" or (model, fault, way) in QUICK else SLOW)
    for model in MODELS
    for fault in FAULTS
    for way in ("rules", "decompositions")
]


@pytest.mark.parametrize(("name", "fault", "way"), PLANTED)
def test_a_planted_fault_is_pinned(name, fault, way):
    model, x, path = MODELS[name]()
    op, text, rule, decomposition = FAULTS[fault]
    report = fxhlo.check(model, (x,), **{way: {op: rule if way == "rules" else decomposition}})
    culprit = report.first_divergence
    assert not report.ok
    assert (culprit.op, culprit.source) == (str(op), source_of(Gate.forward, text))
    assert culprit.module == path + ".norm" * (fault == "epsilon")
    assert [node.node for node in report.nodes if node.at_fault] == [culprit.node]
    assert ("NaN" in culprit.difference.mismatch) == (fault == "nan")


def test_own_error_is_told_from_inherited_error():
    x = torch.tensor([[0.5, 1.0], [3.0, 2.0]])
    report = fxhlo.check(lambda x: torch.sin(x).exp(), (x,), decompositions={aten.sin: lambda x: x})
    sine, exponential = report.nodes
    worst = sine.difference
    assert (worst.index, worst.actual, worst.expected) == ((1, 0), 3.0, pytest.approx(0.14112))
    assert (sine.inherited_error, sine.inputs, sine.results) == (0, ("float32[2, 2]",), ("float32[2, 2]",))
    assert exponential.own_error < 1e-6 and exponential.inherited_error == sine.own_error > 1
    assert exponential.total_error > 1 and not exponential.at_fault


def test_bfloat16_rounding_is_not_blamed_but_a_fault_that_it_would_hide_is():
    class Rippled(Transformer):
        def forward(self, ids):
            logits = super().forward(ids)
            return logits + torch.erf(logits) / 100

    model, ids = Rippled(layers=2, gated=None).bfloat16(), torch.randint(50, (2, 6))
    rounds_twice = {aten.linear: lambda x, weight, bias: x @ weight.T + bias}
    healthy = fxhlo.check(model, (ids,), decompositions=rounds_twice)
    assert healthy.ok and healthy.outputs[0].error > torch.finfo(torch.bfloat16).eps
    faulty = fxhlo.check(model, (ids,), decompositions=rounds_twice | {aten.erf: torch.tanh})
    assert faulty.outputs[0].ok and not faulty.ok
    assert faulty.first_divergence.op == "aten.erf.default"


def test_terms_that_cancel_raise_no_alarm():
    def model(x):
        centred = x - x.mean()
        return centred.sum(), centred @ torch.ones(len(x))

    for seed in range(3):
        torch.manual_seed(seed)
        assert fxhlo.check(model, (torch.randn(999) + 3,), every_node=True)


def test_a_jump_does_not_excuse_a_wrong_op():
    report = fxhlo.check(lambda x: x.floor(), (torch.arange(1.0, 9),), decompositions={aten.floor: lambda x: x - 1})
    assert report.first_divergence.op == "aten.floor.default"


def test_a_near_tie_passes_and_is_named():
    def model(x):
        return (x * 3).argmax()

    one_step_high = {aten.mul.Tensor: lambda x, n: torch.nextafter(x * n, torch.arange(2.0) * 10)}
    report = fxhlo.check(model, (torch.ones(2),), decompositions=one_step_high)
    assert report.ok and report.outputs[0].error == 1
    assert f"fell the other way at argmax ({source_of(model, 'argmax')})" in str(report)


def test_equal_elements_may_come_in_any_order_but_others_may_not():
    def from_the_end(x, k):
        values, positions = x.flip(0).sort(descending=True, stable=True)
        return values[:k], len(x) - 1 - positions[:k]

    x = torch.tensor([1.0, 5, 5, 5, 5, 0])
    assert fxhlo.check(lambda x: x.topk(3), (x,), decompositions={aten.topk: from_the_end}, every_node=True)
    off_by_one = {aten.topk: lambda x, k: (from_the_end(x, k)[0], from_the_end(x, k)[1] + 1)}
    assert fxhlo.check(lambda x: x.topk(3), (x,), decompositions=off_by_one).first_divergence.op == "aten.topk.default"


def test_a_note_names_the_tie_that_its_own_output_follows_from():
    def model(x):
        return (x * 3).argmax(), (x * 3).flip(0).argmax()

    def one_step_high(x, n):
        return torch.nextafter(x * n, torch.tensor([0.0, 10, 0]))

    first, second = fxhlo.check(model, (torch.ones(3),), decompositions={aten.mul.Tensor: one_step_high}).notes
    assert " at argmax (" in first and " at argmax_1 (" in second


@pytest.mark.parametrize(
    ("name", "op", "vectors"),
    [("eigh", aten.linalg_eigh, 1), ("svd", aten.linalg_svd, 0), pytest.param("eig", aten.linalg_eig, 1, marks=SLOW)],
)
def test_a_factorisation_may_choose_its_signs_but_not_its_vectors(name, op, vectors):
    factorise = getattr(torch.linalg, name)

    def check(change):
        return fxhlo.check(
            lambda a: factorise(a), (torch.randn(3, 3),), decompositions={op: lambda a: change(*factorise(a))}
        )

    negated = check(lambda *results: [-x if x.dim() == 2 else x for x in results])
    assert negated.ok and f"fell the other way at linalg_{name}" in str(negated)
    misplaced = check(lambda *results: [x.flip(1) if index == vectors else x for index, x in enumerate(results)])
    assert misplaced.first_divergence.op == f"{op}.default"


def test_where_eager_is_wrong_float64_decides():
    @torch.library.custom_op("finder::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * (2 if x.dtype == torch.float64 else 0.01)

    double.register_fake(torch.empty_like)
    op, x = torch.ops.finder.double.default, torch.randn(20)
    report = fxhlo.check(lambda x: op(x), (x,), decompositions={op: lambda x: x + x})
    assert report.ok and "Eager PyTorch itself is off, first at double" in str(report)
    assert not fxhlo.check(lambda x: op(x), (x,), decompositions={op: lambda x: x * 30})


@pytest.mark.parametrize("wrong", [lambda x: x.cos_(), lambda x: x.sin_().mul_(2)])
def test_a_wrong_decomposition_of_an_in_place_op(wrong):
    def model(x):
        y = x.sin()
        y[1:].sin_()
        return y

    report = fxhlo.check(model, (torch.randn(4),), decompositions={aten.sin_: wrong})
    assert [(node.op, node.code) for node in report.nodes if node.at_fault] == [("aten.sin_.default", "y[1:].sin_()")]


def test_a_wrong_norm_in_training_mode_fails():
    def wrong(x, weight, bias, mean, variance, training, momentum, eps, cudnn):
        return aten.batch_norm(x, weight, bias, mean, variance, training, momentum, 0.01, cudnn)

    report = fxhlo.check(torch.nn.BatchNorm1d(3), (torch.randn(4, 3),), decompositions={aten.batch_norm: wrong})
    assert not report.ok and "a norm that updates its statistics" in str(report)


def test_a_fault_in_the_dynamic_lowering_only_is_found_at_the_size_that_shows_it():
    def mean(x, axes):
        size = x.shape[0]
        return x.sum(axes) / (4 if isinstance(size, torch.SymInt) else size)

    report = fxhlo.check(
        lambda x: x.flatten().exp().mean(0),
        (torch.randn(2, 2),),
        dynamic_shapes=({0: "batch"},),
        more_inputs=[((torch.randn(5, 2),), {})],
        decompositions={aten.mean.dim: mean},
    )
    assert [output.ok for output in report.outputs] == [True, False]
    assert (report.first_divergence.op, report.first_divergence.inputs) == ("aten.mean.dim", ("float32[10]",))
    assert "First node at fault in call 2" in str(report)


def test_sizes_and_numbers_from_data():
    def model(x, count):
        kept = x[x > 0]
        return torch.sin(torch.cat([kept, kept * count.item()])), kept.shape[0]

    args = torch.randn(9), torch.tensor(3)
    assert fxhlo.check(model, args, every_node=True).notes == ()
    assert fxhlo.check(model, args, **WRONG_SIN).first_divergence.op == "aten.sin.default"


@pytest.mark.parametrize("dynamic_shapes", [None, ({0: "n"}, None)])
@pytest.mark.parametrize("rows", [4, 1])
def test_a_slice_whose_bounds_come_from_data(rows, dynamic_shapes):
    def cropped(x, size):
        return x[: int(size[0]), : int(size[1] / 2)].sin(), torch.slice_copy(x, 1, int(size[0]))

    args = torch.randn(4, 5), torch.tensor([rows, 6])
    assert fxhlo.check(cropped, args, dynamic_shapes=dynamic_shapes, every_node=True).ok
    report = fxhlo.check(cropped, args, dynamic_shapes=dynamic_shapes, **WRONG_SIN)
    assert [fault.ops for fault in report.faults] == ["aten.sin.default"]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("sized", [lambda x, n: x[:n], lambda x, n: torch.ones(n, 3) * x[0]], ids=["slice", "ones"])
def test_a_size_that_is_read_from_data_inside_a_branch(sized, sign):
    def model(x, count):
        return sized(x, count.item()).sum(0).sin() if x.sum() > 0 else x[0].sin()

    args = sign * torch.rand(4, 3), torch.tensor(2)
    report = fxhlo.check(model, args, every_node=True)
    assert report.ok and report.is_complete
    assert fxhlo.check(model, args, **WRONG_SIN).first_divergence.op == "aten.sin.default"


def test_a_fault_that_shows_only_in_later_state():
    class Clock(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("phase", torch.zeros(2, 3))

        def forward(self, x):
            self.phase[1] = torch.sin(self.phase[0])
            self.phase[0] += x
            return x * 2

    x = torch.rand(3) + 1
    report = fxhlo.check(Clock(), (x,), more_inputs=[((x,), {})], decompositions={aten.sin: torch.tanh})
    assert [(output.name, output.call) for output in report.outputs if not output.ok] == [("phase", 1)]
    assert report.first_divergence.source == source_of(Clock.forward, "torch.sin")


class Branch(torch.nn.Module):
    def forward(self, x):
        def taken(x):
            return torch.sin(x) + 1

        return torch.cond(x.sum() > 0, taken, lambda x: x * 2, (x,))


class Loop(torch.nn.Module):
    def forward(self, x):
        def step(count, x):
            return count + 1, torch.sin(x) + 1

        return while_loop(lambda count, x: count < 5, step, (torch.tensor(0), x))[1]


class Scan(torch.nn.Module):
    def forward(self, x):
        def step(total, row):
            return torch.sin(total + row), total * 2

        return scan(step, torch.zeros(3), x)


@pytest.mark.parametrize("model", [Branch, Loop, Scan])
def test_a_fault_inside_control_flow(model):
    report = fxhlo.check(model(), (torch.rand(4, 3),), dynamic_shapes=({0: "rows"},), **WRONG_SIN)
    culprit = report.first_divergence
    assert (culprit.op, culprit.source) == ("aten.sin.default", source_of(model.forward, "torch.sin"))
    assert culprit.inside == tuple(node.node for node in report.nodes if node.at_fault)
    assert report.notes == ()


def test_the_line_and_module_are_found_inside_helpers_and_branches():
    def wave(x):
        return torch.sin(x)

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 3)

        def forward(self, x):
            return torch.cond(x.sum() > -9, lambda x: self.linear(x).exp(), lambda x: x * 2, (wave(x),))

    model, x = torch.nn.Sequential(Block()), torch.rand(3)
    assert fxhlo.check(model, (x,), **WRONG_SIN).first_divergence.source == source_of(wave, "torch.sin")
    for op, wrong, path in [(aten.exp, torch.tanh, "0"), (aten.linear, lambda x, w, b: x @ w + b, "0.linear")]:
        assert fxhlo.check(model, (x,), decompositions={op: wrong}).first_divergence.module == path
    assert not model._forward_pre_hooks


def test_a_thousand_nodes_take_a_handful_of_compilations():
    def model(x):
        for _ in range(500):
            x = x.t().detach()
        return torch.sin(x)

    backend = Counting()
    report = fxhlo.check(model, (torch.randn(2, 2),), backend=backend, **WRONG_SIN)
    assert (len(report.nodes), report.first_divergence.node) == (1001, "sin")
    assert len(backend.modules) <= 7


def test_results_are_held_a_segment_at_a_time(monkeypatch):
    def model(x):
        for _ in range(5):
            x = torch.sin(x) * 2
        return x

    x, backend = torch.randn(256), Counting()
    whole = fxhlo.check(model, (x,), **WRONG_SIN)
    monkeypatch.setattr(finder, "SEGMENT_BYTES", 3 * x.nbytes)
    pieces = fxhlo.check(model, (x,), backend=backend, **WRONG_SIN)
    assert max(backend.result_bytes) == finder.SEGMENT_BYTES
    assert [node.total_error for node in pieces.nodes] == pytest.approx([node.total_error for node in whole.nodes])


def test_composites_and_targets_are_searched_too():
    class Marked(Gate):
        def forward(self, x):
            region = fxhlo.StableHLOCompositeBuilder("test.gate")
            return region.mark_outputs(super().forward(region.mark_inputs(x))).expand(2, *x.shape).argmax(-1)

    for options in ({"composites": [torch.nn.GroupNorm, aten.sin]}, {"target": "tiled"}, {"target": "narrow"}):
        report = fxhlo.check(Marked(4), (torch.randn(2, 4, 5),), **options, **WRONG_SIN)
        assert [node.op for node in report.nodes if node.at_fault] == ["aten.sin.default"], report


def test_unsorted_topk_may_come_in_any_order():
    def mixed(x):
        values, positions = x.topk(6, sorted=False)
        return (values * positions).sum(-1)

    x = torch.rand(4, 9)
    assert not x.topk(6, sorted=False).indices.equal(x.topk(6).indices)
    assert fxhlo.check(mixed, (x,), every_node=True)
    smallest = {aten.topk: lambda x, k, *_: tuple(each[:, :k] for each in x.sort())}
    assert not fxhlo.check(mixed, (x,), decompositions=smallest, every_node=True)


def test_equal_layers_are_compiled_once_and_each_is_examined(monkeypatch):
    monkeypatch.setattr(finder, "_SEGMENT_NODES", 20)
    monkeypatch.setattr(finder, "_LAYER_NODES", 2)
    layers = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(12)]
    with mock.patch.object(Pjrt, "compile", autospec=True, side_effect=Pjrt.compile) as compiled:
        report = fxhlo.check(torch.nn.Sequential(*layers), (torch.randn(2, 4),), every_node=True)
    assert report.ok and len(report.nodes) == 24
    assert compiled.call_count <= 5
