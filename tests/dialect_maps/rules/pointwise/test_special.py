"""Special functions and orthogonal polynomials, across their range and at their poles."""

import pytest
import torch
from torch import special

from edges import assert_all_match, awkward, dtypes, named, pairs
from support import assert_matches_eager

BESSEL = named(
    "bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0 airy_ai i0 i0e i1 i1e modified_bessel_i0 "
    "modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1",
    special,
)
GAMMA = named("gammaln digamma", special) | {f"polygamma {n}": lambda x, n=n: x.polygamma(n) for n in (1, 2, 5)}
NORMAL = named("erfcx erfinv ndtri log_ndtr", special)
POLYNOMIALS = {name: getattr(special, name) for name in dir(special) if "_polynomial_" in name}

both_widths = dtypes("float64", "float32")


@both_widths
@pytest.mark.parametrize("functions", [BESSEL, GAMMA, NORMAL], ids=["bessel", "gamma", "normal"])
def test_functions_of_one_variable(functions, dtype):
    small = torch.logspace(-30, 0, 61, dtype=dtype)
    x = torch.cat([awkward(dtype), torch.linspace(-40.01, 40, 1001, dtype=dtype), small, 1 - small])
    x = x[x != -1e20]  # no digit of the phase of Airy's function is known there
    assert_all_match(functions, x, signed_zeros=False, or_float64=True)


@both_widths
def test_functions_of_two_variables(dtype):
    functions = named("gammainc gammaincc", special)
    # At such a power the terms of eager's series overflow, and it gives NaN for 0.
    functions["zeta"] = lambda s, q: special.zeta(torch.where(s == 1e20, 5000, s), q)
    assert_all_match(functions, *pairs(awkward(dtype)), signed_zeros=False, or_float64=True)


@both_widths
def test_polynomials(dtype):
    degrees = torch.tensor([-1, -0.5, 0, 1, 2, 3.7, 8, 9, 20, 131, 600], dtype=dtype)
    x = torch.cat([awkward(dtype), torch.tensor([0.3, -0.8, 0.99], dtype=dtype)])
    assert_all_match(POLYNOMIALS, *pairs(x, degrees), signed_zeros=False, or_float64=True)


def test_windows_of_any_length():
    def windows(x):
        made = [torch.bartlett_window, torch.blackman_window, torch.hamming_window, torch.kaiser_window]
        return [
            *(window(length, periodic) for window in made for length in (0, 1, 2, 9) for periodic in (False, True)),
            torch.hamming_window(8, True, 0.3, 0.6, dtype=torch.float64),
            torch.kaiser_window(8, False, 3.5),
        ]

    assert_matches_eager(windows, (torch.ones(1),))
