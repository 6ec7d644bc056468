"""The models that are measured, each as a module from tensors to one tensor."""

from typing import Any, NamedTuple

import torch
import transformers
from torch.export import Dim

BATCH, TOKENS, PIXELS = 2, 128, 224


class Model(NamedTuple):
    hub_name: str
    architecture: str
    settings: dict[str, Any]  # of the same shape, for a machine that cannot download the weights


MODELS = {
    "MiniLM-L6": Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        "BertModel",
        dict(hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12),
    ),
    "SmolLM2-135M": Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "LlamaForCausalLM",
        dict(
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            vocab_size=49152,
            tie_word_embeddings=True,
        ),
    ),
    "ResNet-50": Model("microsoft/resnet-50", "ResNetForImageClassification", dict(num_labels=1000)),
    "ViT-base": Model("google/vit-base-patch16-224", "ViTForImageClassification", dict(num_labels=1000)),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def load(name: str, pretrained: bool) -> torch.nn.Module:
    """With every weight read into memory, so that no contender pays for that."""
    hub_name, architecture, settings = MODELS[name]
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = kind.from_pretrained(hub_name, dtype=torch.float32) if pretrained else kind(kind.config_class(**settings))
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    model.config.use_cache = False
    return model.eval().requires_grad_(False)


def llama(layers: int) -> torch.nn.Module:
    sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=4, num_key_value_heads=2, vocab_size=1000)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False)
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def example(model: torch.nn.Module) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return torch.randn(BATCH, 3, PIXELS, PIXELS, generator=generator)
    return torch.randint(1000, (BATCH, TOKENS), generator=generator)


def exported(model: torch.nn.Module, x: torch.Tensor, dynamic: bool = False) -> torch.export.ExportedProgram:
    axes = {0: Dim.DYNAMIC} if x.is_floating_point() else {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    return torch.export.export(FirstOutput(model), (x,), dynamic_shapes=(axes,) if dynamic else None)
