import jax
import pytest
import torch
from torch import nn

import fxhlo
from support import assert_matches_eager

ops = torch.ops.quantized_decomposed
EXACT = {"rtol": 0, "atol": 0}


def test_arithmetic_is_exact_at_ties_and_limits():
    def function(x, scales, zero_points):
        results = []
        for limits in [(-127, 127, torch.int8), (0, 255, torch.uint8), (-448, 448, torch.float8_e4m3fn)]:
            q = ops.quantize_per_tensor(x, 0.1, 3, *limits)
            results += [q.float(), ops.dequantize_per_tensor(q, 0.1, 3, *limits)]
        limits = (-128, 127, torch.int8)
        results.append(
            ops.dequantize_per_tensor(
                ops.quantize_per_tensor(x.half(), 0.3, -5, *limits), 0.3, -5, *limits, out_dtype=torch.half
            )
        )
        for axis, scale in [(0, scales), (-1, scales.double())]:
            q = ops.quantize_per_channel(x, scale, zero_points, axis, *limits)
            results += [q, *(ops.dequantize_per_channel(q, scale, z, axis, *limits) for z in (zero_points, None))]
        return results

    ties = (torch.arange(-8.0, 8).view(4, 4) + 0.5) * 0.1
    parameters = torch.tensor([0.1, 0.05, 0.2, 0.013]), torch.tensor([0, 3, -7, 20])
    program = assert_matches_eager(function, (ties, *parameters), (torch.randn(4, 4) * 30, *parameters), **EXACT)
    assert "quant" not in program.text()


@pytest.mark.parametrize("quantization", ["arithmetic", "types"])
def test_parameters_chosen_at_run_time(quantization):
    def function(x):
        results = []
        for choose in (ops.choose_qparams.tensor, ops.choose_qparams_symmetric.tensor):
            parameters = (*choose(x, 0, 255, 1e-7, torch.uint8), 0, 255, torch.uint8)
            q = ops.quantize_per_tensor.tensor(x, *parameters)
            results += [q, ops.dequantize_per_tensor.tensor(q, *parameters)]
        return results

    calls = [(torch.randn(3, 5),), (torch.rand(3, 5),), (torch.zeros(3, 5),)]
    assert_matches_eager(function, *calls, options={"quantization": quantization})


@pytest.fixture(scope="module")
def pt2e():
    """A model quantised by torchao: activations per tensor, weights per channel."""
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 4)).eval()
    x, shapes = torch.randn(8, 2, 4, 4), [{0: torch.export.Dim.DYNAMIC}]
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(torch.export.export(model, (x,), dynamic_shapes=shapes).module(), quantizer)
    observed(x)
    return convert_pt2e(observed), x


def test_a_pt2e_model_as_arithmetic(pt2e):
    model, x = pt2e
    program = fxhlo.export(model, (x,))
    torch.testing.assert_close(program(x), model(x))
    assert "quant" not in program.text().partition("\n    ")[2]
    assert torch.int8 in {slot.dtype for slot in program.signature.arguments}


def test_a_pt2e_model_with_quantised_types(pt2e):
    model, x = pt2e
    program = fxhlo.export(model, (x,), dynamic_shapes=[{0: "batch"}], quantization="types")
    counts, text = program.op_counts(), program.text()
    for name in ("quantize", "dequantize"):
        nodes = [node for node in model.graph.nodes if f"decomposed.{name}_" in str(node.target)]
        assert counts[f"stablehlo.uniform_{name}"] == len(nodes) > 1
    assert counts["stablehlo.bitcast_convert"] == 2, "only the weights' integers need one"
    assert "x!quant.uniform<u8:f32, " in text and "x!quant.uniform<i8:f32:0, {" in text
    assert not any("scale" in slot.name for slot in program.signature.arguments)
    assert "!quant.uniform" in program.specialize(batch=3).text() and program.bytecode()
    torch.testing.assert_close(program(x[:3]), model(x[:3]))


@pytest.mark.parametrize("composites", [[], [ops.dequantize_per_tensor]], ids=["plain", "in a composite"])
def test_integers_cross_into_and_out_of_quantised_types_at_any_size(composites):
    def function(x, stored):
        parameters = (0.25, 3, 0, 255, torch.uint8)
        q = ops.quantize_per_tensor(x, *parameters)
        known = torch.tensor([1, 200], dtype=torch.uint8)
        return q, *(ops.dequantize_per_tensor(each, *parameters) for each in (q, stored, known))

    calls = [(torch.randn(n), torch.randint(256, (n,), dtype=torch.uint8)) for n in (3, 5)]
    options = {"quantization": "types", "composites": composites}
    program = assert_matches_eager(function, *calls, dynamic_shapes=[{0: "n"}] * 2, options=options, **EXACT)
    assert program.specialize(n=3).op_counts() == fxhlo.export(function, calls[0], **options).op_counts()


@pytest.mark.parametrize("limits", [(0, 255, torch.uint8), (-127, 127, torch.int8), (-999, 999, torch.int16)], ids=str)
def test_quantised_types_span_their_storage_on_any_axis(limits):
    def function(x):
        scales, zero_points = torch.tensor([0.5, 2**-7, 0.25]), torch.tensor([0, 100, 7])
        results = []
        for axis in (0, 1, -1):
            q = ops.quantize_per_channel(x, scales, zero_points, axis, *limits)
            results += [q.int(), ops.dequantize_per_channel(q, scales, zero_points, axis, *limits)]
        return results

    x = torch.randn(3, 3, 3) * 50
    program = fxhlo.export(function, (x,), quantization="types")
    assert program.op_counts()["stablehlo.uniform_dequantize"] == 3
    torch.testing.assert_close(program(x), function(x), **EXACT)
    arrays = fxhlo.backends.run(program.bytecode(), program.arguments(x))
    torch.testing.assert_close(list(map(torch.tensor, arrays)), function(x), **EXACT)


def test_jax_takes_quantised_types_with_symbolic_sizes():
    def function(x):
        parameters = (torch.tensor([0.5, 0.25]), torch.tensor([0, 200]), 1, 0, 255, torch.uint8)
        return ops.dequantize_per_channel(ops.quantize_per_channel(x, *parameters), *parameters)

    x = torch.randn(5, 2) * 9
    weights, fn = fxhlo.export(function, (x[:3],), dynamic_shapes=[{0: "n"}], quantization="types").to_jax()
    kind = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), "float32")
    exported = jax.export.export(jax.jit(fn))(weights, kind)
    assert exported.call(weights, x.numpy()).tolist() == function(x).tolist()


def test_a_type_needs_a_positive_scale():
    with pytest.raises(fxhlo.UnsupportedError, match="needs positive scales"):
        fxhlo.export(
            lambda x: ops.quantize_per_tensor(x, -1.0, 0, 0, 255, torch.uint8), (torch.ones(2),), quantization="types"
        )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_passes_through(dtype):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randn(3, 2).to(dtype))

        def forward(self, x):
            return x.t(), (x.float() @ self.weight.float()).to(dtype)

    model, x = Model(), torch.randn(4, 3).to(dtype)
    for weights in ("arguments", "constants"):
        for ours, theirs in zip(fxhlo.export(model, (x,), weights=weights)(x), model(x)):
            assert ours.dtype == dtype and torch.equal(ours.float(), theirs.float())
