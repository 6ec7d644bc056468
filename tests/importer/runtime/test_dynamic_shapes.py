"""One module for many sizes. Every test runs at sizes other than the example's."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim

import fxhlo
from fxhlo.runtime import caches
from support import assert_matches_eager, assert_same, first_trace

aten = torch.ops.aten


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y=None):
        return self.function(x) if y is None else self.function(x, y)


def reloaded(exported):
    torch.export.save(exported, buffer := io.BytesIO())
    return torch.export.load(io.BytesIO(buffer.getvalue()))


def dynamic_ops(program):
    return [name for name in program.op_counts() if "dynamic" in name or "dimension_size" in name]


@pytest.fixture(scope="module", params=[False, True], ids=["traced", "strict"])
def derived(request):
    n = Dim("n", min=2, max=9)
    model = Function(lambda x, y: x.view(-1, 2, x.shape[1]).sum(1) * (y[1:] - y[:-1])[:, None])
    shapes = ({0: 2 * n, 1: Dim("width")}, {0: n + 1})
    exported = torch.export.export(
        model, (torch.randn(8, 3), torch.randn(5)), dynamic_shapes=shapes, strict=request.param
    )
    return model, fxhlo.import_program(exported)


def test_derived_sizes_keep_the_users_names(derived):
    model, program = derived
    assert [slot.shape for slot in program.signature.arguments] == [("2*n", "width"), ("n + 1",)]
    assert program.signature.results[0].shape == ("n", "width")
    for n, width in ((9, 1), (2, 6)):
        args = torch.randn(2 * n, width), torch.randn(n + 1)
        assert_same(program(*args), model(*args))


@pytest.mark.parametrize(
    ("rows", "edges", "message"),
    [
        (7, 4, r"x: expected float32\[2\*n, width\], but got float32\[7, 3\]"),
        (6, 5, r"y: .*axis 0 must be n \+ 1; n = 3, from axis 0 of x"),
        (20, 11, r"n = 10 \(axis 0 of x\).*from 2 to 9"),
        (2, 2, "n = 1 .*from 2 to 9"),
    ],
)
def test_sizes_that_do_not_fit(derived, rows, edges, message):
    with pytest.raises(fxhlo.InputError, match=message):
        derived[1](torch.ones(rows, 3), torch.ones(edges))


def test_specialize(derived):
    model, program = derived
    partly = program.specialize(n=3)
    assert partly.signature.arguments[0].shape == (6, "width")
    wholly, args = partly.specialize(width=2), (torch.randn(6, 2), torch.randn(4))
    assert dynamic_ops(partly) and not dynamic_ops(wholly)
    assert "?" not in wholly.text() and "width" not in wholly.text()
    for each in (partly, wholly):
        assert_same(each(*args), model(*args))
        with pytest.raises(fxhlo.InputError):
            each(torch.randn(8, 2), torch.randn(5))
    for fixed, message in ((dict(n=10), "from 2 to 9"), (dict(m=1), "no size named m; it has")):
        with pytest.raises(fxhlo.InputError, match=message):
            program.specialize(**fixed)


@pytest.mark.parametrize("dim", [Dim.AUTO, Dim.DYNAMIC, "batch", Dim("batch"), Dim("batch", min=1, max=8)], ids=str)
def test_a_batch_of_one(dim):
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Softmax(-1), nn.Flatten(), nn.Softplus())
    assert_matches_eager(model, *((torch.randn(n, 2, 3),) for n in (2, 1, 5)), dynamic_shapes=({0: dim},))


def test_axes_with_one_name_have_one_size():
    program = fxhlo.export(lambda x, y: (x + 1, y + 1), (torch.ones(2), torch.ones(2)), dynamic_shapes=[{0: "n"}] * 2)
    assert program(torch.ones(4), torch.ones(4))[1].shape == (4,)
    with pytest.raises(fxhlo.InputError, match="n = 4, from axis 0 of x"):
        program(torch.ones(4), torch.ones(3))


@pytest.mark.parametrize("through_file", [False, True])
def test_a_branch_on_size_is_guarded(through_file):
    model = Function(lambda x: x["a"] + 1 if x["a"].shape[0] % 3 == 0 and x["a"].shape[0] < 10 else x["a"] - 1)
    exported = torch.export.export(model, ({"a": torch.ones(6)},), dynamic_shapes=({"a": {0: Dim.AUTO}},))
    program = fxhlo.import_program(reloaded(exported) if through_file else exported)
    assert_same(program({"a": torch.ones(9)}), torch.full((9,), 2.0))
    for size in (7, 12):
        with pytest.raises(fxhlo.InputError, match=f"x_a_dim0 = {size}"):
            program({"a": torch.ones(size)})


def test_a_guard_from_a_decomposition_is_enforced_and_the_callers_program_is_untouched():
    exported = torch.export.export(Function(torch.sin), (torch.ones(4),), dynamic_shapes=({0: Dim("n")},))
    table = {aten.sin: lambda x: torch.stack([element.cos() for element in x])}  # iterating pins the length
    pinned = fxhlo.import_program(exported, decompositions=table)
    assert_same(pinned(torch.zeros(4)), torch.ones(4))
    with pytest.raises(fxhlo.InputError, match=r"n = 5 .*n == 4 \(assumed by the decomposition of aten.sin"):
        pinned(torch.ones(5))
    assert_same(fxhlo.import_program(exported)(torch.zeros(5)), torch.zeros(5))


@pytest.mark.parametrize("function", [lambda x: x.squeeze(0), lambda x: x[:2], lambda x: x[1]])
def test_what_tracing_assumed_about_size_one_is_checked(function):
    program = assert_matches_eager(function, (torch.randn(3),), (torch.randn(5),), dynamic_shapes=({0: Dim.AUTO},))
    with pytest.raises(fxhlo.InputError):
        first_trace(program)(torch.ones(1))


def test_sizes_as_numbers():
    def model(x):
        n, m = x.shape
        numbers = n * m, n / m, (m - 7) // n, (m - 7) % n, n**-0.5, torch.sym_max(n, m), torch.sym_sqrt(m), -n
        sized = [torch.ones(torch.sym_int(size)) for size in (m * 1.5, m * 0.7, m / 2, torch.sym_sqrt(m), m**2)]
        return [x * number for number in numbers], sized, torch.arange(0, m, 2), torch.full((2,), n > m)

    calls = [(torch.randn(size),) for size in ((3, 8), (5, 10), (12, 9))]
    assert_matches_eager(model, *calls, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))


def test_int_inputs():
    def model(x, length, shift):
        return x[:, None] * torch.ones(length) + shift

    calls = [(torch.randn(2), *numbers) for numbers in ((3, 4), (5, 4), (5, 9))]
    program = assert_matches_eager(model, *calls, dynamic_shapes=(None, "length", Dim.DYNAMIC))
    assert [slot.role for slot in program.signature.arguments] == ["input", "size", "input"]
    assert len(program._runtime.executables) == 2
    fixed = program.specialize(length=5)
    assert not dynamic_ops(fixed)
    assert_same(fixed(*calls[2]), model(*calls[2]))
    for wrong in (3, 5.0, torch.tensor(5)):
        with pytest.raises(fxhlo.InputError, match="length"):
            fixed(calls[0][0], wrong, 4)


def test_the_cache_of_executables_is_bounded_and_shared_by_threads(monkeypatch):
    monkeypatch.setattr(caches, "EXECUTABLES_KEPT", 3)
    program = fxhlo.export(lambda x: x.flip(0) * x.shape[0], (torch.ones(2),), dynamic_shapes=({0: "n"},))
    inputs = [torch.randn(2 + index % 5) for index in range(20)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(program, inputs)), [x.flip(0) * len(x) for x in inputs])
    assert len(program._runtime.executables) == 3


@pytest.mark.parametrize("starred", [[{0: "z"}, {0: "w"}], [{"z": {0: "z"}, "w": {0: "w"}}]])
def test_names_follow_the_parameters_however_the_call_gives_them(starred):
    class Starred(nn.Module):
        def forward(self, *xs, y, **rest):
            return xs[1].neg()

    model, kwargs = Starred(), dict(z=torch.ones(4), w=torch.ones(5), y=torch.ones(6))
    program = fxhlo.export(
        model, (torch.ones(2), torch.ones(3)), kwargs, dynamic_shapes=[(None, ["x"]), ["y"], *starred]
    )
    shapes = {slot.name: slot.shape for slot in program.signature.arguments}
    assert shapes == {"xs_0": (2,), "xs_1": ("x",), "z": ("z",), "w": ("w",), "y": ("y",)}
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({-1: "n"}, "x has no axis -1"),
        ({2: Dim.AUTO}, "x has no axis 2"),
        ({0: "2*n"}, "not a name"),
        ({0: "n", 1: "n"}, "n is 2 for axis 0 of x, but 3 for axis 1 of x"),
    ],
)
def test_axes_that_make_no_sense(axes, message):
    with pytest.raises(ValueError, match=message):
        fxhlo.export(lambda x: x, (torch.ones(2, 3),), dynamic_shapes=[axes])


def test_a_recurrent_layer_takes_any_length():
    calls = [(torch.randn(2, length, 3),) for length in (4, 7)]
    assert_matches_eager(nn.GRU(3, 2, batch_first=True), *calls, dynamic_shapes=[{1: "length"}])
