"""Follows docs/bring-up.md, command by command."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import fxhlo
from fxhlo_tools import options

transformers = pytest.importorskip("transformers")

DOCS = Path(__file__).parents[2] / "docs"
GPT2 = "openai-community/gpt2"


def follow(fxhlo_command, folder, name):
    """Gives what the page shows for each command, and what it prints. The last has to print the model's own text."""
    for file in ("numpy_backend.py", "numpy_ops.txt"):
        shutil.copy(DOCS / "examples" / file, folder)
    page, steps = (DOCS / "bring-up.md").read_text(encoding="utf-8"), []
    for call, shown in re.findall(r"^\$ fxhlo (.*)\n((?:(?![$`]).*\n)*)", page, re.MULTILINE):
        result = fxhlo_command(*(words := shlex.split(call.replace(GPT2, name))))
        assert result.status == ("FAIL" in shown), (call, result)
        steps.append((shown, result.out))

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt, count = tokenizer(words[2], return_tensors="pt"), int(words[words.index("--max-new-tokens") + 1])
    tokens = transformers.AutoModelForCausalLM.from_pretrained(name).generate(**prompt, max_new_tokens=count)
    assert result.out == tokenizer.decode(tokens[0, -count:]) + "\n" and len(set(result.out)) > 3
    return steps


def test_with_a_shrunk_model(fxhlo_command, tmp_path, monkeypatch):
    monkeypatch.setattr(options, "timeout", lambda call: None)  # a child process takes seconds to start
    vocabulary = {letter: index for index, letter in enumerate([*"ĠAabcdefghijklmnopqrstuvwxyz", "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("tiny")
    sizes = dict(n_embd=16, n_layer=1, n_head=2, n_positions=32, vocab_size=len(vocabulary) - 1)
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=None, eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    steps = follow(fxhlo_command, tmp_path, "tiny")
    assert len(steps) == 8 and "hold: rsqrt (1), tanh (1)" in steps[2][1]


@pytest.mark.slow
def test_with_gpt2(fxhlo_command, tmp_path):
    for shown, printed in follow(fxhlo_command, tmp_path, GPT2):
        pattern = ".*".join(r"\s+".join(map(re.escape, part.split())) for part in shown.split("..."))
        assert re.search(pattern, printed, re.DOTALL), printed


def test_the_list_of_ops_is_the_back_ends():
    kernels = runpy.run_path(str(DOCS / "examples/numpy_backend.py"))["KERNELS"]
    assert set(fxhlo.read_ops(DOCS / "examples/numpy_ops.txt")) == set(kernels)
