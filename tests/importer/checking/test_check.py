"""The verdict, and what a check leaves behind."""

import copy
import math

import numpy as np
import pytest
import torch

import fxhlo
from faults import WRONG_SIN, aten
from fxhlo import backends
from fxhlo.backends import pjrt
from fxhlo.checking.compare import compare


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total = self.total + x.sum(0)
        x.mul_(2)
        return {"y": torch.sin(self.norm(x)) + self.total, "nothing": None}


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("options", [{}, WRONG_SIN])
def test_state_and_inputs_are_compared_and_left_alone(exported, options):
    model, x = Stateful(), torch.randn(4, 3)
    subject = torch.export.export(model, (x,)) if exported else model
    state, total, given, generator = copy.deepcopy(model.state_dict()), model.total, x.clone(), torch.get_rng_state()
    report = fxhlo.check(subject, (x,), more_inputs=[((x + 1,), None)], **options)
    assert report.ok == (not options), report
    assert {output.name: output.role for output in report.outputs if output.call == 1} == {
        "output.y": "output",
        "output.nothing": "output",
        "total": "state",
        **dict.fromkeys(["norm.running_mean", "norm.running_var", "norm.num_batches_tracked"], "state"),
        "x": "input",
    }
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), (state, given, generator), rtol=0, atol=0
    )
    assert model.total is total


def test_a_branch_that_export_does_not_take_is_named_and_python_state_is_restored():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (self.calls if torch.compiler.is_compiling() else 1)

    model, x = Counter(), torch.ones(2)
    report = fxhlo.check(model, (x,), more_inputs=[((x,), {})])
    assert [output.ok for output in report.outputs] == [True, True, False, True]
    assert (report.first_divergence, model.calls) == (None, 0)
    assert "the captured graph differs from the model" in str(report)


def test_a_fault_that_no_node_shows_still_fails():
    def bad_at_two_results(module, arrays):
        results = backends.run(module, arrays)
        return results[::-1] if len(results) == 2 and b"output.other" in module else results

    report = fxhlo.check(lambda x: {"one": x.exp() * x, "other": -x}, (torch.randn(5),), backend=bad_at_two_results)
    assert not report.ok and report.first_divergence is None
    assert "only the whole module is not" in str(report)


@pytest.mark.parametrize(
    ("spoil", "mismatch"),
    [
        (lambda array: array[:1], "got float32[1], expected float32[3]"),
        (lambda array: array.astype(np.float64), "got float64[3], expected float32[3]"),
        (lambda array: np.where(array > 2, np.nan, array), "NaN or infinity on one side only, in 1 of 3 elements"),
    ],
)
def test_shape_dtype_and_nan_mismatches_fail(spoil, mismatch):
    def backend(module, arrays):
        return [spoil(result) for result in backends.run(module, arrays)]

    report = fxhlo.check(lambda x: x + 1, (torch.arange(3.0),), backend=backend)
    assert not report.ok
    assert report.outputs[0].difference.mismatch == report.first_divergence.difference.mismatch == mismatch


def test_the_measure_of_error():
    def error(actual, expected):
        return compare(torch.tensor(actual), torch.tensor(expected)).error

    assert error([math.nan, math.inf, -math.inf, 0.0], [math.nan, math.inf, -math.inf, -0.0]) == 0
    assert error([math.inf], [-math.inf]) == error([1.0], [math.nan]) == math.inf
    assert error([1e-20, 3e-20], [1e-20, 1e-20]) == pytest.approx(1)  # small values are not all equal
    assert error([1e8, 1.0, 2.0], [1e8, 1.0, 1.0]) == 0.5  # nor does one large value hide the others
    assert error([-3e38, -3e38, 2.0], [-3e38, -3e38, 1.0]) == 0.5  # nor does a mask
    assert error([1e-3, 0.0], [0.0, 0.0]) > 1
    assert error([0.0] * 10**5 + [math.inf, 3.0], [0.0] * 10**5 + [math.inf, 1.0]) == 1  # beyond the first chunk
    assert error([2**62 + 1, 0], [2**62, 0]) == 0.5


class Noisy(torch.nn.Module):
    def forward(self, x):
        return torch.sin(torch.nn.functional.dropout(x, 0.5)), x.exp(), x[torch.rand(x.shape) > 0.5]


def test_random_outputs_are_stated_and_the_rest_is_compared():
    report = fxhlo.check(Noisy(), (torch.randn(40),))
    assert report.ok
    assert [output.allowed is None for output in report.outputs] == [True, False, True]
    assert "Only shape, dtype and NaN could be compared for output.0, output.2." in str(report)
    assert fxhlo.check(Noisy(), (torch.randn(40),), **WRONG_SIN).first_divergence.op == "aten.sin.default"


def test_state_stays_random_in_later_calls():
    class Walk(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("position", torch.zeros(3))

        def forward(self, x):
            before = self.position + x
            self.position += torch.rand(3)
            return before

    report = fxhlo.check(Walk(), (torch.ones(3),), more_inputs=[((torch.ones(3),), {})])
    assert report.ok and [output.allowed is None for output in report.outputs] == [False, True, True, True]


@pytest.mark.parametrize("backend", ["interpreter", "iree"])
def test_other_back_ends_run_dynamic_modules_and_the_finder(backend):
    if backend == "iree":
        pytest.importorskip("iree.compiler")
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()), torch.randn(4, 3)
    assert fxhlo.check(model, (x,), dynamic_shapes=({0: "batch"},), backend=backend)
    report = fxhlo.check(model, (x,), backend=backend, decompositions={aten.tanh: torch.sigmoid})
    assert (report.backend, report.first_divergence.module) == (backend, "1")


def test_a_second_check_compiles_nothing_if_there_is_a_cache(tmp_path, monkeypatch):
    def culprit():
        return fxhlo.check(lambda x: x.sin(), (torch.ones(3),), cache=tmp_path, **WRONG_SIN).first_divergence.op

    assert culprit() == "aten.sin.default"
    monkeypatch.setattr(pjrt.Pjrt, "_compile", lambda *_: pytest.fail("it compiled again"))
    assert culprit() == "aten.sin.default"


def test_wrong_calls():
    x = torch.ones(2)
    with pytest.raises(TypeError, match=r"\(args, kwargs\) pairs"):
        fxhlo.check(lambda x: -x, (x,), more_inputs=[(x,)])
    with pytest.raises(fxhlo.InputError, match="expected float32"):
        fxhlo.check(lambda x: -x, (x,), more_inputs=[((x.long(),), {})])
    with pytest.raises(fxhlo.Error, match="eager PyTorch fails on call 1: IndexError"):
        fxhlo.check(lambda x, index: x[index], (x, torch.tensor([5])))
    with pytest.raises(fxhlo.Error, match="gave 0 results, but the module has 1"):
        fxhlo.check(lambda x: -x, (x,), backend=lambda module, arrays: [])


def test_assert_matches():
    assert fxhlo.testing.assert_matches(lambda x: x.sin(), (torch.randn(3),)).ok
    with pytest.raises(AssertionError, match=r"(?s)FAIL.*First node at fault.*aten.sin.default"):
        fxhlo.testing.assert_matches(lambda x: x.sin(), (torch.randn(3),), **WRONG_SIN)


def test_an_input_with_the_name_of_a_buffer_is_told_from_it():
    class Shadowed(Stateful):
        def forward(self, total):
            return total.sin() + self.total.add_(1).sum()

    report = fxhlo.check(Shadowed(), (torch.ones(2),), decompositions={aten.sin: torch.cos})
    assert report.first_divergence.op == "aten.sin.default"


def test_a_back_end_asks_for_static_shapes():
    program = fxhlo.export(lambda x: x + 1, (torch.ones(2),), dynamic_shapes=[{0: "n"}])
    with pytest.raises(fxhlo.Error, match="specialize"):
        backends.run(program.bytecode(), program.arguments(torch.ones(2)), "cpu")


@pytest.mark.parametrize("length", [3, 5])
def test_a_table_that_eager_makes_longer(length):
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Buffer(torch.arange(4.0).sin(), persistent=False)

        def forward(self, x):
            if len(x) > len(self.table):
                self.table = torch.arange(x.shape[0]).sin()
            return x + self.table[: x.shape[0]]

    more = [((torch.rand(size),), {}) for size in (7, 2)]
    report = fxhlo.check(Table(), (torch.rand(length),), dynamic_shapes=[{0: "n"}], more_inputs=more)
    assert report.ok, report


@pytest.mark.parametrize("size", [3, 300])
def test_a_weight_that_eager_converts_in_its_first_call(size):
    class Weighted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.alpha = torch.rand(size, dtype=torch.float64)

        def forward(self, x):
            self.alpha = self.alpha.type_as(x)
            return x * self.alpha

    report = fxhlo.check(model := Weighted(), (torch.rand(size),), more_inputs=[((torch.rand(size),), {})])
    assert report.ok and model.alpha.dtype == torch.float64, report


def test_a_sum_of_subnormal_terms_is_not_put_down_to_reduced_precision():
    x, weight = torch.full((64, 512), 1e-36), torch.rand(512, 256) / 50
    report = fxhlo.check(torch.matmul, (x, weight), device="cpu")
    assert "subnormal" in str(report) and "Reduced precision" not in str(report)


def test_a_parameter_that_the_path_of_a_call_leaves_out():
    class Either(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (torch.nn.Parameter(torch.randn(3)) for _ in range(2))

        def forward(self, x):
            return x * self.a if x.sum() > 0 else x + self.b

    report = fxhlo.check(Either(), (x := torch.rand(3),), more_inputs=[((-x,), {})], gradients=True)
    assert report.ok, report
    assert sorted(each.name for each in report.outputs).count("output.gradient.b") == 2


@pytest.mark.parametrize("as_given", [torch.tensor, list])
def test_the_scores_that_ctc_keeps_for_short_rows(as_given):
    def loss(x, targets):
        return torch.nn.functional.ctc_loss(x.log_softmax(2), targets, as_given([6, 3]), as_given([2, 1]))

    report = fxhlo.check(loss, (torch.randn(6, 2, 5), torch.randint(1, 5, (2, 3))), gradients=True, every_node=True)
    assert report.ok, report


def test_data_that_an_exported_program_was_not_traced_for_is_no_fault_of_the_back_end():
    class Places(torch.nn.Module):
        def forward(self, x):
            return x.nonzero().squeeze() * 2

    exported = torch.export.export(Places(), (torch.ones(3),))
    with pytest.raises(fxhlo.InputError, match="squeeze would drop this axis"):
        fxhlo.check(exported, (torch.tensor([0.0, 1, 0]),))


def test_a_dict_whose_keys_come_in_another_order():
    a, b = torch.randn(2, 3)
    more = [((dict(b=b, a=a),), {})]
    assert fxhlo.check(lambda parts: torch.cat([*parts.values()]), (dict(a=a, b=b),), more_inputs=more).ok


@pytest.mark.parametrize("first", [1.0, -9.0, torch.nan, torch.inf])
def test_truths_and_floats_from_data_as_operands(first):
    def model(x):
        total = x.sum().item()
        return x + (x[0] > 0).item(), x.nan_to_num() if total != total else x * 2 if total > 0 else x * total

    report = fxhlo.check(model, (torch.tensor([first, 2.0]),), every_node=True)
    assert report.ok and report.is_complete, report
