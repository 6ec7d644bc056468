"""Quantised models as `torch.ao` and torchao leave them."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx

import fxhlo
from support import assert_matches_eager, assert_one_module_serves, assert_same
from training_support import Loss, assert_gradients_match

pytestmark = pytest.mark.filterwarnings("ignore")


def arguments(program):
    return re.findall(r"%arg\d+: tensor<(\w+)>", program.text().partition("->")[0])


def assert_levels_match(model, x):
    """A value at a tie may land on the next level. No other may differ."""
    found, expected = (program := fxhlo.export(model, (x,)))(x), model(x)
    step = expected.unique().diff().min()
    assert len(expected.unique()) > 8 and found.shape == expected.shape
    assert (found - expected).abs().max() <= 1.01 * step and (found != expected).float().mean() < 0.02
    return program


class Stubbed(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.enter, self.layers, self.leave = ao.QuantStub(), nn.Sequential(*layers), ao.DeQuantStub()

    def forward(self, x):
        return self.leave(self.layers(self.enter(x)))


class Merge(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)
        self.sum, self.product, self.both = (nn.quantized.FloatFunctional() for _ in range(3))

    def forward(self, x):
        y = self.conv(x)
        return self.both.cat([self.sum.add_relu(x, y), self.product.mul(x, y)], 1)


def converted(model, x, config):
    model.eval().qconfig = config
    prepared = ao.prepare(model)
    prepared(x)
    return ao.convert(prepared)


STATIC = {
    "convolutions": lambda: [nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.ReLU(inplace=True), nn.Conv2d(6, 4, 3, 1, 2, 2)],
    "one axis": lambda: [nn.Flatten(2), nn.Conv1d(4, 5, 3, padding=1, padding_mode="reflect"), nn.Linear(64, 9)],
    "transposed": lambda: [nn.ConvTranspose2d(4, 3, 3, 2, 1, 1), nn.Hardtanh(-0.3, 0.4)],
    "pooling": lambda: [nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2)],
    "merges": lambda: [Merge(), nn.Dropout()],
    "norms": lambda: [nn.BatchNorm2d(4), nn.LayerNorm(8), nn.GroupNorm(2, 4)],
    "activations": lambda: [nn.Hardswish(), nn.LeakyReLU(0.2), nn.ELU(), nn.Tanh(), nn.ReLU6(), nn.Sigmoid()],
}


@pytest.mark.parametrize("name", STATIC)
def test_statically_quantised_layers(name):
    config, x = ao.default_qconfig if name == "transposed" else ao.get_default_qconfig("x86"), torch.randn(3, 4, 8, 8)
    assert_levels_match(converted(Stubbed(*STATIC[name]()), x, config), x)


def test_a_network_converted_in_graph_mode(tmp_path):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.head = (
                nn.Sequential(nn.Conv2d(4, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.ReLU()),
                nn.Linear(4, 30),
            )

        def forward(self, x):
            x = nn.functional.adaptive_avg_pool2d(torch.relu(x + self.block(x)), 1)
            return self.head(x.view(x.size(0), -1))

    x = torch.randn(5, 4, 5, 5)
    prepared = quantize_fx.prepare_fx(Residual().eval(), ao.get_default_qconfig_mapping("x86"), (x,))
    prepared(x)
    model = quantize_fx.convert_fx(prepared)
    assert {"4x4x3x3xi8", "30x4xi8"} <= {*arguments(assert_levels_match(model, x))}
    assert_one_module_serves(model, [(x,), (x[:2],)], tmp_path, dynamic_shapes=({0: "n"},))


def test_what_is_refused():
    def quantised(x):
        return torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)

    for message, function in {"topk of a quantised": lambda x: quantised(x).topk(1), "dequantise": quantised}.items():
        with pytest.raises(fxhlo.UnsupportedError, match=message):
            fxhlo.export(function, (torch.ones(3),))


RECURRENT = {
    "lstm": lambda: nn.LSTM(4, 5, 2, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(4, 5),
    "lstm cell": lambda: nn.LSTMCell(4, 5),
    "gru cell": lambda: nn.GRUCell(4, 5),
}


@pytest.mark.parametrize(("name", "dtype"), [*((name, torch.qint8) for name in RECURRENT), ("lstm", torch.float16)])
def test_dynamically_quantised_recurrent_layers(name, dtype):
    model = ao.quantize_dynamic(nn.Sequential(RECURRENT[name]()), dtype=dtype)
    x = torch.randn(3, 4) if "cell" in name else torch.randn(2, 3, 4)
    program = fxhlo.export(model, (x,))
    assert_same(program(x), model(x))
    assert any(re.fullmatch(r"\d+x4x(i8|f16)", each) for each in arguments(program))


@pytest.mark.parametrize("config", ["float_qparams_weight_only_qconfig", "float_qparams_weight_only_qconfig_4bit"])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_quantised_tables(kind, config):
    table = nn.Embedding(9, 8) if kind is nn.Embedding else nn.EmbeddingBag(9, 8, mode="sum", include_last_offset=True)
    table.qconfig = getattr(ao, config)
    table = getattr(nn.quantized, kind.__name__).from_float(table)
    table.dtype = table.weight().dtype  # which `Embedding.from_float` leaves at 8 bits
    args = (torch.randint(9, (2, 3)),) if kind is nn.Embedding else (torch.randint(9, (5,)), torch.tensor([0, 2, 2, 5]))
    program = fxhlo.export(table, args)
    assert_same(program(*args), table(*args))
    assert f"9x{4 if '4bit' in config else 8}xui8" in arguments(program)


@pytest.mark.parametrize("outputs", [16, 64, 144])
def test_weights_packed_in_nibbles(outputs):
    weight = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (outputs, 64), dtype=torch.int32), 1)
    args = torch.randn(3, 64), weight, 32, torch.randn(2, outputs, 2)
    assert_matches_eager(lambda *args: torch._weight_int4pack_mm_for_cpu(*args), args, rtol=1e-4, atol=1e-3)


def torchao_config(name):
    from torchao.prototype import mx_formats
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization.quantize_.common import KernelPreference

    if name == "int4":
        return PrototypeInt4WeightOnlyConfig(group_size=32)
    if name == "nvfp4":
        return mx_formats.NVFP4WeightOnlyConfig()
    dtypes = dict.fromkeys(("activation_dtype", "weight_dtype"), getattr(torch, name))
    return mx_formats.MXDynamicActivationMXWeightConfig(**dtypes, kernel_preference=KernelPreference.EMULATED)


@pytest.mark.parametrize(
    ("name", "stored"),
    [("int4", "xui8"), ("nvfp4", "xui8"), ("float8_e4m3fn", "xf8E8M0FNU"), ("float4_e2m1fn_x2", "xf8E8M0FNU")],
)
def test_torchaos_packed_and_microscaled_weights(name, stored, tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(nn.Linear(128, 64)).bfloat16(), torch.randn(4, 128).bfloat16()
    torchao.quantize_(model, torchao_config(name))
    (program := fxhlo.export(model, (x,))).save(tmp_path)
    assert_same(fxhlo.load(tmp_path)(x), model(x))
    assert any(each.endswith(stored) for each in arguments(program)) and "64x128xbf16" not in arguments(program)


def test_microscaling_scales_convert_as_in_eager():
    scales = torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    values = torch.cat([scales.float() * each for each in (1, -1.25, 1.5, 1.75)] + [torch.tensor([0, torch.inf])])

    def convert(scales, values):
        return scales.float(), scales.double(), values.to(scales.dtype).view(torch.uint8)

    assert_same(fxhlo.export(convert, (scales, values))(scales, values), convert(scales, values), rtol=0, atol=0)


def test_pairs_of_float4_are_bytes(tmp_path):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("pairs", torch.randint(256, (2, 4), dtype=torch.uint8).view(torch.float4_e2m1fn_x2))

        def forward(self, x):
            return self.pairs.view(torch.uint8) ^ x.reshape(2, 4).view(torch.uint8)

    x = torch.arange(8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    (program := fxhlo.export(model := Packed(), (x,))).save(tmp_path)
    assert_same([program(x), program(x), fxhlo.load(tmp_path)(x)], [model(x)] * 3)
    with pytest.raises(fxhlo.UnsupportedError, match="view it as uint8"):
        fxhlo.export(lambda x: x[1:], (x,))


@pytest.mark.parametrize("kind", ["activation", "weight"])
def test_the_fused_observers_of_quantisation_aware_training(kind):
    model, x = getattr(ao.get_default_qat_qconfig("x86"), kind)(), torch.randn(6, 5)
    x[1], x[2], x[3], x[4] = x[1].abs(), -x[2].abs(), 0, x[4] * 1e-4
    if kind == "weight":
        with pytest.raises(fxhlo.UnsupportedError, match="call the model once"):
            fxhlo.export(model, (x,))
        model(x)
    program = fxhlo.export(model, (x,))
    eager = copy.deepcopy(model)
    for scale in (1, 3, 0.01):
        assert_same(program(x * scale), eager(x * scale))
    assert_same(dict(program.weights), {name: eager.state_dict()[name] for name in program.weights})
    for switch in (ao.disable_observer, ao.disable_fake_quant):
        assert_matches_eager(eager.apply(switch), (x * 5,), (x,))


def test_a_network_in_quantisation_aware_training():
    model = Loss(lambda x: x.square().sum())
    layers = nn.Sequential(ao.QuantStub(), nn.Linear(5, 4), nn.Tanh())
    layers.qconfig = ao.get_default_qat_qconfig("x86")
    model, x = nn.Sequential(ao.prepare_qat(layers), model), torch.randn(6, 5)
    model(x)
    assert_gradients_match(model, (x,), (x * 2,))
