"""`hf:NAME` for a component of a `diffusers` pipeline: a UNet, a transformer, an autoencoder or a ControlNet."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from fxhlo_tools.errors import UsageError, first_line
from fxhlo_tools.model import Model
from fxhlo_tools.sources import examples
from fxhlo_tools.sources.examples import Keywords, Maker, Sizes
from fxhlo_tools.sources.hub_location import OWN_CODE, Location
from fxhlo_tools.terminal import Terminal

# The axes of the first input. A tuple of them is flattened, as latents that are packed into a sequence are.
Layout = tuple[str | tuple[str, ...], ...]
_LAYOUTS: list[Layout] = [
    ("batch", "channels", "height", "width"),
    ("batch", "channels", "frames", "height", "width"),
    ("batch", "frames", "channels", "height", "width"),
    ("batch", ("height", "width"), "channels"),
    ("batch", "channels", "samples"),
]
# Optional inputs that a pipeline always gives, and those that only some configurations take
_USUAL = re.compile(r"timesteps?|encoder_hidden_states|pooled_\w+|(img|txt)_ids|img_shapes|height|width|num_frames")
_SETTINGS_THAT_NEED = {
    "guidance": ("guidance_embeds",),
    "class_labels": ("num_class_embeds", "class_embed_type", "num_embeds_ada_norm"),
    "timestep_cond": ("time_cond_proj_dim",),
    "added_cond_kwargs": ("addition_embed_type", "encoder_hid_dim_type", "caption_channels"),
}
_LARGEST_PICTURE = 256  # for an autoencoder, whose `sample_size` is that of a whole picture


def load(name: str, location: Location, config: dict[str, Any], dtype: str | None, terminal: Terminal) -> Model:
    bars = diffusers.utils.logging
    bars.enable_progress_bar() if terminal.shows_progress else bars.disable_progress_bar()
    torch.manual_seed(0)
    try:
        architecture: Any = getattr(diffusers, str(config["_class_name"]), None)
        if diffusers.ModelMixin not in getattr(architecture, "__mro__", ()):
            lacks = f"diffusers {diffusers.__version__} has no model called {config['_class_name']}"
            raise LookupError(OWN_CODE if "auto_map" in config else lacks)
        module, loading = architecture.from_pretrained(
            location.source, torch_dtype=dtype and getattr(torch, dtype), output_loading_info=True, **location.options()
        )
    except Exception as error:
        raise UsageError(f"hf:{name}: cannot load it: {first_line(error)}") from error
    examples.note_missing(f"hf:{name}", loading["missing_keys"], terminal.note)
    return with_example(module.eval(), f"hf:{name}")


def with_example(module: Any, source: str) -> Model:
    maker = Maker(module, [module.config])
    side = maker.setting("sample_size") or [maker.setting(f"sample_{axis}", default=32) for axis in ("height", "width")]
    height, width = (min(each, _LARGEST_PICTURE) if hasattr(module, "decode") else each for each in examples.pair(side))
    length = maker.setting("max_text_seq_length", default=16)
    sizes = {"batch": 2, "height": height, "width": width, "length": length, "samples": max(height, 2048)}
    usual = [name for name in maker.accepted if name in maker.required or _USUAL.fullmatch(name)]
    needed = [name for name in maker.accepted if maker.setting(*_SETTINGS_THAT_NEED.get(name, ()))]
    # A causal autoencoder takes one frame and then groups of four, and a transformer takes whole patches of frames.
    for names, layout in itertools.product([usual + needed, usual] if needed else [usual], _LAYOUTS):
        for frames in (9, 4) if "frames" in layout else (1,):
            recipe = functools.partial(_inputs, maker, layout, names)
            if maker.failure_of(functools.partial(recipe, sizes | {"frames": frames})) is None:
                return examples.as_model(module, recipe, sizes | {"frames": frames})
    raise maker.refusal(source)


def _inputs(maker: Maker, layout: Layout, names: list[str], sizes: Sizes) -> Keywords:
    maker.restart()
    first = maker.accepted[0]
    channels = maker.setting("in_channels", "audio_channels") or maker.width(first)
    axes = sizes | {"channels": channels}
    shape = [axes[axis] if isinstance(axis, str) else axes[axis[0]] * axes[axis[1]] for axis in layout]
    sample = maker.normal(*shape)
    others = {name: _other(maker, name, sizes, sample) for name in names if name != first}
    return {first: sample} | {name: value for name, value in others.items() if value is not None}


def _other(maker: Maker, name: str, sizes: Sizes, sample: torch.Tensor) -> Any:
    """By the conventions of its name, or None."""
    batch, length, height, width = (sizes[each] for each in ("batch", "length", "height", "width"))
    recipes: dict[str, Callable[[], Any]] = {
        r"\w*timestep(s|_r|_ratio)?|guidance|fps": lambda: maker.integers(1, 1000, batch).to(maker.dtype),
        r"\w*encoder_hidden_states\w*(?<!_mask)": lambda: maker.normal(batch, length, maker.width(name)),
        r"pooled_\w+|timestep_cond|\w+_pooled|proj_embedding": lambda: maker.normal(batch, maker.width(name)),
        r"encoder_\w*mask": lambda: examples.padding_mask(batch, length),
        r"txt_ids": lambda: _positions(maker, 1, length),
        r"img_ids": lambda: _positions(maker, height, width),
        r"img_shapes": lambda: [(1, height, width)] * batch,
        r"height|width": lambda: sizes[name],
        r"num_frames": lambda: sizes["frames"],
        r"original_size|target_size|crop_coords": lambda: maker.uniform(batch, 2) * height,
        r"added_time_ids": lambda: maker.uniform(batch, 3),
        r"class_labels": lambda: _labels(maker, batch),
        r"added_cond_kwargs": lambda: _conditions(maker, batch),
        r"controlnet_cond": lambda: _control(maker, sample),
    }
    return next((make() for pattern, make in recipes.items() if re.fullmatch(pattern, name)), None)


def _positions(maker: Maker, rows: int, columns: int) -> torch.Tensor:
    """A frame, a row and a column for each token, and zeros on any further axis."""
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    axes = len(maker.setting("axes_dims_rope", "axes_dim", default=range(3)))
    return torch.nn.functional.pad(places, (1, axes - 3)).to(maker.dtype)


def _labels(maker: Maker, batch: int) -> torch.Tensor:
    if maker.setting("class_embed_type") in (None, "timestep"):
        return maker.integers(0, maker.setting("num_class_embeds", "num_embeds_ada_norm", default=1000), batch)
    return maker.normal(batch, maker.width("class_labels"))


def _conditions(maker: Maker, batch: int) -> Keywords:
    if maker.setting("addition_embed_type") == "text_time":
        # The embeddings of the text and of some sizes are joined, so only their sum is known.
        total, each = maker.setting("projection_class_embeddings_input_dim"), maker.setting("addition_time_embed_dim")
        count = min(6, (total - 1) // each)
        return {"text_embeds": maker.normal(batch, total - count * each), "time_ids": maker.uniform(batch, count) * 512}
    if maker.setting("caption_channels"):
        return {"resolution": maker.uniform(batch, 2) * 512, "aspect_ratio": maker.uniform(batch, 1)}
    return {name: maker.normal(batch, maker.width(name)) for name in ("image_embeds", "text_embeds")}


def _control(maker: Maker, sample: torch.Tensor) -> torch.Tensor:
    """A picture, where the model scales it down to the latents itself."""
    if not (stages := maker.setting("conditioning_embedding_out_channels")):
        return maker.normal(*sample.shape)
    side = (size * 2 ** (len(stages) - 1) for size in sample.shape[-2:])
    return maker.uniform(len(sample), maker.setting("conditioning_channels", default=3), *side)
