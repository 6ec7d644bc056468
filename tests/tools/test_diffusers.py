"""`hf:NAME` for the components of a diffusion pipeline."""

import json

import pytest

diffusers = pytest.importorskip("diffusers")

from fxhlo_tools.sources import diffusion  # noqa: E402

BLOCKS = dict(block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, sample_size=4)
PLAIN = BLOCKS | dict(down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",))
CROSS = BLOCKS | dict(down_block_types=("CrossAttnDownBlock2D",), cross_attention_dim=6, attention_head_dim=2)
UNET = CROSS | dict(up_block_types=("CrossAttnUpBlock2D",))
CONTROL = {key: value for key, value in CROSS.items() if key != "sample_size"}
XL = dict(addition_embed_type="text_time", addition_time_embed_dim=2, projection_class_embeddings_input_dim=17)
HEADS = dict(num_layers=1, num_attention_heads=2, attention_head_dim=8)
JOINT = HEADS | dict(joint_attention_dim=6, pooled_projection_dim=10)
TEXT = "timestep encoder_hidden_states"

# (class, its settings, the shape of its first input, its other inputs)
COMPONENTS = [
    ("UNet2DModel", PLAIN, (2, 3, 4, 4), "timestep"),
    ("UNet2DConditionModel", UNET, (2, 4, 4, 4), TEXT),
    ("UNet2DConditionModel", UNET | XL, (2, 4, 4, 4), f"{TEXT} added_cond_kwargs"),
    ("ControlNetModel", CONTROL, (2, 4, 32, 32), f"{TEXT} controlnet_cond"),
    ("AutoencoderKL", BLOCKS, (2, 3, 4, 4), ""),
    ("VQModel", BLOCKS, (2, 3, 4, 4), ""),
    ("AutoencoderKLWan", dict(base_dim=2, z_dim=4, num_res_blocks=1), (2, 3, 9, 32, 32), ""),
    ("DiTTransformer2DModel", HEADS | dict(sample_size=4), (2, 4, 4, 4), "timestep class_labels"),
    (
        "PixArtTransformer2DModel",
        HEADS | dict(sample_size=4, cross_attention_dim=16, caption_channels=6),
        (2, 4, 4, 4),
        f"{TEXT} added_cond_kwargs",
    ),
    (
        "SD3Transformer2DModel",
        JOINT | dict(sample_size=4, caption_projection_dim=16),
        (2, 16, 4, 4),
        f"{TEXT} pooled_projections",
    ),
    (
        "FluxTransformer2DModel",
        JOINT | dict(num_single_layers=1, in_channels=4, axes_dims_rope=(2, 2, 4), guidance_embeds=True),
        (2, 1024, 4),
        f"{TEXT} pooled_projections img_ids txt_ids guidance",
    ),
    ("WanTransformer3DModel", HEADS | dict(text_dim=6, ffn_dim=8), (2, 16, 9, 32, 32), TEXT),
    (
        "CogVideoXTransformer3DModel",
        HEADS
        | dict(
            attention_head_dim=16, text_embed_dim=6, time_embed_dim=4, sample_height=4, sample_width=4, sample_frames=9
        ),
        (2, 9, 16, 4, 4),
        TEXT,
    ),
]


@pytest.mark.parametrize(("name", "settings", "shape", "others"), COMPONENTS, ids=[each[0] for each in COMPONENTS])
def test_each_kind_of_component_gets_inputs_that_it_takes(name, settings, shape, others):
    first, *rest = diffusion.with_example(getattr(diffusers, name)(**settings).eval(), name).kwargs.items()
    assert first[1].shape == shape and {key for key, _ in rest} == {*others.split()}


@pytest.fixture
def pipeline(tmp_path):
    diffusers.UNet2DConditionModel(**UNET).save_pretrained(tmp_path / "pipe/unet")
    diffusers.AutoencoderKL(**BLOCKS).save_pretrained(tmp_path / "pipe/vae")
    index = {"_class_name": "StableDiffusionPipeline", "scheduler": ["diffusers", "DDIMScheduler"]}
    index |= {"unet": ["diffusers", "UNet2DConditionModel"], "vae": ["diffusers", "AutoencoderKL"]}
    (tmp_path / "pipe/model_index.json").write_text(json.dumps(index))


def test_check_a_component_of_a_pipeline(fxhlo_command, pipeline):
    result = fxhlo_command("check", "hf:pipe/vae", "--dynamic", "batch", "--at", "batch=3")
    assert (result.status, result.err) == (0, "") and "[3, 3, 4, 4]" in result.out


def test_a_pipeline_and_what_is_no_model_get_one_line(fxhlo_command, pipeline, tmp_path):
    fxhlo_command("check", "hf:pipe").assert_one_line(2, "pipeline of unet, vae;", "hf:pipe/unet")
    fxhlo_command("check", "hf:pipe/absent").assert_one_line(2, "no such folder")
    (tmp_path / "pipe/vae/config.json").write_text('{"_class_name": "DDIMScheduler"}')
    fxhlo_command("check", "hf:pipe/vae").assert_one_line(2, "no model called DDIMScheduler")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), [each[:2] for each in COMPONENTS], ids=[each[0] for each in COMPONENTS])
def test_check_each_kind_of_component(fxhlo_command, tmp_path, name, settings):
    getattr(diffusers, name)(**settings).save_pretrained(tmp_path)
    result = fxhlo_command("check", "hf:.", "--dynamic", "batch", "--at", "batch=3")
    assert (result.status, result.err) == (0, ""), result.out
