"""Real architectures, unpatched and in training mode, with their own losses."""

import copy

import pytest
import torch

import fxhlo
from support import assert_same
from training_support import assert_gradients_match, assert_same_weights, eager_step

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
WORDS = {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 2}


def build(name, **overrides):
    t = transformers
    kind, config, settings = {
        "bert": (t.BertForMaskedLM, t.BertConfig, SMALL | WORDS | NO_DROPOUT),
        "gpt2": (
            t.GPT2LMHeadModel,
            t.GPT2Config,
            WORDS
            | dict(n_embd=16, n_layer=1, n_head=2, n_positions=32)
            | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        ),
        "llama": (t.LlamaForCausalLM, t.LlamaConfig, SMALL | WORDS | dict(num_key_value_heads=1)),
        "t5": (
            t.T5ForConditionalGeneration,
            t.T5Config,
            WORDS
            | dict(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0),
        ),
        "vit": (t.ViTForImageClassification, t.ViTConfig, SMALL | dict(image_size=16, patch_size=8, num_labels=3)),
        "resnet": (
            t.ResNetForImageClassification,
            t.ResNetConfig,
            dict(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3),
        ),
    }[name]
    return kind(config(**settings | overrides)).train()


def inputs(name, batch=3, length=7):
    if name in ("vit", "resnet"):
        return {"pixel_values": torch.randn(batch, 3, 16, 16), "labels": torch.randint(0, 3, (batch,))}
    ids, mask = torch.randint(0, 32, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


NAMES = ["bert", "gpt2", "llama", "t5", "vit", "resnet"]
# A gradient is a sum of terms that cancel, in another order than eager's.
TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}


@pytest.mark.parametrize("name", NAMES)
def test_gradients(name):
    assert_gradients_match(build(name), ((), inputs(name)), tolerances=TOLERANCES)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_gradients_with_dynamic_sizes(name):
    calls = [((), inputs(name)), ((), inputs(name, batch=2, length=10))]
    shapes = {key: {0: "batch", 1: "length"} if x.dim() == 2 else {0: "batch"} for key, x in calls[0][1].items()}
    assert_gradients_match(build(name), *calls, dynamic_shapes=shapes, tolerances=TOLERANCES)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_gradients_in_float64(name):
    batch = {key: x.double() if x.is_floating_point() else x for key, x in inputs(name).items()}
    # Llama's and T5's norms, and the language models' losses, compute in float32 whatever they are given.
    tolerances = {"rtol": 1e-9, "atol": 1e-11} if name in ("bert", "vit", "resnet") else TOLERANCES
    assert_gradients_match(build(name).double(), ((), batch), tolerances=tolerances)


def test_twenty_steps_of_llama_follow_eager_s_loss_curve():
    model, batches = build("llama", tie_word_embeddings=True), [inputs("llama") for _ in range(2)] * 10
    fresh, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), lr=3e-3)
    step = fxhlo.export_training_step(model, optimizer, (), batches[0])
    curve = [step(**batch) for batch in batches]
    assert_same(curve, [eager_step(model, optimizer, **batch) for batch in batches])
    assert curve[-1] < curve[1] - 0.5
    assert_same_weights(step, model, **TOLERANCES)
    fresh.load_state_dict(step.weights)
    assert_same(fresh(**batches[0]).loss, model(**batches[0]).loss)


@pytest.mark.slow
def test_bert_learns_with_its_dropout_on():
    model, batch = build("bert", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1), inputs("bert")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    step = fxhlo.export_training_step(model, optimizer, (), batch)
    ours = torch.stack([step(**batch) for _ in range(20)])
    eager = torch.stack([eager_step(model, optimizer, **batch) for _ in range(20)])
    assert ours[-1] < ours[0] - 1
    assert_same(ours, eager, rtol=0.15, atol=0)  # the masks are not eager's
