"""`hf:NAME`, on tiny models saved to a folder, and on pretrained ones in the slow tests."""

import json
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from fxhlo_tools.sources import hub, hub_location  # noqa: E402
from fxhlo_tools.terminal import Terminal  # noqa: E402
from support import assert_matches_eager  # noqa: E402

ENCODER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = ENCODER | {"vocab_size": 50}
VISION = ENCODER | {"image_size": 8, "patch_size": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
WHISPER = TOKENS | {"vocab_size": 50, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 6}
WHISPER |= {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
WAVE = {"conv_dim": [4], "conv_stride": [400], "conv_kernel": [400], "num_conv_pos_embedding_groups": 2}
LLAVA = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION, "image_token_index": 20}
SOUND = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "num_mel_bins": 4, "max_source_positions": 6}
IDS = {"input_ids": (2, 16), "attention_mask": (2, 16)}

# class: (its settings, the inputs that it should be given)
MODELS = {
    "BertModel": (TEXT, IDS),
    "GPT2LMHeadModel": ({"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 50}, IDS),
    "T5ForConditionalGeneration": (
        {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 50},
        IDS | {"decoder_input_ids": (2, 8)},
    ),
    "ViTForImageClassification": (VISION | {"num_channels": 1}, {"pixel_values": (2, 1, 8, 8)}),
    "CLIPModel": ({"text_config": TEXT, "vision_config": VISION}, IDS | {"pixel_values": (2, 3, 8, 8)}),
    "LlavaForConditionalGeneration": (
        LLAVA,
        {"input_ids": (2, 20), "attention_mask": (2, 20), "pixel_values": (2, 3, 8, 8)},
    ),
    "Qwen2AudioForConditionalGeneration": (
        {"audio_config": SOUND, "text_config": TEXT | {"num_key_value_heads": 2}, "audio_token_index": 20},
        {
            "input_ids": (2, 19),
            "attention_mask": (2, 19),
            "input_features": (2, 4, 12),
            "feature_attention_mask": (2, 12),
        },
    ),
    "Wav2Vec2ForCTC": (TEXT | WAVE, {"input_values": (2, 16_000)}),
    "WhisperForConditionalGeneration": (WHISPER, {"input_features": (2, 4, 12), "decoder_input_ids": (2, 16)}),
}


def load(name, dtype=None):
    return hub.load(name, hub_location.located(name)[0], dtype, Terminal())


@pytest.fixture
def saved(tmp_path):
    def save(name):
        architecture = getattr(transformers, name)
        architecture(architecture.config_class(**MODELS[name][0])).save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_gets_inputs_that_it_takes(saved, name):
    model = load(saved(name))
    assert type(model.module) is getattr(transformers, name) and not model.module.training
    assert {key: tuple(tensor.shape) for key, tensor in model.kwargs.items()} == MODELS[name][1]
    output = model.module(**model.kwargs)
    assert output[0].isfinite().all() and "past_key_values" not in output


def test_the_mask_has_real_padding_at_every_size(saved):
    model = load(saved("BertModel"), "bfloat16")
    assert model.module.dtype == torch.bfloat16
    for batch, length in [(2, 16), (1, 2), (5, 33)]:
        mask = model.with_sizes({"batch": batch, "length": length}).kwargs["attention_mask"]
        assert mask.shape == (batch, length) and mask[:, 0].all() and not mask.all()


@pytest.mark.parametrize("name", ["BertModel", "GPT2LMHeadModel"])
def test_check_with_dynamic_axes(fxhlo_command, saved, name):
    result = fxhlo_command("check", f"hf:{saved(name)}", "--dynamic", "batch,length", "--at", "batch=3,length=5")
    assert (result.status, result.err) == (0, ""), result.out


def test_bad_folders_and_names_get_one_line(fxhlo_command, saved, tmp_path):
    folder = saved("BertModel")
    fxhlo_command("dump", f"hf:{folder}", "--dynamic", "seq").assert_one_line(2, "batch (", "length (")
    fxhlo_command("dump", folder).assert_one_line(2, f"hf:{folder}")
    fxhlo_command("dump", "hf:./absent").assert_one_line(2, "no such folder")
    fxhlo_command("dump", "hf:.").assert_one_line(2, "no config.json")
    weights = tmp_path / "BertModel" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    fxhlo_command("dump", f"hf:{folder}").assert_one_line(2, "cannot load it")


def edit_config(folder, **fields):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_both_halves_of_llava_are_checked(fxhlo_command, saved):
    name = f"hf:{saved('LlavaForConditionalGeneration')}"
    result = fxhlo_command("check", name)
    assert result.status == 0 and "output.image" in result.out
    fxhlo_command("dump", name, "--size", "length=3").assert_one_line(2, "at least 4")


def test_a_model_whose_image_token_is_outside_its_vocabulary_gets_text(fxhlo_command, saved):
    edit_config(folder := saved("LlavaForConditionalGeneration"), image_token_index=32_000)
    result = fxhlo_command("dump", f"hf:{folder}")
    assert result.status == 0 and "no images" in result.err and "does not reach its model.vision_tower" in result.err


def test_a_model_with_a_medium_that_gets_no_input_is_refused(fxhlo_command, saved):
    edit_config(folder := saved("LlavaForConditionalGeneration"), vision_feature_layer=7)
    fxhlo_command("check", f"hf:{folder}").assert_one_line(1, "holds its images", "IndexError", "file.py:function")


@pytest.mark.parametrize("name", ["BertWithOurHead", "AutoModel", "pipeline"])
def test_an_unknown_class_is_not_replaced(fxhlo_command, saved, name):
    edit_config(folder := saved("BertModel"), architectures=[name])
    fxhlo_command("check", f"hf:{folder}").assert_one_line(2, f"no model called {name}")


OWN_CODE = {"model_type": "blip_text_model", "auto_map": {"AutoModel": "novel.Net"}}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("BertModel", OWN_CODE | {"architectures": None}),
        ("BertModel", {"auto_map": OWN_CODE["auto_map"], "num_hidden_layers": 2}),
        ("LlavaForConditionalGeneration", {"text_config": OWN_CODE}),
    ],
)
def test_a_repositorys_code_is_never_offered(fxhlo_command, saved, monkeypatch, name, fields):
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "n")
    edit_config(folder := saved(name), **fields)
    fxhlo_command("dump", f"hf:{folder}").assert_one_line(2, "own code")
    assert not questions


def test_a_revision_reaches_the_configuration_and_the_weights(fxhlo_command, saved, monkeypatch):
    folder, revisions = saved("BertModel"), []

    def from_folder(load):
        def noting(source, subfolder, revision, **options):
            revisions.append((source, subfolder, revision))
            return load(folder, **options)

        return noting

    for kind in (transformers.AutoConfig, transformers.BertModel):
        monkeypatch.setattr(kind, "from_pretrained", from_folder(kind.from_pretrained))
    monkeypatch.setattr(hub_location.Location, "settings", lambda *_: {})
    load("some/pipeline/bert@refs/pr/1")
    assert revisions == [("some/pipeline", "bert", "refs/pr/1")] * 2
    fxhlo_command("dump", f"hf:{folder}@v1").assert_one_line(2, "has no revisions")
    fxhlo_command("dump", "hf:some/bert@").assert_one_line(2, "NAME@REVISION")


OTHER_SIZES = ["--dynamic=batch,length", "--at=batch=1,length=5", "--at=batch=3,length=40", "--at=batch=4,length=129"]
PRETRAINED = [
    ("sentence-transformers/all-MiniLM-L6-v2", []),
    ("sentence-transformers/all-MiniLM-L6-v2", OTHER_SIZES),
    ("openai-community/gpt2", []),
    ("openai-community/gpt2", OTHER_SIZES),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", []),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", ["--dtype=float32"]),
    ("microsoft/resnet-50", []),
    ("google/vit-base-patch16-224", []),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"), PRETRAINED, ids=[" ".join([name, *flags[:1]]) for name, flags in PRETRAINED]
)
def test_pretrained(fxhlo_command, name, flags):
    result = fxhlo_command("check", f"hf:{name}", *flags)
    print(result.out)
    assert (result.status, result.err) == (0, "")


def test_an_output_keeps_the_order_in_which_the_model_filled_it():
    def model(x):
        output = transformers.modeling_outputs.BaseModelOutputWithPooling(
            last_hidden_state=x + 1, hidden_states=(x * 2,)
        )
        output.pooler_output = x.sum()
        return [output]

    assert_matches_eager(model, (torch.rand(3),))
