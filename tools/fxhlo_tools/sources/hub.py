"""`hf:NAME`: a `transformers` model from the Hugging Face Hub or a folder, as its own class and unpatched."""

import contextlib
import functools
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import dynamic_module_utils
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING, AutoImageProcessor

from fxhlo_tools.errors import CommandError, UsageError, first_line
from fxhlo_tools.model import Model
from fxhlo_tools.sources import examples, hub_inputs
from fxhlo_tools.sources.hub_location import OWN_CODE, Location
from fxhlo_tools.terminal import Terminal


def load(name: str, location: Location, dtype: str | None, terminal: Terminal) -> Model:
    module = pretrained(name, location, dtype, terminal)
    processor = functools.partial(image_processor, module.config, location)
    return hub_inputs.with_example(module, f"hf:{name}", terminal.note, processor)


def image_processor(config: Any, location: Location | None = None) -> Any:
    """The one that is saved with the model, or else that of its type, with the sizes of its configuration."""
    with contextlib.suppress(OSError, ValueError):
        if location:
            return AutoImageProcessor.from_pretrained(location.source, trust_remote_code=False, **location.options())
    kinds = IMAGE_PROCESSOR_MAPPING[type(config)]
    kind = kinds.get("pil") or kinds["torchvision"]
    given, default = {key: value for part in hub_inputs.with_parts(config) for key, value in vars(part).items()}, kind()
    sizes = {key: given[key] for key, value in vars(default).items() if type(value) is type(given.get(key)) is int}
    for key in ("size", "crop_size") if type(given.get("image_size")) is int else ():
        if sides := dict(getattr(default, key, None) or {}):
            sizes[key] = dict.fromkeys(sides, given["image_size"])
    return kind(**sizes)


def turn_off_caches(config: Any) -> None:
    """Or each layer's keys and values would be results."""
    for part in hub_inputs.with_parts(config):
        if hasattr(part, "use_cache"):
            part.use_cache = False


def pretrained(name: str, location: Location, dtype: str | None, terminal: Terminal) -> Any:
    # These bars show a download's progress.
    bars = transformers.utils.logging
    bars.enable_progress_bar() if terminal.shows_progress else bars.disable_progress_bar()
    torch.manual_seed(0)
    options = location.options() | {"trust_remote_code": False}
    try:
        # A model builds its parts without our `trust_remote_code`. With no time to answer, they do not ask either.
        with mock.patch.object(dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0):
            config = transformers.AutoConfig.from_pretrained(location.source, **options)
            turn_off_caches(config)
            module, loading = _architecture(config).from_pretrained(
                location.source, config=config, dtype=dtype or "auto", output_loading_info=True, **options
            )
    except ImportError as error:  # its text ends with the install command
        raise CommandError(f"hf:{name}: {' '.join(str(error).split())}") from error
    except Exception as error:
        cause = OWN_CODE if "trust_remote_code" in str(error) else first_line(error)
        raise UsageError(f"hf:{name}: cannot load it: {cause}") from error
    missing = sorted(loading["missing_keys"])
    if getattr(config, "auto_map", None) and (misfits := missing or sorted(loading["unexpected_keys"])):
        raise UsageError(f"hf:{name}: transformers' {type(module).__name__} does not fit {misfits[0]}, so {OWN_CODE}")
    examples.note_missing(f"hf:{name}", missing, terminal.note)
    return module.eval()


def _architecture(config: Any) -> Any:
    """The class that the configuration names, and no other."""
    if not config.architectures:
        return transformers.AutoModel
    found = getattr(transformers, config.architectures[0], None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise LookupError(
            f"transformers {transformers.__version__} has no model called {config.architectures[0]}; "
            "load it in a function, and name that as file.py:function"
        )
    return found
