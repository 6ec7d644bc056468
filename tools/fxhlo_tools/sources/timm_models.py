"""`timm:NAME`: an image model of `timm`."""

import difflib
from pathlib import Path

import timm
import torch

from fxhlo_tools.errors import UsageError, first_line
from fxhlo_tools.model import Model
from fxhlo_tools.sources import examples
from fxhlo_tools.sources.examples import Keywords, Maker, Sizes
from fxhlo_tools.terminal import Terminal


def load(name: str, dtype: str | None, terminal: Terminal) -> Model:
    module = _created(name, terminal).eval()
    if dtype:
        module.to(getattr(torch, dtype))
    maker = Maker(module, [])
    channels, height, width = timm.data.resolve_model_data_config(module)["input_size"]

    def recipe(sizes: Sizes) -> Keywords:
        maker.restart()
        return {maker.accepted[0]: maker.normal(sizes["batch"], channels, sizes["height"], sizes["width"])}

    return examples.as_model(module, recipe, {"batch": 2, "height": height, "width": width})


def _created(name: str, terminal: Terminal) -> torch.nn.Module:
    """As in timm, an architecture's name alone stands for no weights."""
    folder = Path(name).expanduser()
    source = f"local-dir:{folder}" if name and folder.is_dir() else f"hf-hub:{name}" if "/" in name else name
    is_pretrained = source != name or "." in name
    if name.startswith((".", "/", "~")) and not folder.is_dir():
        raise UsageError(f"timm:{name}: no such folder")
    if source == name and not timm.is_model(name):
        like = difflib.get_close_matches(name, timm.list_models(), n=3)
        hint = f"; it has {', '.join(like)}" * bool(like)
        raise UsageError(f"timm:{name}: timm {timm.__version__} has no such model{hint}")
    torch.manual_seed(0)
    try:
        module = timm.create_model(source, pretrained=is_pretrained)
    except Exception as error:
        raise UsageError(f"timm:{name}: cannot load it: {first_line(error)}") from error
    if not is_pretrained:
        tagged = timm.list_pretrained(f"{name}.*")
        hint = f" For trained ones, add their tag, as in timm:{tagged[0]}." if tagged else ""
        terminal.note(f"timm:{name} has random weights.{hint}")
    return module
