"""With real weights, a generator writes eager's text."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

import fxhlo

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_example(monkeypatch, capsys):
    example = str(Path(__file__).parents[3] / "docs" / "examples" / "generate.py")
    monkeypatch.setattr(sys, "argv", [example, "What is the capital of France?"])
    runpy.run_path(example, run_name="__main__")
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "kind", "backend"),
    [
        ("openai-community/gpt2", "CausalLM", None),
        ("google/flan-t5-small", "Seq2SeqLM", None),
        (SMOL, "CausalLM", "iree"),
    ],
)
def test_text(name, kind, backend):
    if backend:
        pytest.importorskip(backend)
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left" if kind == "CausalLM" else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    given = tokenizer(["Translate to German: the house is small.", "A compiler is"], padding=True, return_tensors="pt")
    generator = fxhlo.export_generator(model, batch=2, max_length=32, chunk=8, backend=backend)
    assert generator.generate(**given, max_new_tokens=8).tolist() == model.generate(**given, max_new_tokens=8).tolist()


def test_whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dtype=torch.float32)
    seconds = torch.arange(48_000) / 16_000
    tones = torch.sin(2 * torch.pi * 220 * seconds * (1 + (3 * seconds).floor() % 4 / 4)) / 2
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(tones.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    generator = fxhlo.export_generator(model, max_length=32)
    for given in (dict(max_new_tokens=8), dict(max_new_tokens=8, min_new_tokens=8, language="de")):
        assert generator.generate(features, **given).tolist() == model.generate(features, **given).tolist()
