"""Example inputs for a `transformers` model, from its `forward`, its configuration and its image processor.

The names of the parameters say which media a model takes. Each medium has a few usual forms, which are tried on the
model in eager until it runs.
"""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import transformers

from fxhlo_tools.model import Model
from fxhlo_tools.sources import examples, hub_others, hub_text
from fxhlo_tools.sources.examples import Keywords, Maker, Sizes
from fxhlo_tools.sources.hub_images import Images
from fxhlo_tools.sources.hub_sound import Sound
from fxhlo_tools.sources.hub_text import Text

# The names of the input that holds each medium, the usual one first
_MEDIA = {
    "image": ("pixel_values", "image_pixel_values", "flattened_patches", "image_patches"),
    "video": ("pixel_values_videos",),
    "audio": ("input_features", "input_values", "audio_input_features", "audio_mel", "audio_values"),
}
_WORDS = {"image": "images", "video": "video", "audio": "sound"}
# Inputs that are optional, but without which a part of the model would not run
_WANTED = re.compile(
    r"bbox|global_attention_mask|static_\w+_features|future_(values|time_features)|visual_(feats|pos|embeds)"
    r"|decoder_input_values|states|actions|rewards|returns_to_go|timesteps"
)
_MISMATCH = re.compile(r"(?:tokens:? \d+,? features:? |value tensor of shape \[)(\d+)")
_MOST_CALLS = 100


class Form(NamedTuple):
    """One way to give a model a medium."""

    make: Callable[[Sizes], Keywords]
    sizes: Sizes
    places: int = 2  # that it takes in each row of text


class Choice(NamedTuple):
    """One way to call a model."""

    forms: dict[str, Form]
    text: Text | None
    others: list[str]  # the inputs that are no medium
    channels_first: bool  # in those of them that are features
    counts: dict[str, int]  # of each medium's places in a row of text


def with_parts(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            yield from with_parts(part)


def _sizes_of(forms: Iterable[Form], length: int = 16) -> Sizes:
    sizes = {"batch": 2, "length": length, "decoder_length": 8}
    return sizes | {name: size for form in forms for name, size in form.sizes.items()}


def with_example(module: Any, source: str, note: Callable[[str], None], processor: Callable[[], Any]) -> Model:
    """`processor` gives the model's image processor, or raises."""
    search = _Search(module, functools.cache(processor))
    whole = search.media()
    for media, omission in search.attempts(whole):
        for choice in itertools.islice(search.choices(media), _MOST_CALLS):
            if model := search.fitted(choice):
                if omission:
                    note(f"{source}: {omission}.")
                if idle := search.idle_parts():
                    note(f"{source}: the example does not reach its {', '.join(idle)}.")
                return model
    raise search.maker.refusal(source, f" that holds its {' and '.join(map(_WORDS.__getitem__, whole))}" * bool(whole))


class _Search:
    def __init__(self, module: Any, processor: Callable[[], Any]) -> None:
        self._module, self._processor = module, processor
        self.maker = Maker(module, with_parts(module.config))
        self._takes_text = "input_ids" in self.maker.accepted

    def media(self) -> dict[str, str]:
        """The input for each medium that the model has an encoder for."""
        maker, media = self.maker, {}
        for medium, names in _MEDIA.items():
            keys = [name for name in names if name in maker.accepted]
            tower = "audio_config" if medium == "audio" else "vision_config"
            if keys and getattr(self._module.config, tower, True) is not None:
                media[medium] = min(keys, key=lambda key: key not in (self._module.main_input_name, *maker.required))
        if "grid_thw" in maker.accepted:  # a vision tower alone, whatever it calls its pixels
            media["image"] = maker.accepted[0]
        return media

    def attempts(self, media: dict[str, str]) -> Iterator[tuple[dict[str, str], str]]:
        """All the media, and then fewer, with the reason."""
        yield media, ""
        if {"image", "video"} <= media.keys():  # video mostly goes through the tower for images
            stills = {medium: key for medium, key in media.items() if medium != "video"}
            yield stills, "no example is known that holds video beside images, so it is given no video"
        if lost := [medium for medium in media if hub_text.lacks_placeholder(self.maker, medium)]:
            words = " and ".join(map(_WORDS.__getitem__, lost))
            rest = {medium: key for medium, key in media.items() if medium not in lost}
            yield rest, f"it is given no {words}, since the token that holds their place is outside its vocabulary"

    def choices(self, media: dict[str, str]) -> Iterator[Choice]:
        """The likeliest first."""
        maker = self.maker
        texts: list[Text | None] = [*hub_text.forms(maker)] if self._takes_text else [None]
        if media.keys() == {"audio"} and self._module.config.is_encoder_decoder and not maker.setting("text_encoder"):
            texts = [None]  # its one encoder takes either sound or text
        required = [name for name in maker.required if name not in ("input_ids", *media.values())]
        if not (maker.required or media or self._takes_text):
            required = maker.accepted[:1]
        wanted = [name for name in maker.accepted if name not in required and self._is_wanted(name)]
        lists = [required + wanted, required] if wanted else [required]
        orders = (False, True) if required and not media else (False,)
        each_medium = [self._forms(medium, key, texts[0] is not None) for medium, key in media.items()]
        # By the sum of their ranks, so that no medium's later forms wait for all of another's.
        for ranked in sorted(itertools.product(*map(enumerate, each_medium)), key=lambda row: sum(at for at, _ in row)):
            forms = {medium: form for medium, (_, form) in zip(media, ranked)}
            for text, others, order in itertools.product(texts, lists, orders):
                placed = [medium for medium in forms if text and self._has_places(medium)]
                yield Choice(forms, text, others, order, {medium: forms[medium].places for medium in placed})

    def _is_wanted(self, name: str) -> bool:
        is_queried = name == "encoder_hidden_states" and "query_embeds" in self.maker.required
        has_languages = name == "lang_ids" and self.maker.setting("languages", "num_languages")
        return bool(_WANTED.fullmatch(name) or is_queried or has_languages)

    def _forms(self, medium: str, key: str, has_text: bool) -> list[Form]:
        """The first is the one that the model's encoder for this medium takes, if that can be asked."""
        if medium == "audio":
            forms = [Form(*each) for each in Sound(self.maker, key, "sound_length" if has_text else "length").forms()]
        else:
            images = Images(self.maker, key, medium == "video", self._processor)
            forms = [Form(make, images.sizes) for make in images.forms()]
        forms = [each for form in forms for each in self._with_and_without_descriptions(form, key)]
        if medium == "image":
            forms.append(Form(images.processed, images.sizes))
        for at, form in enumerate(forms) if has_text and self._has_places(medium) else ():
            with contextlib.suppress(Exception):
                count = self._count(medium, form, _sizes_of([form]))
                return [each._replace(places=count) for each in forms[at:] + forms[:at]]
        return forms

    def _with_and_without_descriptions(self, form: Form, key: str) -> Iterator[Form]:
        def keeping(names: list[str], sizes: Sizes) -> Keywords:
            return {name: value for name, value in form.make(sizes).items() if name in names and value is not None}

        full, bare = self.maker.accepted, [key, *self.maker.required]
        yield form._replace(make=functools.partial(keeping, full))
        if keeping(full, _sizes_of([form])).keys() - bare:
            yield form._replace(make=functools.partial(keeping, bare))

    def _has_places(self, medium: str) -> bool:
        is_marked = f"{medium}_embeds_position_mask" in self.maker.accepted
        return is_marked or hub_text.placeholder(self.maker, medium) is not None

    def _count(self, medium: str, form: Form, sizes: Sizes) -> int:
        """How many features the model's encoder makes of one row."""
        name = f"get_{medium}_features"
        encode = next(getattr(each, name) for each in self._module.modules() if hasattr(each, name))
        parameters = list(inspect.signature(encode).parameters)

        def arguments() -> Keywords:
            first, *rest = form.make(sizes | {"batch": 2}).items()
            return {parameters[0]: first[1]} | {key: value for key, value in rest if key in parameters}

        features = self.maker.call(encode, arguments)
        tensors = examples.tensors_in(getattr(features, "pooler_output", features))
        return sum(each.numel() // each.shape[-1] for each in tensors) // 2

    def fitted(self, choice: Choice) -> Model | None:
        """The model with such inputs, if it runs. Where it counts other places than they have, its count is tried."""
        width = self.maker.setting("hidden_size", within=[hub_text.text_config(self.maker)], default=1)
        for _ in range(1 + 2 * len(choice.counts)):
            sizes, recipe = self._sizes(choice), functools.partial(self._inputs, choice)
            if (error := self.maker.failure_of(functools.partial(recipe, sizes))) is None:
                return examples.as_model(self._module, functools.partial(self._recounted, choice), sizes, recipe)
            named = [medium for medium in choice.counts if medium in str(error).lower()] or [*choice.counts]
            if not (named and (mismatch := _MISMATCH.search(str(error)))):
                return None
            count = int(mismatch[1]) // sizes["batch"]
            if count % width == 0 and count // width != choice.counts[named[0]]:  # some count every number
                count //= width
            choice = choice._replace(counts=choice.counts | {named[0]: count})
        return None

    def _recounted(self, choice: Choice, sizes: Sizes) -> Keywords:
        resized = [each for each in choice.counts if not choice.forms[each].sizes.items() <= sizes.items()]
        counts = {medium: self._count(medium, choice.forms[medium], sizes) for medium in resized}
        return self._inputs(choice._replace(counts=choice.counts | counts), sizes)

    def _sizes(self, choice: Choice) -> Sizes:
        limit = self.maker.setting("max_position_embeddings", default=0)
        length = min(16, limit) if limit > 0 and not choice.counts else 16
        return _sizes_of(choice.forms.values(), length + len(hub_text.places(self.maker, choice.counts)))

    def _inputs(self, choice: Choice, sizes: Sizes) -> Keywords:
        maker = self.maker
        maker.restart()
        inputs = choice.text.encoders(sizes, choice.counts) if choice.text else {}
        for form in choice.forms.values():
            inputs |= form.make(sizes)
        if "decoder_input_ids" in maker.accepted and not maker.setting("use_decoder_only_language_model"):
            # Images, or a spectrogram of fixed length, leave the decoder's text as the only thing with a length.
            is_second = choice.text or any("length" in form.sizes for form in choice.forms.values())
            length = sizes["decoder_length" if is_second else "length"]
            inputs["decoder_input_ids"] = (choice.text or Text(maker)).decoders(sizes["batch"], length)
        for name in choice.others:
            if name not in inputs:
                inputs[name] = hub_others.example(maker, name, sizes, choice.channels_first)
        return {name: inputs[name] for name in maker.accepted if inputs.get(name) is not None}

    def idle_parts(self) -> list[str]:
        """The models inside this one that the last call has passed by."""
        modules = self._module.named_modules()
        parts = {name: each for name, each in modules if isinstance(each, transformers.PreTrainedModel)}
        idle = [name for name, part in parts.items() if self.maker.called.isdisjoint(part.modules())]
        return [name for name in idle if not name.startswith(tuple(f"{each}." for each in idle))]
