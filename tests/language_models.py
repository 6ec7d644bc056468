"""Tiny language models of `transformers`, with weights large enough that their tokens vary."""

import pytest
import torch

TOKENS = dict(vocab_size=100, pad_token_id=0, bos_token_id=1, eos_token_id=2, tie_word_embeddings=False)
WIDTHS = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, initializer_range=0.5)
HEADS = WIDTHS | dict(num_attention_heads=2, num_key_value_heads=1, head_dim=8)
PAIR = dict(d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=24, decoder_ffn_dim=24, init_std=0.5)
PAIR |= dict(encoder_attention_heads=2, decoder_attention_heads=2, decoder_start_token_id=1)
SETTINGS = {
    "llama": HEADS,
    "gpt2": dict(n_embd=16, n_layer=1, n_head=2, initializer_range=0.5),
    "gpt_neo": dict(
        hidden_size=16,
        num_layers=1,
        num_heads=2,
        attention_types=[[["local"], 1]],
        window_size=4,
        initializer_range=0.5,
    ),
    "gemma3_text": HEADS | dict(sliding_window=4),
    "mixtral": HEADS | dict(num_local_experts=3),
    "mamba": WIDTHS | dict(state_size=4),
    "lfm2": HEADS | dict(num_hidden_layers=2, layer_types=["conv", "full_attention"], block_multiple_of=8),
    "rwkv": WIDTHS | dict(num_hidden_layers=2),
    "t5": dict(
        d_model=16, d_ff=24, d_kv=8, num_layers=1, num_heads=2, decoder_start_token_id=1, initializer_factor=3.0
    ),
    "bart": PAIR,
    "whisper": PAIR | dict(num_mel_bins=4, max_source_positions=6, max_target_positions=24, begin_suppress_tokens=[7]),
}


def tiny(name, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **TOKENS | SETTINGS[name] | settings)
    kind = "SpeechSeq2Seq" if name == "whisper" else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()


def prompts(length=6, padding=2):
    """Two rows, of which the second is padded on the left."""
    ids, mask = torch.randint(4, 99, (2, length)), torch.ones(2, length, dtype=torch.long)
    ids[1, :padding], mask[1, :padding] = 0, 0
    return dict(input_ids=ids, attention_mask=mask)
