"""Example inputs for a `transformers` model, from its `forward`, its configuration and its image processor.

The names of the parameters say which media a model takes. Each medium has a few usual forms, which are tried on the
model in eager until it runs.
"""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

from fxhlo_tools.errors import CommandError, first_line
from fxhlo_tools.model import Model
from fxhlo_tools.sources import examples, hub_text
from fxhlo_tools.sources.examples import Keywords, Maker, Sizes
from fxhlo_tools.sources.hub_images import Images
from fxhlo_tools.sources.hub_sound import Sound

# The names of the input that holds each medium, the usual one first
_MEDIA = {
    "image": ("pixel_values", "image_pixel_values", "flattened_patches", "image_patches"),
    "video": ("pixel_values_videos",),
    "audio": ("input_features", "input_values", "audio_input_features", "audio_mel", "audio_values"),
}
_WORDS = {"image": "images", "video": "video", "audio": "sound"}
# Inputs that are optional, but without which a part of the model would not run
_WANTED = re.compile(
    r"bbox|global_attention_mask|static_\w+_features|future_time_features|visual_(feats|pos|embeds)"
    r"|states|actions|rewards|returns_to_go|timesteps"
)
_MOST_CALLS = 60


class Form(NamedTuple):
    """One way to give a model a medium."""

    make: Callable[[Sizes], Keywords]
    sizes: Sizes
    count: int | None = None  # of the places that it takes in each row of text


def with_parts(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            yield from with_parts(part)


def with_example(module: Any, source: str, note: Callable[[str], None], processor: Callable[[], Any]) -> Model:
    """`processor` gives the model's image processor, or raises."""
    search = _Search(module, functools.cache(processor))
    # Video mostly goes through the tower for images, so a model is still whole without it.
    attempts = [search.media]
    if {"image", "video"} <= search.media.keys():
        attempts.append({medium: key for medium, key in search.media.items() if medium != "video"})
    for media in attempts:
        if model := search.run(media):
            if media != search.media:
                note(f"{source}: no example is known for its video, so it is given none.")
            if search.idle:
                note(f"{source}: the example does not reach its {', '.join(search.idle)}.")
            return model
    holds = f" that holds its {' and '.join(_WORDS[each] for each in search.media)}" if search.media else ""
    raise CommandError(
        f"{source}: no example input is known for {type(module).__name__}{holds} ({search.failure}); "
        "return the model and its inputs from a function, and name that as file.py:function"
    )


class _Search:
    def __init__(self, module: Any, processor: Callable[[], Any]) -> None:
        self._module, self._processor = module, processor
        self._maker = maker = Maker(module, with_parts(module.config))
        self.media = {
            medium: min(keys, key=lambda key: key not in (module.main_input_name, *maker.required))
            for medium, names in _MEDIA.items()
            if (keys := [name for name in names if name in maker.accepted])
        }
        if "grid_thw" in maker.accepted:  # a vision tower alone, whatever it calls its pixels
            self.media["image"] = maker.accepted[0]
        self._has_text = "input_ids" in maker.accepted
        self.idle: list[str] = []
        self.failure = ""
        self._furthest = -1

    def run(self, media: dict[str, str]) -> Model | None:
        choices = [self._forms(medium, key) for medium, key in media.items()]
        for forms in itertools.islice(itertools.product(*choices), _MOST_CALLS):
            chosen = dict(zip(media, forms))
            for extras in self._extras():
                if model := self._fitted(chosen, extras):
                    return model
        return None

    def _extras(self) -> list[list[str]]:
        """The further inputs to try: those that are wanted, and then only those that are required."""
        maker, extras = self._maker, list(self._maker.required)
        if not (extras or self.media or self._has_text):
            extras = [name for name in maker.accepted[:1] if name != "attention_mask"]
        wanted = [name for name in maker.accepted if _WANTED.fullmatch(name) and name not in extras]
        return [extras + wanted, extras] if wanted else [extras]

    def _forms(self, medium: str, key: str) -> list[Form]:
        """Those that the model's encoder for this medium takes, if it can be asked."""
        if medium == "audio":
            length = "sound_length" if self._has_text else "length"
            forms = [Form(*each) for each in Sound(self._maker, key, length).forms()]
        else:
            images = Images(self._maker, key, medium == "video", self._processor)
            forms = [Form(make, images.sizes) for make in images.forms()]
        forms = [each for form in forms for each in self._with_and_without_descriptions(form, key)]
        if not self._has_places(medium):
            return forms
        for at, form in enumerate(forms):
            with contextlib.suppress(Exception):
                return [form._replace(count=self._count(medium, form, form.sizes)), *forms[at + 1 :], *forms[:at]]
        return forms

    def _with_and_without_descriptions(self, form: Form, key: str) -> Iterator[Form]:
        def keeping(names: list[str], sizes: Sizes) -> Keywords:
            return {name: value for name, value in form.make(sizes).items() if name in names and value is not None}

        def keys(names: list[str]) -> set[str]:
            return set(keeping(names, form.sizes | {"batch": 1}))

        full, bare = self._maker.accepted, [key, *self._maker.required]
        yield form._replace(make=functools.partial(keeping, full))
        with contextlib.suppress(Exception):  # there may be no processor
            if keys(full) != keys(bare):
                yield form._replace(make=functools.partial(keeping, bare))

    def _has_places(self, medium: str) -> bool:
        return self._has_text and hub_text.placeholder(self._maker, medium) is not None

    def _count(self, medium: str, form: Form, sizes: Sizes) -> int:
        """How many features the model's encoder makes of one row."""
        name = f"get_{medium}_features"
        encode = getattr(self._module if hasattr(self._module, name) else self._module.base_model, name)
        parameters = list(inspect.signature(encode).parameters)

        def arguments() -> Keywords:
            first, *rest = form.make(sizes | {"batch": 2}).items()
            return {parameters[0]: first[1]} | {key: value for key, value in rest if key in parameters}

        features = self._maker.call(encode, arguments)
        tensors = examples.tensors_in(getattr(features, "pooler_output", features))
        return sum(each.numel() // each.shape[-1] for each in tensors) // 2

    def _fitted(self, forms: dict[str, Form], extras: list[str]) -> Model | None:
        """The model with these forms, if it runs. Where it counts other places than they have, its count is tried."""
        counts = {medium: form.count or 1 for medium, form in forms.items() if self._has_places(medium)}
        for _ in range(1 + 2 * len(counts)):
            sizes = self._sizes(forms, counts)
            recipe = functools.partial(self._inputs, forms, extras, counts)
            if (error := self._failure(functools.partial(recipe, sizes))) is None:
                recounting = functools.partial(self._recounted, forms, extras, counts, sizes)
                return examples.as_model(self._module, recounting, sizes, recipe)
            mismatch = re.search(r"tokens:? (\d+),? features:? (\d+)", str(error))
            given, wanted = map(int, mismatch.groups()) if mismatch else (0, 0)
            named = [medium for medium in counts if medium in str(error).lower()] or list(counts)
            if not (wrong := [medium for medium in named if counts[medium] * sizes["batch"] == given]):
                return None
            counts = counts | {wrong[0]: wanted // sizes["batch"] if wanted != given else 0}
        return None

    def _recounted(
        self, forms: dict[str, Form], extras: list[str], counts: dict[str, int], default: Sizes, sizes: Sizes
    ) -> Keywords:
        counts = dict(counts)
        for medium in counts:
            if any(sizes[name] != default[name] for name in forms[medium].sizes):
                counts[medium] = self._count(medium, forms[medium], sizes)
        return self._inputs(forms, extras, counts, sizes)

    def _sizes(self, forms: dict[str, Form], counts: dict[str, int]) -> Sizes:
        limit = self._maker.setting("max_position_embeddings", default=0)
        length = (min(16, limit) if limit > 0 and not counts else 16) + len(hub_text.places(self._maker, counts))
        sizes = {"batch": 2, "length": length, "decoder_length": 8}
        return sizes | {name: size for form in forms.values() for name, size in form.sizes.items()}

    def _inputs(self, forms: dict[str, Form], extras: list[str], counts: dict[str, int], sizes: Sizes) -> Keywords:
        maker, inputs = self._maker, {}
        maker.restart()
        if self._has_text:
            inputs |= hub_text.text(maker, sizes, counts)
        for form in forms.values():
            inputs |= form.make(sizes)
        if "decoder_input_ids" in maker.accepted and self._decodes():
            # Images, or a spectrogram of fixed length, leave the decoder's text as the only thing with a length.
            is_second = self._has_text or any("length" in form.sizes for form in forms.values())
            length = sizes["decoder_length" if is_second else "length"]
            inputs["decoder_input_ids"] = hub_text.ids(maker, sizes["batch"], length, is_decoders=True)
        inputs |= {name: hub_text.other(maker, name, sizes) for name in extras if name not in inputs}
        return {name: inputs[name] for name in maker.accepted if inputs.get(name) is not None}

    def _decodes(self) -> bool:
        return not getattr(self._module.config, "use_decoder_only_language_model", False)

    def _failure(self, make: Callable[[], Keywords]) -> Exception | None:
        """The error of the call that got furthest is the one to show."""
        called: set[torch.nn.Module] = set()
        try:
            with torch.nn.modules.module.register_module_forward_pre_hook(lambda each, _: called.add(each)):
                self._maker.call(self._module, make)
        except Exception as error:
            if len(called) > self._furthest:
                self._furthest, self.failure = len(called), f"{type(error).__name__}: {first_line(error)}"
            return error
        parts = {name: each for name, each in self._module.named_modules() if isinstance(each, transformers.PreTrainedModel)}  # fmt: skip
        idle = [name for name, part in parts.items() if called.isdisjoint(part.modules())]
        self.idle = [name for name in idle if not name.startswith(tuple(f"{each}." for each in idle))]
        return None
