import re

import pytest
import torch
import torch.nn.functional as F

import fxhlo
from support import assert_matches_eager

NARROW = {"target": "narrow"}


def wide_values(program):
    """Attributes, such as a window's padding, are i64 by StableHLO's definition."""
    text = re.sub(r"padding = dense<[^>]*> : tensor<\w+>", "", program.text())
    return re.findall(r"tensor<[^>]*[if]64>", text)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(9, 4).double()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, ids):
        self.calls += 1
        x = F.gelu(self.table(ids)) + torch.arange(ids.shape[1])[:, None]
        picked = ids[ids > 2]
        return x.softmax(-1), x.argmax(-1), ids.amax(1), ids.cumsum(1) // self.calls, x.sort(-1), x[:, 1:], picked


def test_no_value_has_64_bits_and_calls_keep_the_models_dtypes():
    calls = [(torch.randint(9, sizes),) for sizes in [(2, 5), (3, 4)]]
    options = NARROW | {"composites": [torch.ops.aten.gelu]}
    program = assert_matches_eager(
        Model(), *calls, dynamic_shapes=[{0: "batch", 1: "length"}], options=options, rtol=1e-5, atol=1e-6
    )
    assert wide_values(program) == []
    assert {array.dtype.name for array in program.arguments(*calls[0])} == {"float32", "int32"}
    assert {slot.dtype for slot in program.signature.results} == {torch.float32, torch.int32}
    assert program.weights["calls"].item() == 2


def test_what_does_not_fit_is_refused():
    ids, x = torch.tensor([1, 2]), torch.ones(2, dtype=torch.float64)
    with pytest.raises(fxhlo.UnsupportedError, match=r"constant 1099511627776 does not fit int32.*test_narrow.py:\d+"):
        fxhlo.export(lambda ids: ids + 2**40, (ids,), **NARROW)
    with pytest.raises(fxhlo.UnsupportedError, match=r"constant 1e\+300 does not fit float32"):
        fxhlo.export(lambda x: x * 1e300, (x,), **NARROW)
    with pytest.raises(fxhlo.UnsupportedError, match="constant 1e-60 does not fit float32"):
        fxhlo.export(lambda x: x / 1e-60, (x,), **NARROW)
    with pytest.raises(fxhlo.UnsupportedError, match="needs all 64 bits"):
        fxhlo.export(lambda x: x.view(torch.int64), (x,), **NARROW)
    model = Model()
    model.calls += 2**31
    with pytest.raises(fxhlo.UnsupportedError, match="calls: 2147483648 does not fit int32"):
        fxhlo.export(model, (ids[None],), **NARROW)

    program = fxhlo.export(lambda ids, x: (ids + 0, x + 0), (ids, x), **NARROW)
    edge = (torch.tensor([-(2**31), 2**31 - 1]), x * torch.inf)
    torch.testing.assert_close(program(*edge), edge)
    with pytest.raises(fxhlo.InputError, match="ids: -2147483649 does not fit int32"):
        program(edge[0] - 1, x)
    with pytest.raises(fxhlo.InputError, match=r"x: 1e\+39 does not fit float32"):
        program(ids, x * 1e39)


def test_lowerings_bring_no_wide_constants_of_their_own():
    def function(x):
        return *F.max_pool2d(x, 2, return_indices=True), *F.adaptive_max_pool2d(x, 2, True), x.nan_to_num()

    program = assert_matches_eager(function, (torch.randn(1, 4, 5).double(),), options=NARROW, rtol=1e-6, atol=0)
    assert wide_values(program) == []


def test_random_numbers_are_drawn_in_32_bits():
    x = torch.zeros(4000, dtype=torch.float64)
    program = fxhlo.export(lambda x: (torch.rand_like(x), torch.randint(-3, 4, x.shape)), (x,), **NARROW)
    uniform, integers = program(x)
    assert wide_values(program) == []
    assert (uniform * 2**24).frac().eq(0).all(), "a finer draw could be rounded up to 1"
    assert abs(uniform.mean() - 0.5) < 0.03 and (integers + 3).bincount(minlength=7).sub(4000 / 7).abs().max() < 120


OVERFLOWS = {
    "product": (lambda n: n * n % 1000, 5, 100_003),
    "sum": (lambda n: n.expand(3).sum(), 5, 2**30),
    "running total": (lambda n: n.expand(3).cumsum(0), -5, -(2**30)),
    "matrix product": (lambda n: n @ n, 46_340, 46_341),
    "shift": (lambda n: n << 20, -2048, 2048),
    "power": (lambda n: n**3, 1290, 1291),
    "cast": (lambda x: x.long(), 2e9, 3e9),
    "float": (lambda x: (x.double() * x).log(), 1e19, 1e20),
    "exponential": (lambda x: x.double().exp(), torch.inf, 100.0),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_a_computed_value_that_does_not_fit_is_refused(name):
    function, *numbers = OVERFLOWS[name]
    fitting, beyond = (torch.tensor([number]) for number in numbers)
    program = fxhlo.export(function, (fitting,), **NARROW)
    torch.testing.assert_close(program(fitting), function(fitting), rtol=1e-6, atol=0)
    with pytest.raises(fxhlo.InputError, match="does not fit 32 bits"):
        program(beyond)
