"""Where bounds come from, and what a caller and a consumer see of them."""

import numpy as np
import pytest
import sympy
import torch
from torch import nn
from torch.export import Dim

import fxhlo
from fxhlo import hlo
from fxhlo.transforms.bounding.spans import Span, span_of
from fxhlo_maps.hlo import sizes
from support import assert_same, with_hostile_padding

N, M = sympy.symbols("n m", integer=True)


def centred(x):
    return x - x.mean(0)


@pytest.fixture(scope="module")
def dynamic():
    return fxhlo.export(centred, (torch.randn(3, 2),), dynamic_shapes=({0: "n"},))


@pytest.mark.parametrize(
    "size",
    [
        N - 2 * sizes.floor_divide(N, 2),
        N + sizes.modulo(-N, 7),
        sizes.floor_divide(N * M + 3, M + 1) - sizes.minimum(N, M),
        (N - 4) ** 2 - M,
        sizes.modulo(N, M + 1),
    ],
    ids=str,
)
def test_the_span_of_a_size_is_exact_or_else_wider(size):
    values = [sizes.substituted(size, {N: n, M: m}) for n in range(2, 20) for m in range(6)]
    assert span_of(size, {N: Span(2, 19), M: Span(0, 5)}) == (min(values), max(values))
    coarse = span_of(size, {N: Span(2, 10**7), M: Span(0, 10**5)})
    assert coarse.low <= min(values) and sizes.substituted(size, {N: 10**7 - 1, M: 3}) <= coarse.high


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "iree"])
def test_a_consumer(dynamic, backend):
    if backend == "iree":
        pytest.importorskip("iree.compiler")
    program, x = dynamic.bounded(n=5), torch.randn(3, 2)
    assert list(map(str, program.signature.arguments)) == ["x: float32[n, 2] in [5, 2] (input)", "n: int64[] (size)"]
    padded, size = program.arguments(x)
    padded[3:] = np.nan
    (result,) = fxhlo.backends.run(program.bytecode(), [padded, size], backend)
    assert (result.shape, size) == ((5, 2), 3)
    assert_same(torch.tensor(result[:3]), centred(x))


def test_a_list_of_bounds_is_saved_and_a_call_takes_the_smallest(dynamic, tmp_path):
    dynamic.bounded(n=[8, 2, 4]).save(tmp_path, (torch.ones(3, 2),))
    program = fxhlo.load(tmp_path).with_weights({})
    assert [variant.signature.bounds for variant in program.variants] == [{"n": 2}, {"n": 4}, {"n": 8}]
    for size, bound in [(1, 2), (2, 2), (3, 4), (8, 8)]:
        x = torch.randn(size, 2)
        assert program.arguments(x)[0].shape == (bound, 2)
        assert_same(program(x), centred(x))
        assert program(x).is_contiguous()
    with pytest.raises(fxhlo.InputError, match=r"n = 9 \(axis 0 of x\), but its bound is 8"):
        program(torch.randn(9, 2))


def test_a_loaded_program_gives_the_same_module(dynamic, tmp_path):
    dynamic.save(tmp_path)
    assert fxhlo.load(tmp_path).bounded(n=5).text() == dynamic.bounded(n=5).text()


def test_bounds_come_from_the_ranges():
    n = Dim("n", min=2, max=6)
    program = fxhlo.export(
        lambda x, y: x.sum() * y, (torch.ones(3), torch.ones(7)), dynamic_shapes=({0: n}, {0: 2 * n + 1})
    )
    assert [slot.padded_shape for slot in program.bounded().signature.arguments] == [(6,), (13,), None]
    with pytest.raises(fxhlo.InputError, match="n: its bound must be at least 2"):
        program.bounded(n=1)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({}, "no bound is known for n"),
        ({"m": 3}, "no size named m; it has n"),
        ({"n": 2.0}, "n: expected an int or a list"),
        ({"n": []}, "n: expected an int or a list"),
        ({"n": 0}, "at least 1"),
        ({"n": 2**40}, "the most is 2147483647"),
        ({"n": range(1, 100)}, "99 modules, and the most is 64"),
    ],
)
def test_bad_bounds(dynamic, bounds, message):
    with pytest.raises(fxhlo.InputError, match=message):
        dynamic.bounded(**bounds)


def test_what_a_bounded_program_cannot_do(dynamic, tmp_path):
    program = dynamic.bounded(n=4)
    for attempt in (
        program.bounded,
        program.specialize,
        program.to_jax,
        lambda: program.save(tmp_path, format="torch-xla"),
    ):
        with pytest.raises(fxhlo.Error, match="bounded"):
            attempt()


def test_an_op_with_no_padded_form_is_refused_with_its_line():
    rules = {torch.ops.aten.sin: lambda x: hlo.custom_call("vendor.sine", [x], [x.type])[0]}
    program = fxhlo.export(lambda x: x.sin(), (torch.ones(3),), dynamic_shapes=({0: "n"},), rules=rules)
    with pytest.raises(fxhlo.UnsupportedError, match=r"vendor\.sine has no padded form.*test_bounds\.py:\d+"):
        program.bounded(n=4)


def experts(x):
    choice, result = x.argmax(1), torch.zeros_like(x)
    for expert in range(3):
        (rows,) = torch.where(choice == expert)
        result.index_add_(0, rows, x[rows].softmax(0) * expert)
    return result


def sorted_into_groups(x):
    choice = x.argmax(1)
    groups = x[choice.argsort(stable=True)].split(torch.bincount(choice, minlength=3).tolist()[:3])
    return torch.cat([group - group.sum() for group in groups])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[x > 0].sort().values, x[x > 0].mean(), (x > 1).nonzero()),
        lambda x: x.round().unique(return_inverse=True, return_counts=True),
        lambda x: (x[: (x[:, 0] > 0).sum()].flip(0), x.argmax(1).bincount()),
        experts,
        sorted_into_groups,
    ],
)
def test_the_data_gives_the_bound_and_the_module_runs_once(function):
    program = fxhlo.export(function, (torch.randn(8, 3),), dynamic_shapes=({0: "n"},)).bounded(n=9)
    assert [slot.name for slot in program.signature.arguments] == ["x", "n"] and "?" not in program.text()
    for size in (9, 5, 7):
        assert_same(with_hostile_padding(program)(x := torch.randn(size, 3)), function(x))
    assert len(program._runtime.executables) == 1


def test_a_size_that_the_data_does_not_bound_needs_a_name():
    program = fxhlo.export(lambda n: torch.ones(2).repeat_interleave(n), (torch.tensor([1, 2]),))
    with pytest.raises(fxhlo.InputError, match="no bound is known for count0"):
        program.bounded()
    assert program.bounded(count0=8)(torch.tensor([3, 4])).tolist() == [1] * 7


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x[x > 0].sum()
        return x[x > 0]


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_count_above_its_bound_changes_no_state(backend):
    program = fxhlo.export(Tally(), (torch.randn(6),), backend=backend)
    names = map(str, program.signature.measured.values())
    program = program.bounded(**dict.fromkeys(names, (2, 4)))
    assert program(torch.tensor([1.0, 2, 3, 0, 0, 0])).tolist() == [1, 2, 3]
    with pytest.raises(fxhlo.InputError, match=r"count0 = 6 \(measured from the data\), but its bound is 4"):
        program(torch.ones(6))
    assert program.weights["total"] == 6


def test_check_judges_the_bounded_module():
    def blind_to_padding(module, arrays):
        sizes_at_their_bounds = [np.full_like(x, len(arrays[0])) if x.dtype == np.int64 else x for x in arrays]
        return fxhlo.backends.run(module, sizes_at_their_bounds, "cpu")

    options = dict(dynamic_shapes=({0: "n"},), bounds={"n": [4, 6]}, more_inputs=[((torch.randn(5, 2),), {})])
    assert fxhlo.check(centred, (torch.randn(3, 2),), **options).ok
    report = fxhlo.check(centred, (torch.randn(3, 2),), backend=blind_to_padding, **options)
    assert not report.ok and report.faults[0].reproducer
    with pytest.raises(fxhlo.InputError, match="its bound is 2"):
        fxhlo.check(centred, (torch.randn(3, 2),), **options | dict(bounds={"n": 2}))


def test_an_int_input_gets_the_bound_that_its_guard_gives():
    program = fxhlo.export(lambda x, k: x[:k].sum(0), (torch.randn(5, 2), 3), dynamic_shapes=({0: "n"}, "k")).bounded(
        n=6
    )
    assert program.signature.bounds == {"n": 6, "k": 6}
    assert_same(with_hostile_padding(program)(x := torch.randn(4, 2), 2), x[:2].sum(0))
