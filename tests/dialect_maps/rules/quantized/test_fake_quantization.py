import math

import pytest
import torch

import fxhlo
from edges import assert_all_match, dtypes

aten = torch.ops.aten


@dtypes("float32 float64", "float16")
def test_every_form_rounds_as_eager_does(dtype):
    x = (torch.arange(-30, 30).view(3, 20) / 8).to(dtype)  # on ties, and beyond both ends
    scales, zeros = torch.tensor([0.25, 0.1, 0.5]), torch.tensor([1, -2, 3], dtype=torch.int32)
    grid = -8, 7
    functions = {
        "numbers": lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, 0.25, 1, *grid),
        "tensors": lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, s[:1], z[:1], *grid),
        "mask": lambda x, s, z: aten.fake_quantize_per_tensor_affine_cachemask(x, 0.1, -3, *grid),
        "switched": lambda x, s, z: [
            aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(x, s[:1], z[:1], z[:1].long() * on, *grid)
            for on in (0, 1)
        ],
        "channels": lambda x, s, z: torch.fake_quantize_per_channel_affine(x.T, s, z, 1, *grid),
        "fractions": lambda x, s, z: aten.fake_quantize_per_channel_affine_cachemask(x, s, z + 0.25, 0, *grid),
        "odd fractions": lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s, z * 0.37, 0, *grid),
        "learnt": lambda x, s, z: torch._fake_quantize_learnable_per_tensor_affine(x, s[:1], z[:1] + 0.6, *grid),
        "learnt channels": lambda x, s, z: torch._fake_quantize_learnable_per_channel_affine(x, s, z * 2.5, 0, *grid),
    }
    assert_all_match(functions, x, scales, zeros, exact=True, signed_zeros=False)


def test_values_that_are_not_finite_reach_the_ends():
    x = torch.tensor([math.nan, math.inf, -math.inf, 1e30])
    assert_all_match({"mask": lambda x: aten.fake_quantize_per_tensor_affine_cachemask(x, 0.5, 2, 0, 15)}, x)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_quantised_tensors_in_a_program_are_refused_since_export_traces_their_ops_as_float_ops():
    module = torch.nn.Module()
    module.forward = lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.quint8).sigmoid().dequantize()
    with pytest.raises(fxhlo.UnsupportedError, match="quantize_per_tensor"):
        fxhlo.import_program(torch.export.export(module, (torch.ones(3),)))
