"""Architectures of `transformers`, shrunk and randomly initialised."""

import torch

ENCODER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
TEXT = ENCODER | dict(vocab_size=50, pad_token_id=0, bos_token_id=1, eos_token_id=2)
DECODER = TEXT | dict(num_key_value_heads=1, head_dim=8, use_cache=False)
AUDIO = dict(
    conv_dim=(8, 8), conv_stride=(3, 2), conv_kernel=(6, 3), num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2
)


def ids(batch, length):
    return {"input_ids": torch.randint(3, 50, (batch, length))}


def padded_ids(batch, length):
    return ids(batch, length) | {
        "attention_mask": (torch.arange(length) < torch.arange(length, 0, -1)[:batch, None]).long()
    }


def ids_in_and_out(batch, length):
    return padded_ids(batch, length) | {"decoder_input_ids": torch.randint(3, 50, (batch, length - 2))}


def pictures(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 16, 16)}


def pictures_of_any_size(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 40 + 3 * length, 70 - length)}


def waves(batch, length):
    return {"input_values": torch.randn(batch, 20 * length)}


ARCHITECTURES = {
    "gpt2": (padded_ids, dict(n_embd=16, n_layer=1, n_head=2, vocab_size=50, use_cache=False)),
    "llama": (padded_ids, DECODER),
    "gemma3_text": (padded_ids, DECODER | dict(sliding_window=3)),
    "mixtral": (padded_ids, DECODER | dict(num_local_experts=3)),
    "bert": (padded_ids, TEXT),
    "deberta-v2": (padded_ids, TEXT | dict(relative_attention=True, position_buckets=4, pos_att_type=["p2c", "c2p"])),
    "fnet": (ids, dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, vocab_size=50)),
    "t5": (
        ids_in_and_out,
        dict(d_model=16, d_ff=24, d_kv=8, num_layers=1, num_heads=2, vocab_size=50, use_cache=False),
    ),
    "vit": (pictures, ENCODER | dict(image_size=16, patch_size=4)),
    "swin": (pictures, dict(image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4)),
    "resnet": (pictures_of_any_size, dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
    "wav2vec2": (waves, ENCODER | AUDIO),
}


def shrunk(name):
    """The model, and a function from a batch size and a length to its inputs."""
    import transformers

    make_inputs, settings = ARCHITECTURES[name]
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings)).eval(), make_inputs
