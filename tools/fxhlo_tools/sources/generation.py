"""`--task generate`: a language model as the entry points of a generator, and the tokenizer that goes with it."""

import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxhlo_tools import extras, flags, options
from fxhlo_tools.errors import UsageError, first_line
from fxhlo_tools.sources import hub_location, saved
from fxhlo_tools.terminal import Terminal

if TYPE_CHECKING:
    import fxhlo
    from fxhlo.generation.probe import Proven
    from fxhlo_tools.model import Model

MAX_LENGTH = 256
TOKENIZER = "tokenizer/"  # in a saved folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("entry points")
    group.add_argument(
        "--task",
        choices=["forward", "generate"],
        help="generate: import hf:NAME as prefill, decode and perhaps encode, with the cache as state",
    )
    add_max_length(group)
    group.add_argument("--entry", metavar="NAME", help="one entry point of a bundle or a generator (default: decode)")


def add_max_length(group: Any) -> None:
    group.add_argument(
        "--max-length",
        metavar="N",
        type=flags.count,
        help=f"how many tokens a generator has room for, with the prompt (default: {MAX_LENGTH})",
    )


def is_wanted(call: argparse.Namespace) -> bool:
    for flag in ("max_length", "entry") if call.task != "generate" else ():
        if getattr(call, flag):
            raise UsageError(f"--{flag.replace('_', '-')} needs --task generate")
    return call.task == "generate"


def export(call: argparse.Namespace, terminal: Terminal, **given: Any) -> "fxhlo.Generator":
    """With the tokenizer among its attachments, if the model has one."""
    model, location, sizes = _load(call, terminal)
    with terminal.tracing(f"Importing {call.model}"):
        import fxhlo

        generator = fxhlo.export_generator(model, **sizes, **options.from_call(call) | given)
    generator.attachments |= _tokenizer_files(model, location)
    return generator


def prove(call: argparse.Namespace, terminal: Terminal) -> "Proven":
    """The entry points in PyTorch, in the form that an import settles on."""
    model, _, sizes = _load(call, terminal)
    with terminal.tracing(f"Importing {call.model}"):
        from fxhlo.generation import exporting
        from fxhlo.options import Options

        return exporting.import_model(model, Options(**options.from_call(call)), **sizes)[0]


def entry_point(call: argparse.Namespace, terminal: Terminal) -> "Model":
    """For the commands that take one module."""
    proven = prove(call, terminal)
    from fxhlo.generation.exporting import methods_of
    from fxhlo_tools.model import Model

    methods = methods_of(proven)
    method, bounds = methods[saved.chosen_entry(call, list(methods), terminal)]
    listed = {name: [bound] for name, bound in bounds.items()}
    return Model(method.function, tuple(method.args), dynamic_shapes=method.dynamic_shapes, bounds=listed or None)


def _load(call: argparse.Namespace, terminal: Terminal) -> tuple[Any, hub_location.Location, dict[str, int]]:
    if not call.model.startswith("hf:"):
        raise UsageError(f"a generator is made from a transformers model, named as hf:NAME, and not from {call.model}")
    for flag in ("dynamic", "bound", "module"):
        if getattr(call, flag, None) not in (None, []):
            raise UsageError(f"--{flag} does not apply to a generator")
    sizes = {str(name): size for each in getattr(call, "size", ()) for name, size in each.items()}
    if unknown := sizes.keys() - {"batch", "chunk", "max_source_length"}:
        raise UsageError(f"--size: a generator has batch, chunk and max_source_length, but no {min(unknown)}")
    options.from_call(call)  # so that a wrong flag is refused before the long work
    name = call.model.removeprefix("hf:")
    location, _ = hub_location.located(name)
    extras.require("transformers", extra="transformers", needed_by=call.model)
    with terminal.progress("Loading torch and transformers"):
        from fxhlo_tools.sources import hub
    from fxhlo.generation import probe

    sizes["max_length"] = call.max_length or MAX_LENGTH
    model = hub.pretrained(name, location, call.dtype, terminal)
    try:
        probe.check_arguments(model, sizes)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{call.model}: {error}") from error
    return model, location, sizes


def _tokenizer_files(model: Any, location: hub_location.Location) -> dict[str, bytes]:
    """And for speech, the feature extractor's."""
    import transformers

    settings = location.options() | {"trust_remote_code": False}
    try:
        parts = [transformers.AutoTokenizer.from_pretrained(location.source, **settings)]
        if model.main_input_name != "input_ids":
            parts.append(transformers.AutoFeatureExtractor.from_pretrained(location.source, **settings))
    except Exception:  # there are many ways to have none
        return {}
    if set(parts[0].get_vocab().values()) <= {*parts[0].all_special_ids, *parts[0].added_tokens_decoder}:
        return {}  # without files, transformers makes an empty one of the model's type
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part.save_pretrained(folder)
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {TOKENIZER + path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def has_tokenizer(generator: "fxhlo.Generator") -> bool:
    return any(name.startswith(TOKENIZER) for name in generator.attachments)


def from_attachments(generator: "fxhlo.Generator", kind: str, call: argparse.Namespace) -> Any:
    """`kind` is one of transformers' auto classes. No code of the folder's is run."""
    if not has_tokenizer(generator):
        raise UsageError(f"{call.model} has no tokenizer; fxhlo export hf:NAME --task generate saves the model's own")
    extras.require("transformers", extra="transformers", needed_by="a tokenizer")
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        for name, data in generator.attachments.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        try:
            return getattr(transformers, kind).from_pretrained(Path(folder, TOKENIZER), trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot load the tokenizer of {call.model}: {first_line(error)}") from error
