"""`hf:NAME`: a `transformers` model from the Hugging Face Hub or a folder, as its own class and unpatched."""

import contextlib
import functools
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import dynamic_module_utils
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING, AutoImageProcessor

from fxhlo_tools.errors import CommandError, UsageError, first_line
from fxhlo_tools.model import Model
from fxhlo_tools.sources import hub_inputs
from fxhlo_tools.terminal import Terminal

_OWN_CODE = "it needs its repository's own code, which hf: never runs; load it in a file.py:function"


def load(name: str, dtype: str | None, terminal: Terminal) -> Model:
    module = _pretrained(name, dtype, terminal)
    processor = functools.partial(image_processor, module.config, *_located(name))
    return hub_inputs.with_example(module, f"hf:{name}", terminal.note, processor)


def image_processor(config: Any, source: str | None = None, revision: str | None = None) -> Any:
    """The one that is saved with the model, or else that of its type, with the sizes of its configuration."""
    with contextlib.suppress(OSError, ValueError):
        if source:
            return AutoImageProcessor.from_pretrained(source, revision=revision or "main", trust_remote_code=False)
    kinds = IMAGE_PROCESSOR_MAPPING[type(config)]
    default = (kinds.get("pil") or kinds["torchvision"])()
    parts = [vars(part) for part in hub_inputs.with_parts(config)]
    shared = {
        key: part[key]
        for part in parts
        for key in vars(default)
        if type(part.get(key)) is type(vars(default)[key]) is int
    }
    return type(default)(**shared)


def turn_off_caches(config: Any) -> None:
    """Or each layer's keys and values would be results."""
    for part in hub_inputs.with_parts(config):
        if hasattr(part, "use_cache"):
            part.use_cache = False


def _located(name: str) -> tuple[str, str | None]:
    """A folder or a repository, and the revision of the latter."""
    location = Path(name).expanduser()  # a shell leaves the ~ of hf:~/model alone
    if location.is_dir() and name:
        if not (location / "config.json").is_file():
            raise UsageError(f"hf:{name}: the folder has no config.json")
        return str(location), None
    repository, at, revision = name.partition("@")
    if not repository or location.is_file() or (at and not revision):
        raise UsageError(f"hf:{name}: expected NAME or NAME@REVISION on the Hugging Face Hub, or a model's folder")
    if Path(repository).expanduser().is_dir():  # transformers would load it and pass over the revision
        raise UsageError(f"hf:{name}: {repository} is a folder, which has no revisions")
    if name.startswith((".", "/", "~")):
        raise UsageError(f"hf:{name}: no such folder")
    return repository, revision or None


def _pretrained(name: str, dtype: str | None, terminal: Terminal) -> Any:
    source, revision = _located(name)
    # These bars show a download's progress.
    bars = transformers.utils.logging
    bars.enable_progress_bar() if terminal.shows_progress else bars.disable_progress_bar()
    torch.manual_seed(0)
    options = {"revision": revision or "main", "trust_remote_code": False}
    try:
        # A model builds its parts without our `trust_remote_code`. With no time to answer, they do not ask either.
        with mock.patch.object(dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0):
            config = transformers.AutoConfig.from_pretrained(source, **options)
            turn_off_caches(config)
            module, loading = _architecture(config).from_pretrained(
                source, config=config, dtype=dtype or "auto", output_loading_info=True, **options
            )
    except ImportError as error:  # its text ends with the install command
        raise CommandError(f"hf:{name}: {' '.join(str(error).split())}") from error
    except Exception as error:
        cause = _OWN_CODE if "trust_remote_code" in str(error) else first_line(error)
        raise UsageError(f"hf:{name}: cannot load it: {cause}") from error
    missing = sorted(loading["missing_keys"])
    if getattr(config, "auto_map", None) and (misfits := missing or sorted(loading["unexpected_keys"])):
        raise UsageError(f"hf:{name}: transformers' {type(module).__name__} does not fit {misfits[0]}, so {_OWN_CODE}")
    if missing:
        terminal.note(f"hf:{name} lacks {len(missing)} of its weights, such as {missing[0]}; those are random.")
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
