"""Each rewrite of an elementwise op gives what XLA gives for the op itself."""

import numpy as np
import pytest
import torch

from fxhlo.transforms import editing
from fxhlo.transforms.folding import arrays, elementwise
from fxhlo.transforms.legalizing.table import REWRITES
from fxhlo_maps import hlo
from raw_modules import built, difference, edge_values, run
from raw_modules import elementwise as emitted

NAMES = sorted((elementwise.NAMES | {"popcnt", "count_leading_zeros"}) - {"convert", "bitcast_convert"})
# Both sides may be off by half of these. All others are exact.
UNITS = dict.fromkeys("sqrt rsqrt logistic exponential_minus_one log_plus_one sine cosine atan2".split(), 4)
UNITS |= {"tanh": 6, "tan": 6, "power": 6, "cbrt": 16}  # XLA takes a power for the cube root
slow = pytest.mark.slow


def assert_rewrites_hold(names, x, y, z, units=UNITS, exponents=()):
    labels = []

    def all_of_them(x, y, z):
        results = []
        for name in names:
            for number in exponents or [None]:
                own, operands = emitted(name, x, y if number is None else hlo.full_like(x, number), z)
                for dtypes, function in REWRITES.get(name, ()):
                    new = function(editing.producer(own.handle), *operands) if x.dtype in dtypes else None
                    if new is not None:
                        labels.append((name, f"{function.__name__}, {number}"))
                        results += [new, own]
        return results

    results = run(built(all_of_them, x, y, z), x, y, z)
    assert len(labels) >= len(exponents or "a")
    problems = [
        f"{label}: {found}"
        for (name, label), ours, theirs in zip(labels, results[::2], results[1::2])
        if (found := difference(ours, theirs, (x, y), units.get(name, 0)))
    ]
    assert not problems, "\n".join(problems)


def without(*names):
    return [name for name in NAMES if name not in names]


def having_rewrites(dtype, names):
    return [
        name for name in names if any(arrays.DTYPES[np.dtype(dtype)] in dtypes for dtypes, _ in REWRITES.get(name, ()))
    ]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=slow)])
def test_floats(dtype):
    assert_rewrites_hold(having_rewrites(dtype, without("power", "remainder")), *edge_values(dtype))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=slow)])
def test_powers(dtype):
    x, y, z = edge_values(dtype)
    assert_rewrites_hold(["power"], x, y, z, {"power": 100})
    assert_rewrites_hold(["power"], x, y.clip(-3, 3), z)
    assert_rewrites_hold(["power"], x, y, z, exponents=[0, 3, -2, 0.5, -0.5])


@slow
def test_remainders_of_floats():
    assert_rewrites_hold(["remainder"], *edge_values("float32"))
    assert_rewrites_hold(["remainder"], *edge_values("float32"), exponents=[-3, 0.3])


def test_remainders_by_a_constant():
    assert_rewrites_hold(["remainder"], *edge_values("float32"), exponents=[1, 8, 1e30])


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", *(pytest.param(x, marks=slow) for x in ("int64", "uint32"))]
)
def test_integers(dtype):
    x, y, z = edge_values(dtype)
    names = having_rewrites(dtype, without(*["abs", "sign"] * dtype.startswith("u"), *["clamp"] * (dtype == "bool")))
    assert_rewrites_hold([name for name in names if name not in ("remainder", "power")], x, y, z)
    if dtype != "bool":
        assert_rewrites_hold(["remainder"], x, np.where(y == 0, 5, y), z)
        # XLA has 0 for a negative power of -1, and reads only the low bits of an exponent.
        assert_rewrites_hold(["power"], x, np.where((y < 0) & (x != -1), y, y % 64), z)
        shifts = [name for name in names if name.startswith("shift")]
        assert_rewrites_hold([*shifts, "power"], x, y, z, exponents=[0, 7, 40])


def test_complex_numbers():
    assert_rewrites_hold(having_rewrites("complex64", NAMES), *edge_values("complex64"), dict.fromkeys(NAMES, 8))


def test_narrow_floats_are_rounded_once():
    x = np.linspace(-4, 4, 200).astype(hlo.numpy_dtype(torch.bfloat16))
    assert_rewrites_hold(["floor", "round_nearest_even", "tanh", "sign"], x, x, x, {})
