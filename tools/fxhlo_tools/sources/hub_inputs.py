"""Example inputs for a `transformers` model, from its configuration. They reach every part of it."""

import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers

from fxhlo_tools.errors import CommandError, UsageError, first_line
from fxhlo_tools.flags import Place
from fxhlo_tools.model import Axis, Inputs, Model

# An input's shape. Axes that a user may set or make dynamic have a name.
Shape = tuple[str | int, ...]

# The names of the inputs that hold each medium.
_MEDIA = {
    "text": r"input_ids",
    "images": r"\w*pixel_values\w*|\w+_patches",
    "sound": r"input_values|input_features|audio_(values|features|input_features)",
}


def with_example(module: Any, source: str) -> Model:
    def refusal(cause: str) -> CommandError:
        return CommandError(
            f"{source}: no example input is known for {type(module).__name__}{cause}; "
            "return the model and its inputs from a function, and name that as file.py:function"
        )

    shapes, sizes = _input_shapes(module)
    if not shapes:
        raise refusal("")
    if lacking := _media(inspect.signature(module.forward).parameters) - _media(shapes):
        raise refusal(f" that holds its {' and '.join(sorted(lacking))}")
    has_places = {"input_ids", "pixel_values"} <= shapes.keys() and _image_token(module) is not None

    def examples(sizes: dict[str, int]) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        concrete = {key: [sizes[n] if isinstance(n, str) else n for n in shape] for key, shape in shapes.items()}
        return {key: _example(module, key, shape, generator) for key, shape in concrete.items()}

    def make_inputs(sizes: dict[str, int]) -> Inputs:
        inputs = examples(sizes)
        if has_places:
            _place_images(module, inputs)
        return (), inputs

    try:
        if has_places:
            sizes["length"] += _tokens_per_image(module, examples(sizes)["pixel_values"])
        inputs = make_inputs(sizes)
        idle = _idle_parts(module, inputs[1]) if len(_media(shapes)) > 1 else []
    except Exception as error:
        raise refusal(f", as it takes no plain text and image ({first_line(error)})") from error
    if idle:
        raise refusal(f" that reaches its {idle[0]}")
    axes = {Place(key, i): Axis(n) for key, shape in shapes.items() for i, n in enumerate(shape) if isinstance(n, str)}
    return Model(module, *inputs, axes=axes, make_inputs=make_inputs)


def _media(names: Iterable[str]) -> set[str]:
    return {medium for name in names for medium, pattern in _MEDIA.items() if re.fullmatch(pattern, name)}


def _idle_parts(module: Any, inputs: dict[str, torch.Tensor]) -> list[str]:
    """The models inside this one that a call passes by."""
    called = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda each, _: called.add(each)), torch.no_grad():
        module(**inputs)
    parts = [(name, each) for name, each in module.named_modules() if isinstance(each, transformers.PreTrainedModel)]
    return [name for name, part in parts if called.isdisjoint(part.modules())]


def _image_token(module: Any) -> int | None:
    """The id that holds a place in the text for a piece of an image, as in LLaVA."""
    return getattr(module.config, "image_token_id", None)


def _tokens_per_image(module: Any, images: torch.Tensor) -> int:
    owner = module if hasattr(module, "get_image_features") else module.base_model
    with torch.no_grad():
        features = owner.get_image_features(images[:1])
    first = getattr(features, "pooler_output", features)[0]
    return first.numel() // first.shape[-1]


def _place_images(module: Any, inputs: dict[str, torch.Tensor]) -> None:
    """Each row starts with its image."""
    ids, token, count = inputs["input_ids"], _image_token(module), _tokens_per_image(module, inputs["pixel_values"])
    if ids.shape[1] < count:
        raise UsageError(f"the length must be at least {count}, the tokens that an image takes")
    ids[ids == token] -= 1
    ids[:, :count] = token


def with_parts(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            yield from with_parts(part)


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these settings that the configuration, or a part of it, has."""
    values = (getattr(part, name, None) for part in with_parts(config) for name in names)
    return next((value for value in values if value is not None), default)


def _input_shapes(module: Any) -> tuple[dict[str, Shape], dict[str, int]]:
    """The inputs of one ordinary call, and the default for each named size."""
    config, accepted = module.config, inspect.signature(module.forward).parameters
    wanted = {module.main_input_name} if isinstance(module.main_input_name, str) else set(module.main_input_name)
    if not wanted <= accepted.keys():  # not every class overrides the default name
        wanted = set(list(accepted)[:1])
    wanted |= accepted.keys() & {"input_ids", "pixel_values"}  # CLIP and LLaVA take both
    shapes: dict[str, Shape] = {}
    sizes = {"batch": 2, "length": 16, "decoder_length": 8}

    if "input_ids" in wanted:
        sizes["length"] = min(sizes["length"], max(_setting(config, "max_position_embeddings", default=16), 0) or 16)
        shapes["input_ids"] = shapes["attention_mask"] = ("batch", "length")
    if "pixel_values" in wanted:
        side = _setting(config, "image_size", default=224)
        sizes["height"], sizes["width"] = (side, side) if isinstance(side, int) else side[-2:]
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        shapes["pixel_values"] = ("batch", *frames, _setting(config, "num_channels", default=3), "height", "width")
    if wanted & {"input_values", "input_features"}:
        key = "input_values" if "input_values" in wanted else "input_features"
        shapes[key], sizes["length"] = _audio_shape(config, key)
    if shapes and config.is_encoder_decoder:
        # A spectrogram of fixed length leaves the text as the only thing with a length.
        length = "decoder_length" if any("length" in shape for shape in shapes.values()) else "length"
        shapes["decoder_input_ids"] = ("batch", length)
    return {key: shape for key, shape in shapes.items() if key in accepted}, sizes


def _audio_shape(config: Any, key: str) -> tuple[Shape, int]:
    bins = _setting(config, "num_mel_bins")
    if key == "input_features" and bins and (positions := _setting(config, "max_source_positions")):
        return ("batch", bins, 2 * positions), 16  # Whisper's kind takes one fixed window
    if features := bins or _setting(config, "input_feat_per_channel", "feature_projection_input_dim"):
        return ("batch", "length", features), _setting(config, "max_length", default=100)
    channels = [config.audio_channels] if hasattr(config, "audio_channels") else []
    return ("batch", *channels, "length"), 16_000  # one second of sound


def _example(module: Any, key: str, shape: list[int], generator: torch.Generator) -> torch.Tensor:
    if key == "attention_mask":
        # The last row is padded by a quarter, since a mask of ones would hide a fault in masking.
        mask = torch.ones(shape, dtype=torch.int64)
        mask[-1:, max(shape[1] * 3 // 4, 1) :] = 0
        return mask
    if key.endswith("input_ids"):
        text = module.config.get_text_config(decoder=key == "decoder_input_ids" or None)
        vocabulary = _setting(text, "vocab_size", default=256)
        # Special tokens, which change what some models do, gather at the two ends of a vocabulary.
        return torch.randint(vocabulary // 10, vocabulary - vocabulary // 10, shape, generator=generator)
    return torch.randn(shape, generator=generator).to(module.dtype)
