"""Whole models, shrunk and randomly initialised: static, and from one dynamic module at other sizes."""

import pytest
import torch
from torch.export import Dim

import fxhlo
from shrunk_models import ARCHITECTURES, DECODER, ids, ids_in_and_out, shrunk
from support import first_trace, with_hostile_padding

transformers = pytest.importorskip("transformers")

SLICE = {"bert", "llama", "resnet", "t5", "vit"}


def assert_model_matches(program, model, kwargs):
    with torch.no_grad():
        expected = model(**kwargs)
    actual = program(**kwargs)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-4, atol=1e-4 * expected[0].abs().max().item())


def assert_matches_at_every_size(model, make_inputs, sizes=((2, 6), (3, 11), (1, 8))):
    calls = [make_inputs(*size) for size in sizes]
    shapes = {
        name: {axis: Dim.DYNAMIC for axis, size in enumerate(x.shape) if size != calls[1][name].shape[axis]}
        for name, x in calls[0].items()
    }
    program = fxhlo.export(model, (), calls[0], dynamic_shapes=shapes)
    for kwargs in calls[1:]:
        assert_model_matches(program, model, kwargs)
    sizes_of_call = program._runtime.bind((), calls[1]).sizes
    bounded = program.bounded(**{symbol.name: size + 4 for symbol, size in sizes_of_call.items()})
    assert_model_matches(with_hostile_padding(bounded), model, calls[1])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in SLICE else pytest.mark.slow) for name in ARCHITECTURES]
)
def test_transformers(name):
    model, make_inputs = shrunk(name)
    kwargs = make_inputs(2, 5)
    assert_model_matches(fxhlo.export(model, (), kwargs), model, kwargs)
    assert_matches_at_every_size(model, make_inputs)


def test_a_size_that_export_pins_needs_another_trace():
    config = transformers.MambaConfig(hidden_size=8, state_size=2, num_hidden_layers=1, vocab_size=50, use_cache=False)
    model = transformers.MambaModel(config).eval()
    program = fxhlo.export(model, (), ids(2, 4), dynamic_shapes={"input_ids": [Dim.AUTO] * 2})
    assert_model_matches(program, model, ids(3, 4))
    with pytest.raises(fxhlo.InputError, match="axis 1 must be 4"):
        first_trace(program)(**ids(3, 5))
    assert_model_matches(program, model, ids(3, 5))


@pytest.mark.slow
def test_diffusers():
    diffusers = pytest.importorskip("diffusers")
    small = dict(block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4)
    blocks = dict(down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D",) * 2)
    unet = diffusers.UNet2DConditionModel(**small, **blocks, cross_attention_dim=8, attention_head_dim=2).eval()
    blocks = dict(down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2)
    vae = diffusers.AutoencoderKL(**small, **blocks).eval()

    def noisy(batch, length):
        sample, text = torch.randn(batch, 4, 2 * length, 8), torch.randn(batch, length, 8)
        return dict(sample=sample, timestep=torch.randint(100, (batch,)), encoder_hidden_states=text)

    assert_matches_at_every_size(unet, noisy, [(2, 4), (3, 5)])
    assert_matches_at_every_size(
        vae, lambda batch, length: dict(sample=torch.randn(batch, 3, length, 8)), [(2, 8), (3, 14)]
    )


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_that_torch_exported_with_a_static_cache(strict):
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER, initializer_range=0.5)).eval()
    model.generation_config.update(use_cache=True, cache_implementation="static")
    decoder = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=16)
    steps = [
        dict(input_ids=torch.randint(3, 50, (1, len(places))), cache_position=places)
        for places in torch.arange(6).split([3, 1, 2])
    ]
    tokens = torch.export.Dim("tokens", min=1, max=15)
    shapes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    program = fxhlo.import_program(torch.export.export(decoder, (), steps[0], dynamic_shapes=shapes, strict=strict))
    logits = [program(**step) for step in steps]
    assert not decoder.key_cache_0.any()
    with torch.no_grad():
        torch.testing.assert_close(logits, [decoder(**step) for step in steps], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "make_inputs"),
    [
        (
            "openai/whisper-tiny",
            "AutoModelForSpeechSeq2Seq",
            lambda batch, length: dict(
                input_features=torch.randn(batch, 80, 3000), decoder_input_ids=ids(batch, length)["input_ids"]
            ),
        ),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", ids_in_and_out),
        (
            "facebook/detr-resnet-50",
            "AutoModelForObjectDetection",
            lambda batch, _: dict(pixel_values=torch.randn(batch, 3, 160, 128)),
        ),
    ],
)
def test_pretrained(name, kind, make_inputs):
    if "detr" in name:
        pytest.importorskip("timm")
    config = transformers.AutoConfig.from_pretrained(name)
    config.use_cache = False
    model = getattr(transformers, kind).from_pretrained(name, config=config).eval()
    assert_matches_at_every_size(model, make_inputs, [(2, 6), (3, 11)])
