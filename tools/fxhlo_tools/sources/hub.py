"""`hf:NAME`: a `transformers` model from the Hugging Face Hub or a folder, as its own class and unpatched."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from fxhlo_tools.errors import CommandError, UsageError, first_line
from fxhlo_tools.flags import Place
from fxhlo_tools.model import Axis, Inputs, Model
from fxhlo_tools.terminal import Terminal

# An input's shape. Axes that a user may set or make dynamic have a name.
Shape = tuple[str | int, ...]


def load(name: str, dtype: str | None, terminal: Terminal) -> Model:
    module = _pretrained(name, dtype, terminal)
    shapes, sizes = _input_shapes(module)
    if not shapes:
        raise CommandError(
            f"hf:{name}: no example input is known for {type(module).__name__}; "
            "return the model and its inputs from a function, and name that as file.py:function"
        )

    def make_inputs(sizes: dict[str, int]) -> Inputs:
        generator = torch.Generator().manual_seed(0)
        concrete = {key: [sizes[n] if isinstance(n, str) else n for n in shape] for key, shape in shapes.items()}
        return (), {key: _example(module, key, shape, generator) for key, shape in concrete.items()}

    axes = {Place(key, i): Axis(n) for key, shape in shapes.items() for i, n in enumerate(shape) if isinstance(n, str)}
    return Model(module, *make_inputs(sizes), axes=axes, make_inputs=make_inputs)


def _pretrained(name: str, dtype: str | None, terminal: Terminal) -> Any:
    location = Path(name).expanduser()  # a shell leaves the ~ of hf:~/model alone
    if not name or location.is_file():
        raise UsageError(f"hf:{name}: expected a name on the Hugging Face Hub or a model's folder")
    if location.is_dir() and not (location / "config.json").is_file():
        raise UsageError(f"hf:{name}: the folder has no config.json")
    if not location.is_dir() and name.startswith((".", "/", "~")):
        raise UsageError(f"hf:{name}: no such folder")
    source = str(location) if location.is_dir() else name
    # These bars show a download's progress.
    bars = transformers.utils.logging
    bars.enable_progress_bar() if terminal.shows_progress else bars.disable_progress_bar()
    torch.manual_seed(0)
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        for part in _with_parts(config):
            if hasattr(part, "use_cache"):
                part.use_cache = False  # a cache object is not something that torch.export can return
        architecture = getattr(transformers, next(iter(config.architectures or ()), ""), transformers.AutoModel)
        module, loading = architecture.from_pretrained(
            source, config=config, dtype=dtype or "auto", output_loading_info=True
        )
    except ImportError as error:  # its text ends with the install command
        raise CommandError(f"hf:{name}: {' '.join(str(error).split())}") from error
    except Exception as error:
        raise UsageError(f"hf:{name}: cannot load it: {first_line(error)}") from error
    if missing := sorted(loading["missing_keys"]):
        terminal.note(f"hf:{name} lacks {len(missing)} of its weights, such as {missing[0]}; those are random.")
    return module.eval()


def _with_parts(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            yield from _with_parts(part)


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these settings that the configuration, or a part of it, has."""
    values = (getattr(part, name, None) for part in _with_parts(config) for name in names)
    return next((value for value in values if value is not None), default)


def _input_shapes(module: Any) -> tuple[dict[str, Shape], dict[str, int]]:
    """The inputs of one ordinary call, and the default for each named size."""
    config, accepted = module.config, inspect.signature(module.forward).parameters
    wanted = {module.main_input_name} if isinstance(module.main_input_name, str) else set(module.main_input_name)
    if not wanted <= accepted.keys():  # not every class overrides the default name
        wanted = set(list(accepted)[:1])
    if {"text_config", "vision_config"} <= config.sub_configs.keys() and not module.can_generate():
        wanted |= {"input_ids", "pixel_values"}  # a pair of encoders, such as CLIP, needs both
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
