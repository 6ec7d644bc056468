"""`export_generator`: eager's tokens, or a refusal."""

import functools
import re

import pytest
import torch

import fxhlo
from language_models import prompts, tiny
from support import compiling_quickly

SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def pair(name):
    return (model := tiny(name)), fxhlo.export_generator(model, batch=2, max_length=24, chunk=4)


def assert_as_eager(generator, model, seed=0, **given):
    results = []
    for each in (generator, model):
        torch.manual_seed(seed)
        results.append(each.generate(**given))
    assert results[0].tolist() == results[1].tolist()
    return results[0]


@pytest.mark.parametrize(
    "name", ["llama", "mamba", "t5", *map(SLOW, ["gemma3_text", "gpt2", "mixtral", "lfm2", "bart", "gpt_neo"])]
)
def test_greedy_tokens_are_eagers(name, tmp_path):
    model, generator = pair(name)
    generator.save(tmp_path)
    loaded, seen = fxhlo.load(tmp_path), set()
    assert all("?" not in re.sub(r'".*?"', "", program.text()) for program in loaded.values())
    # The last chunk is full, has one token, and has several. The padding may fill a chunk.
    with compiling_quickly():
        for length, padding in ((8, 5), (9, 0), (6, 2), (1, 0)):
            text = assert_as_eager(loaded, model, **prompts(length, padding), max_new_tokens=10, min_new_tokens=10)
            seen |= {*text[:, -10:].flatten().tolist()}
        assert len(seen) > 5
        assert_as_eager(loaded, model, inputs=torch.tensor([[5, 0, 7]] if name == "llama" else [[5, 7]]))


@pytest.mark.parametrize(
    "settings",
    [
        dict(do_sample=True),
        dict(do_sample=True, temperature=3.0, top_k=7),
        dict(do_sample=True, temperature=4.0, top_k=None, top_p=0.6),
        dict(do_sample=True, temperature=4.0, min_p=0.3, renormalize_logits=True),
        dict(repetition_penalty=5.0),
        dict(no_repeat_ngram_size=1),
        dict(
            encoder_no_repeat_ngram_size=1,
            input_ids=torch.arange(4, 100, 8).view(2, 6),
            suppress_tokens=[*range(5, 90, 2)],
        ),
        dict(no_repeat_ngram_size=2, suppress_tokens=list(range(8, 100)), min_new_tokens=14),
        dict(bad_words_ids=[[4], [5, 6], [6, 6], [2]], suppress_tokens=list(range(8, 100))),
        dict(begin_suppress_tokens=list(range(3, 99)), forced_eos_token_id=9),
        dict(eos_token_id=list(range(40, 60)), pad_token_id=3),
        dict(eos_token_id=list(range(20, 90)), min_length=11),
        dict(max_new_tokens=None, max_length=9),
        dict(eos_token_id=torch.arange(40, 60), logits_processor=[]),
    ],
    ids=lambda settings: ",".join(settings),
)
def test_settings_act_as_in_eager(settings):
    model, generator = pair("llama")
    given = prompts() | {"max_new_tokens": 14}
    text = assert_as_eager(generator, model, **given | settings)
    assert text.tolist() != generator.generate(**given).tolist()


@pytest.mark.slow
def test_an_encoder_decoders_first_tokens():
    model, generator = pair("t5")
    assert_as_eager(generator, model, **prompts(24), forced_bos_token_id=9, max_new_tokens=4)
    assert_as_eager(generator, model, **prompts(), decoder_input_ids=torch.tensor([[7, 8], [9, 4]]), max_new_tokens=4)
    with pytest.raises(fxhlo.InputError, match="max_source_length=24"):
        generator.generate(**prompts(25))


@pytest.mark.slow
def test_whisper_detects_the_language_or_takes_it():
    model = tiny("whisper")
    own = dict(lang_to_id={"<|en|>": 90, "<|fr|>": 91, "<|de|>": 92}, task_to_id={"translate": 93, "transcribe": 94})
    vars(model.generation_config).update(own, no_timestamps_token_id=99, _from_model_config=False, is_multilingual=True)
    generator, sound = fxhlo.export_generator(model, batch=2, max_length=24), torch.randn(2, 4, 12)
    with compiling_quickly():
        for given in ({}, dict(language="french"), dict(language=["de", "en"], task="translate", max_new_tokens=5)):
            assert assert_as_eager(generator, model, input_features=sound, **given).numel()
    with pytest.raises(fxhlo.UnsupportedError, match="return_timestamps"):
        generator.generate(sound, return_timestamps=True)
    with pytest.raises(fxhlo.UnsupportedError, match="13 frames"):
        generator.generate(torch.randn(2, 4, 13))


def test_what_is_not_implemented_is_refused(monkeypatch):
    _, generator = pair("llama")
    for setting in (
        dict(num_beams=2),
        dict(do_sample=True, typical_p=0.5),
        dict(logits_processor=[max]),
        dict(tpo_k=3),
    ):
        with pytest.raises(fxhlo.UnsupportedError, match=[*setting][-1]):
            generator.generate(**prompts(), **setting)
    monkeypatch.setitem(generator.generation_config, "num_beams", 4)
    with pytest.raises(fxhlo.UnsupportedError, match="the model's config sets; pass num_beams=1"):
        generator.generate(**prompts())
    assert generator.generate(**prompts(), num_beams=1, max_new_tokens=1).shape == (2, 7)


def test_every_setting_of_transformers_is_implemented_idle_or_refused():
    from transformers import GenerationConfig

    from fxhlo.generation import settings

    known = {*vars(settings.Settings()), *settings._WITHOUT_EFFECT, *settings._NOT_IMPLEMENTED}
    names = {name for name in vars(GenerationConfig()) if not name.startswith("_")} - {"transformers_version"}
    assert names - known == set(settings._NOT_IMPLEMENTED_FOR_SAMPLING)


def test_a_cache_that_would_overflow():
    model, generator = pair("llama")
    given = prompts() | dict(suppress_tokens=[2])
    assert assert_as_eager(generator, model, **given, max_new_tokens=18).shape == (2, 24)
    for more in (dict(max_new_tokens=19), dict(max_new_tokens=99, min_new_tokens=19), prompts(24)):
        with pytest.raises(fxhlo.InputError, match="max_length=24"):
            generator.generate(**given | more)
    generator.reset()
    for _ in range(24):
        generator["decode"](torch.ones(2, 1, dtype=torch.long))
    with pytest.raises(fxhlo.InputError, match="max_length=24"):
        generator["decode"](torch.ones(2, 1, dtype=torch.long))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict(input_ids=torch.ones(3, 2, dtype=torch.long)), "batch=2"),
        (dict(input_ids=torch.ones(2, 2)), "expected integers"),
        (dict(input_ids=[[1]]), "got a list"),
        (dict(input_ids=torch.tensor([[5, 100]])), "out of range"),
        (dict(input_ids=torch.tensor([[5, 6]]), attention_mask=torch.tensor([[1, 0]])), "ends in padding"),
        (dict(input_ids=torch.tensor([[5, 6]]), max_new_tokens=0), "max_new_tokens"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(fxhlo.InputError, match=message):
        pair("llama")[1].generate(**given)


def test_nothing_compiles_after_the_first_token_and_the_cache_is_not_copied():
    generator, counts = fxhlo.export_generator(tiny("llama"), batch=2, max_length=24), []

    class Watcher:
        def put(self, tokens):
            counts.append(sum(len(each._runtime.executables) for each in generator.values()))

        def end(self):
            counts.append(None)

    generator.generate(**prompts(), max_new_tokens=3, min_new_tokens=3, streamer=Watcher())
    assert counts[1:] == [2, 2, 2, None]
    compiled = generator["decode"].compiled_text(torch.ones(2, 1, dtype=torch.long))
    large = set(re.findall(r"= f32\[2,1,24,8\]\S* ([\w-]+)\(", compiled))
    assert large - {"parameter", "bitcast", "fusion"} in ({"scatter"}, {"scatter", "dynamic-update-slice"})


@pytest.mark.slow
def test_a_model_that_needs_lengths_as_python_numbers():
    model = tiny("bart")
    for part in (model.model.encoder, model.model.decoder):
        part.layernorm_embedding.register_forward_hook(lambda _, args, x: x.view(len(x), int(x.shape[1]), -1))
    generator = fxhlo.export_generator(model, batch=2, max_length=12)
    assert (generator.layout.chunk, generator["encode"].signature.inputs[0].shape) == (1, (2, 12))
    assert_as_eager(generator, model, **prompts(), decoder_input_ids=torch.tensor([[7, 8], [9, 4]]), max_new_tokens=6)


def test_models_that_a_generator_cannot_follow():
    with pytest.raises(fxhlo.UnsupportedError, match="keeps a list"):
        fxhlo.export_generator(tiny("rwkv"))
    dynamic = dict(rope_type="dynamic", factor=2.0, rope_theta=100.0)
    with pytest.raises(fxhlo.UnsupportedError, match="max_length of at most 16"):
        fxhlo.export_generator(tiny("llama", rope_parameters=dynamic, max_position_embeddings=16), max_length=17)
    with pytest.raises(fxhlo.UnsupportedError, match="logits then differ"):  # only eager's cache has this window
        fxhlo.export_generator(tiny("llama", sliding_window=130), max_length=140)
    with pytest.raises(ValueError, match="training mode"):
        fxhlo.export_generator(tiny("llama").train())
    with pytest.raises(TypeError, match="can generate"):
        fxhlo.export_generator(tiny("llama").model)


def test_a_model_that_keeps_something_outside_its_cache_is_refused():
    model = tiny("llama")
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * module.calls[0].add_(1))
    model.lm_head.calls = [torch.zeros(())]
    with pytest.raises(fxhlo.UnsupportedError, match="logits then differ"):
        fxhlo.export_generator(model)
