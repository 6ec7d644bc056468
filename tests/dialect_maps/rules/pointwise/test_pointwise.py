"""Pointwise ops at NaN, infinities, signed zeros, ties and the ends of the integer types."""

import math

import pytest
import torch
import torch.nn.functional as F

import fxhlo
from edges import assert_all_match, awkward, dtypes, named, pairs
from support import assert_matches_eager

aten = torch.ops.aten


every_dtype = dtypes("float32 int64", "uint8 bfloat16 float16 float64 int8 int32 bool complex64")
real_dtypes = dtypes("float32", "int64 uint8 bfloat16 float16 float64 int8")
float_dtypes = dtypes("float32", "bfloat16 float16 float64")


@every_dtype
def test_exact_functions(dtype):
    functions = named(
        "neg floor ceil trunc round frac sign signbit isnan isinf isfinite isposinf isneginf isreal nan_to_num frexp "
        "logical_not bitwise_not square real conj_physical"
    )
    functions["replace"] = lambda x: x.nan_to_num(1.0, 2.0, -3.0)
    functions |= {f"round {n}": lambda x, n=n: (x * 1.25).round(decimals=n) for n in (-2, 0, 1, 2)}
    assert_all_match(functions, awkward(dtype), exact=True)


@every_dtype
@pytest.mark.parametrize("copies", [1, 40], ids=["short", "long"])
def test_elementary_functions(dtype, copies):
    """XLA's widest vector loops run only on long inputs, and call other code for these functions."""
    functions = named(
        "abs sgn angle exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh "
        "tanh asinh acosh atanh sigmoid logit sinc deg2rad rad2deg erf erfc"
    )
    functions |= {"entr": torch.special.entr, "logit eps": lambda x: x.logit(0.2), "crossed": lambda x: x.logit(0.75)}
    assert_all_match(functions, awkward(dtype).repeat(copies))


@every_dtype
def test_exact_binary_ops(dtype):
    functions = named(
        "add sub rsub mul eq ne lt le gt ge copysign nextafter heaviside logical_and logical_or logical_xor isclose "
        "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd lcm"
    )
    assert_all_match(functions, *pairs(awkward(dtype)), exact=True)


@real_dtypes
def test_bounds(dtype):
    """Which zero is the larger is not fixed: eager's vector and scalar loops disagree."""
    functions = named("maximum minimum fmax fmin clamp_min clamp_max")
    functions["crossed"] = lambda x, y: x.clamp(y, y.flip(0))
    functions |= {f"{low} {high}": lambda x, y, a=low, b=high: x.clamp(a, b) for low, high in [(3, 1), (0.5, None)]}
    functions["nan"] = lambda x, y: x.clamp(math.nan, 2)
    assert_all_match(functions, *pairs(awkward(dtype)), exact=True, signed_zeros=False)


@every_dtype
def test_binary_functions(dtype):
    functions = named("true_divide pow float_power atan2 hypot logaddexp logaddexp2 xlogy ldexp")
    functions["xlog1py"] = torch.special.xlog1py
    functions["alpha"] = lambda x, y: (torch.add(x, y, alpha=2), torch.sub(x, y, alpha=2), torch.rsub(x, y, alpha=2))
    functions["addcmul"] = lambda x, y: torch.addcmul(x, y, y, value=2)
    functions["addcdiv"] = lambda x, y: torch.addcdiv(x, x, y, value=2)
    functions["lerp"] = lambda x, y: [x.lerp(y, weight) for weight in (0, 0.25, 1, 2)]
    x, y = pairs(awkward(dtype))
    defined = (x != 0) | (y.real > 0) if dtype.is_complex else slice(None)  # 0 to other complex powers is not
    assert_all_match(functions, x[defined], y[defined])


DIVISIONS = named("floor_divide remainder fmod") | {
    mode: lambda x, y, mode=mode: torch.div(x, y, rounding_mode=mode) for mode in ("floor", "trunc")
}


@dtypes("float32 int64 uint8", "bfloat16 float16 float64 int8")
def test_division(dtype):
    values = awkward(dtype)
    assert_all_match(DIVISIONS, *pairs(values, values if dtype.is_floating_point else values[values != 0]), exact=True)


def test_a_multiple_of_a_number_divides_exactly():
    functions = {f"{name} {n}": lambda x, f=f, n=n: f(x * n, n) for name, f in DIVISIONS.items() for n in (41, 0.1)}
    assert_all_match(functions, torch.arange(-100.0, 100.0), exact=True)


@dtypes("bfloat16", "float32 int64 uint8 float16 float64")
def test_numbers_as_operands(dtype):
    ops = named("add mul rsub true_divide eq lt")
    numbers = (True, -1, 300, 2.1, 2**53 + 1)
    functions = {f"{name} {n}": lambda x, op=op, n=n: op(x, n) for name, op in ops.items() for n in numbers}
    functions |= {f"power {n}": lambda x, n=n: (x**n, n**x) for n in (0, 1, -1, 3, 65, 0.5, -0.5, 2.25)}
    assert_all_match(functions, awkward(dtype))


def test_a_mask_does_not_hide_nan():
    functions = {"bool": lambda x: x * (x == 1), "float": lambda x: (x == 1).float() * x}
    assert_all_match(functions, awkward(torch.float32), exact=True)


def test_hyperbolic_functions_stay_finite_to_the_end():
    assert_all_match(named("sinh cosh"), torch.tensor([1e-20, 19.9, 20.1, 88.5, -88.5]))
    assert fxhlo.export(torch.cosh, (torch.ones(()),))(torch.tensor(89.0)).item() == pytest.approx(math.cosh(89))


def test_logarithms_and_powers_are_exact_at_whole_results():
    functions = {"log10": lambda n: (10.0**n).log10(), "log2": lambda n: n.exp2().log2(), "exp2": torch.exp2}
    assert_all_match(functions, torch.arange(0.0, 11.0), exact=True)


def test_ldexp_and_frexp_reach_the_ends_of_the_range():
    x, exponent = pairs(torch.tensor([0.0, 1e-30, -3.0, 1e30, math.inf]), torch.tensor([-90.0, 0, 5, 150, 200, 1000]))
    assert_all_match({"ldexp": torch.ldexp}, x, exponent.int())
    assert_all_match({"frexp": torch.frexp}, torch.tensor([1e-45, -1e-40, 1.2e-38, 3.4e38]), exact=True)


ACTIVATIONS = (
    named("relu relu6 elu celu selu silu mish softplus softsign tanhshrink logsigmoid leaky_relu", F)
    | named("hardtanh hardsigmoid hardswish hardshrink softshrink", F)
    | {
        "gelu": lambda x: F.gelu(x.clamp(max=1e4)),  # at infinity, eager gives NaN in some dtypes only
        "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
        "elu scaled": lambda x: aten.elu(x, 2.0, 0.5, 3.0),
        "celu negative": lambda x: F.celu(x, -2.0),
        "softplus scaled": lambda x: F.softplus(x, 2.0, 3.0),
        "threshold": lambda x: F.threshold(x, 1, 7),
        "hardtanh range": lambda x: F.hardtanh(x, 1.5, 6.5),
        "prelu": lambda x: F.prelu(x, torch.full([1], 0.25, dtype=x.dtype)),
        "glu": lambda x: F.glu(torch.cat([x, x.flip(0)])),
    }
)


@real_dtypes
def test_activations(dtype):
    assert_all_match(ACTIVATIONS, awkward(dtype), signed_zeros=False)


@float_dtypes
def test_backward_ops(dtype):
    functions = named("sigmoid_backward tanh_backward silu_backward mish_backward gelu_backward", aten)
    functions |= named("hardsigmoid_backward hardswish_backward", aten) | {
        "gelu tanh": lambda g, x: aten.gelu_backward(g, x, approximate="tanh"),
        "threshold": lambda g, x: aten.threshold_backward(g, x, 1),
        "hardtanh": lambda g, x: aten.hardtanh_backward(g, x, -1, 2),
        "hardshrink": lambda g, x: aten.hardshrink_backward(g, x, 0.5),
        "softshrink": lambda g, x: aten.softshrink_backward(g, x, 0.5),
        "leaky_relu": lambda g, x: aten.leaky_relu_backward(g, x, 0.1, False),
        "elu": lambda g, x: [aten.elu_backward(g, 2.0, 0.5, 3.0, is_result, x) for is_result in (False, True)],
        "softplus": lambda g, x: aten.softplus_backward(g, x, 2.0, 3.0),
        "logit": lambda g, x: aten.logit_backward(g, torch.where(x == 0, 0, x)),  # at -0, eager's two loops disagree
        "logit eps": lambda g, x: aten.logit_backward(g, x, 0.2),
        "log_sigmoid": lambda g, x: aten.log_sigmoid_backward(g, x, aten.log_sigmoid_forward(x)[1]),
        "prelu": lambda g, x: aten._prelu_kernel_backward(g, x, torch.full_like(x, 0.25)),
    }
    # Eager's scalar loop, which takes the last few elements, treats NaN differently from its vector loop.
    gradient, x = pairs(torch.tensor([1.0, -2.0], dtype=dtype), awkward(dtype)[:-1])
    assert_all_match(functions, gradient, x, signed_zeros=False)


@every_dtype
def test_conversions(dtype):
    """A float outside an integer type's range converts to whatever the processor gives, so those are left out."""
    x = awkward(dtype)
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.bool)
    floats += (torch.float8_e4m3fn, torch.float8_e5m2)
    assert_all_match({str(to): lambda x, to=to: x.to(to) for to in floats}, x, exact=True)
    integers = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
    x = x[x.abs() < 1e4] if dtype.is_floating_point else x
    assert_all_match({str(to): lambda x, to=to: x.to(to) for to in integers}, x)


def test_reinterpreting_bits():
    targets = (torch.int32, torch.uint8, torch.int16, torch.int64, torch.complex64)
    functions = {str(to): lambda x, to=to: (x.view(to), x.view(to).view(x.dtype)) for to in targets}
    functions["bool"] = lambda x: (x > 0).view(torch.uint8).view(torch.bool)
    assert_all_match(functions, torch.randn(3, 4), exact=True)


def test_half_precision_is_computed_in_float32():
    """XLA on the CPU widens by itself, so only the module shows it."""
    x = torch.ones(4, dtype=torch.bfloat16)
    for function in (torch.sigmoid, F.gelu, F.softplus, torch.log10, lambda x: x * 0.1, lambda x: x.lerp(-x, 0.3)):
        lines = fxhlo.export(function, (x,)).text().splitlines()
        narrow = [line for line in lines if "stablehlo." in line and "bf16" in line]
        assert all("convert" in line or "negate" in line for line in narrow), narrow


@pytest.mark.parametrize("shapes", [None, ({0: "n"},)])
def test_a_whole_quotient_stays_whole_through_views_and_arithmetic(shapes):
    def function(x):
        q = x / 41
        later = q.t(), q[1:, ::2], torch.cat([q, q]), q * 2, q - 1, q.clamp(min=0), q / 41 * 41, q.double()
        return [each.long() for each in later], q % 1, q // 1, x[:, :1].repeat(1, 41).mean(1).floor()

    assert_matches_eager(function, (torch.arange(-20.0, 20).view(4, 10) * 41,), dynamic_shapes=shapes, rtol=0, atol=0)


def test_a_whole_quotient_lands_in_its_own_bin():
    def function(x):
        q, edges = x / 41, torch.arange(21.0)
        counts = q.histc(20, 0, 20), q.histogram(edges)[0], torch.histogramdd(q[:, None], [20], range=[0, 20])[0]
        return torch.bucketize(q, edges, right=True), torch.isin(q, edges), counts

    assert_matches_eager(function, (torch.arange(20.0) * 41,), rtol=0, atol=0)


def test_a_whole_quotient_stays_whole_wherever_it_is_moved():
    def function(x):
        chosen = torch.cond(x.sum() > 0, lambda x: x / 41, lambda x: -x, (x,))
        moved = chosen, (x / 82).sort()[0] * 2, (x / 164).amax(0) * 4
        around_one = x / 328 * 8 - 1
        return [each.floor() for each in moved], around_one.sign(), x.long().copy_(x / 656 * 16)

    assert_matches_eager(function, (torch.arange(40.0).view(4, 10) * 41,), rtol=0, atol=0)


def test_a_quotient_equals_its_own_maximum():
    def function(x):
        quotients = x / 41, (x / 0.7).softmax(-1), x.mean(1), F.layer_norm(x, [7]), F.avg_pool1d(x, 3), F.hardswish(x)
        return [(q == q.amax(-1, keepdim=True)).any(-1) for q in quotients]

    assert_matches_eager(function, (torch.randn(20, 9, 7),))


def test_other_divisions_stay_plain():
    x = torch.ones(2, 2)
    assert "stablehlo.select" not in fxhlo.export(lambda x: (x / 3, (x / 5 @ x).floor()), (x,)).op_counts()
    assert fxhlo.export(torch.div, (x, x)).op_counts() == {"stablehlo.divide": 1}


def test_rsqrt_on_the_cpu_is_eagers_to_the_last_digit():
    assert_matches_eager(torch.rsqrt, (torch.rand(1000),), options={"device": "cpu"}, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.float64], ids=str)
@pytest.mark.parametrize("divisor", [41, 49])  # their reciprocals round down, in float32 and in float64
def test_a_whole_quotient_stays_whole_when_rounded_or_compared(dtype, divisor):
    def function(x, scale):
        quotients = x / divisor, x / scale
        roundings = torch.floor, torch.ceil, torch.trunc, torch.frac, torch.Tensor.long, lambda q: q >= 1
        return [rounded(q) for q in quotients for rounded in roundings], (x / (2 * divisor)).round()

    multiples = (torch.arange(-20, 21) * divisor).to(dtype)
    assert_matches_eager(function, (multiples, torch.tensor([divisor], dtype=dtype)), rtol=0, atol=0)
