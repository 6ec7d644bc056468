"""No op gets operands for which the StableHLO specification leaves its result open."""

import math

import numpy as np
import pytest
import torch
from jax.extend.mlir import ir
from torch import linalg

import fxhlo
from fxhlo import backends
from fxhlo.transforms import modules, serializing
from fxhlo.transforms.modules import operations_in, retype
from fxhlo.transforms.refinement import refine
from support import assert_matches_eager


def operands_of(name, function, *args):
    """For each op of this name, what it is given in a call."""
    program = fxhlo.export(function, args)
    module = modules.parse(program.text())
    main, found = modules.main_of(module), operations_in(module.operation, f"stablehlo.{name}")
    assert found
    (end,) = operations_in(main, "func.return")
    with module.context, ir.Location.unknown(), ir.InsertionPoint(end):
        ir.Operation.create("func.return", operands=[operand for op in found for operand in op.operands])
        end.erase()
        del main.attributes["res_attrs"]
        retype(main)
    results = iter(backends.run(serializing.portable(module), program.arguments(*args)))
    return [
        ({key: str(op.attributes[key]) for key in op.attributes}, *(next(results) for _ in op.operands)) for op in found
    ]


def test_triangular_systems_are_what_their_attributes_say():
    def solve(a, b):
        return linalg.solve(a, b), linalg.solve_triangular(a, b, upper=True, unitriangular=True), b.cholesky_solve(a)

    args = torch.randn(4, 4).double(), torch.randn(4, 2).double()
    assert_matches_eager(solve, args)
    for attributes, a, _ in operands_of("triangular_solve", solve, *args):
        assert np.array_equal(a, np.tril(a) if attributes["lower"] == "true" else np.triu(a))
        assert attributes["unit_diagonal"] == "false" or (a.diagonal() == 1).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_cholesky_finds_the_failing_minor_in_any_panel(dtype):
    def call(n):
        a = torch.randn(4, n, n, dtype=dtype)
        a = a @ a.mH + torch.eye(n)
        a[1, 0, 0], a[2, n // 2, n // 2], a[3, -1, -1] = 0, -1, -1
        return (a,)

    def factor(a):
        return linalg.cholesky_ex(a).info, linalg.cholesky_ex(a, upper=True).L[0]

    program = assert_matches_eager(factor, call(5), call(64), call(70), dynamic_shapes=({1: "n", 2: "n"},))
    assert "stablehlo.cholesky" not in program.op_counts()


@pytest.mark.parametrize("source", [torch.float16, torch.float32, torch.float64])
def test_casts_saturate_without_converting_what_does_not_fit(source):
    x = torch.tensor([math.nan, math.inf, -math.inf, 2.0**31, -(2.0**31), 2.0**63, -1e30, -1.9, 300.5]).to(source)
    for dtype in (torch.int32, torch.int64):
        info, numbers = torch.iinfo(dtype), x.double().nan_to_num().tolist()
        program = fxhlo.export(lambda x, dtype=dtype: x.to(dtype), (x,))
        assert program(x).tolist() == [min(max(int(number), info.min), info.max) for number in numbers]
    for _, operand in operands_of("convert", lambda x: x.double().int(), x)[-1:]:
        assert ((operand >= -(2**31)) & (operand < 2**31)).all()


def test_casts_to_short_integers_wrap_around():
    x = torch.tensor([-1.9, 300.5, 70000.0, math.nan, math.inf])
    assert fxhlo.export(lambda x: x.byte(), (x,))(x).tolist() == [255, 44, 112, 0, 0]


def test_no_integer_division_can_trap():
    def divide(x, y):
        return x // y, x % y, x.fmod(y)

    x = torch.tensor([-(2**63), 7, -7])
    assert_matches_eager(divide, (x, torch.tensor([-1, -1, 2])))
    for name in ("divide", "remainder"):
        for _, _, divisor in operands_of(name, divide, x, torch.tensor([-1, 0, 2])):
            assert (divisor > 0).all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_no_shift_is_as_long_as_its_type(dtype):
    def shift(x, by):
        return x << by, x >> by, x << 40, x >> 40

    args = torch.tensor([[-5], [5]]).to(dtype), torch.tensor([-1, 0, 7, 8, 31, 32, 100]).to(dtype)
    assert_matches_eager(shift, args)
    for _, _, by in operands_of("shift_left", shift, *args):
        assert ((by >= 0) & (by < 8 * dtype.itemsize)).all()


def slices(x):
    return x[1:], x[:2], x[-2:], x[:, 1:3], x[-1], x[1::2], x[:, ::3], x[x.shape[0] // 2 :: 3], x[:: x.shape[0] - 1]


def test_dynamic_slices_are_plain_slices_once_specialised():
    calls = [(torch.randn(rows, 5),) for rows in (8, 9, 12)]
    program = assert_matches_eager(slices, *calls, dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert "real_dynamic_slice" not in program.text()
    (name,) = program.signature.ranges
    assert program.specialize(**{str(name): 8}).op_counts() == fxhlo.export(slices, calls[0]).op_counts()


def test_only_evenly_spaced_positions_become_a_slice():
    def model(x):
        steps = torch.arange(3)
        return (
            x[:, None].index_select(0, steps * -1 + 2),
            x.index_select(0, steps * 0 + 1),
            x.index_select(1, steps * 2 + 1),
        )

    assert_matches_eager(model, (torch.randn(4, 6),), (torch.randn(3, 6),), dynamic_shapes=({0: "rows"},))


def test_a_saved_module_with_real_dynamic_slice_is_still_refined():
    module = modules.parse("""func.func @main(%x: tensor<4xf32>) -> tensor<?xf32> {
      %one = stablehlo.constant dense<1> : tensor<1xi64>
      %three = stablehlo.constant dense<3> : tensor<1xi64>
      %y = stablehlo.real_dynamic_slice %x, %one, %three, %one
        : (tensor<4xf32>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<?xf32>
      return %y : tensor<?xf32>
    }""")
    refine(module)
    assert backends.run(serializing.portable(module), [np.arange(4, dtype=np.float32)])[0].tolist() == [1, 2]
