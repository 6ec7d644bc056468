"""`fxhlo generate`, and `--task generate` of the other commands."""

import json
import wave

import pytest
import torch

import fxhlo
from fxhlo_tools.cli import main
from language_models import tiny
from support import compiling_quickly

transformers = pytest.importorskip("transformers")

WRONG_SINE = """
import fxhlo
from fxhlo.transforms import modules, serializing

def run(module, arrays):
    text = serializing.text(serializing.from_portable(module)).replace("stablehlo.sine", "stablehlo.tanh")
    return fxhlo.backends.run(serializing.portable(modules.parse(text)), arrays, "cpu")
"""


@pytest.fixture(autouse=True)
def quickly():
    with compiling_quickly():
        yield


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A model with a tokenizer of the words w0 to w99, and the generator that the command makes of it."""
    import tokenizers

    folder = tmp_path_factory.mktemp("chat")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{id}": id for id in range(100)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w2", chat_template="w10 {{ messages[0].content }} w11"
    )
    for part in (tokenizer, tiny("llama")):
        part.save_pretrained(folder / "model")
    flags = ["--task", "generate", "--max-length", "16", "--size", "chunk=4"]
    assert main(["export", f"hf:{folder / 'model'}", *flags, "-o", str(folder / "saved")]) == 0
    return folder


def eagers_words(ids, count):
    new = tiny("llama").generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :]
    return [f"w{id}" for id in new.tolist() if id != 2]


def test_a_folder_writes_eagers_text(fxhlo_command, chat):
    result = fxhlo_command("generate", chat / "saved", "w5 w6", "--max-new-tokens", 6)
    assert (result.status, result.out.split()) == (0, eagers_words([10, 5, 6, 11], 6))
    assert "tokens a second" in result.err

    result = fxhlo_command("generate", chat / "saved", "w5 w6", "--raw", "--backend", "interpreter")
    assert (result.status, result.out.split()) == (0, eagers_words([5, 6], 14))
    assert "filled the generator's --max-length of 16" in result.err


@pytest.mark.slow
def test_a_model_is_taken_directly_and_a_seed_repeats(fxhlo_command, chat):
    flags = "w5", "--max-new-tokens", 6, "--temperature", 5, "--seed", 3
    direct, saved = (fxhlo_command("generate", model, *flags).out for model in (f"hf:{chat / 'model'}", chat / "saved"))
    assert direct == saved
    assert direct.split() not in ([], eagers_words([10, 5, 11], 6))


@pytest.mark.slow
def test_one_entry_point_is_dumped_as_it_is_saved(fxhlo_command, chat):
    saved = fxhlo_command("dump", chat / "saved")
    assert "--entry chooses among prefill, decode" in saved.err
    assert saved.out.strip() == (chat / "saved/modules/decode/module.mlir").read_text().strip()
    flags = "--task", "generate", "--max-length", 16, "--size", "chunk=4", "--entry", "prefill"
    dumped = fxhlo_command("dump", f"hf:{chat / 'model'}", *flags)
    assert dumped.out == fxhlo_command("dump", chat / "saved", "--entry", "prefill").out


def test_a_folder_is_saved_again_with_its_tokenizer(fxhlo_command, chat):
    assert fxhlo_command("export", chat / "saved", "-o", "again").status == 0
    assert fxhlo.load("again").attachments == fxhlo.load(chat / "saved").attachments != {}


@pytest.mark.slow
def test_check_judges_the_logits_and_the_cache(fxhlo_command, chat):
    result = fxhlo_command("check", f"hf:{chat / 'model'}", "--task", "generate", "--max-length", 16, "--json")
    rows = {(row["call"], row["name"]) for row in json.loads(result.out)["outputs"]}
    assert result.status == 0
    assert rows >= {(call, name) for call in range(5) for name in ("output", "cache.layers.0.keys")}


@pytest.mark.slow
def test_check_locates_a_fault(fxhlo_command, chat, tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG_SINE)
    flags = "--task", "generate", "--max-length", 16, "--backend", "wrong.py:run", "--json"
    result = fxhlo_command("check", f"hf:{chat / 'model'}", *flags)
    assert result.status == 1
    assert "sin" in json.loads(result.out)["first_divergence"]["op"]


@pytest.mark.slow
def test_check_of_an_encoder_decoder(fxhlo_command):
    tiny("t5").save_pretrained("t5")
    result = fxhlo_command("check", "hf:t5", "--task", "generate", "--max-length", 16)
    assert result.status == 0
    assert "Call 1 is of encode" in result.out


def test_wrong_calls(fxhlo_command, chat, source):
    saved = chat / "saved"
    fxhlo_command("generate", saved, "w5 " * 15).assert_one_line(2, "17 tokens")
    fxhlo_command("generate", saved, "w5", "--max-length", 9).assert_one_line(2, "already imported")
    fxhlo_command("generate", saved, "w5", "--greedy", "--top-k", 2).assert_one_line(2, "--top-k")
    fxhlo_command("dump", saved, "--entry", "encode").assert_one_line(2, "prefill, decode")
    fxhlo_command("export", source(), "--task", "generate", "-o", "out").assert_one_line(2, "hf:NAME")
    fxhlo_command("export", source(), "--max-length", 9, "-o", "out").assert_one_line(2, "needs --task generate")
    assert fxhlo_command("export", source(), "-o", "plain").status == 0
    fxhlo_command("generate", "plain", "w5").assert_one_line(2, "is no generator")


@pytest.mark.slow
def test_a_model_without_a_tokenizer(fxhlo_command):
    tiny("llama").save_pretrained("bare")
    assert "no tokenizer" in fxhlo_command("export", "hf:bare", "--task", "generate", "-o", "saved").err
    fxhlo_command("generate", "saved", "text").assert_one_line(2, "has no tokenizer")


@pytest.mark.slow
def test_whisper_takes_a_wav_file(fxhlo_command):
    with wave.open("silence.wav", "w") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(32_000))
    result = fxhlo_command("generate", "hf:openai/whisper-tiny", "silence.wav", "--max-length", 16)
    assert (result.status, result.out.strip()) == (0, "you")
