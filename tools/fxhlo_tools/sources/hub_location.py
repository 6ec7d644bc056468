"""Where `hf:NAME` is: a folder, or a repository on the Hugging Face Hub with a subfolder and a revision."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from fxhlo_tools.errors import UsageError

OWN_CODE = "it needs its repository's own code, which hf: never runs; load it in a file.py:function"
_MODEL_LIBRARIES = ("diffusers", "transformers")


class Location(NamedTuple):
    source: str
    subfolder: str = ""
    revision: str = "main"

    def options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {"subfolder": self.subfolder, "revision": self.revision}

    def settings(self, file: str = "config.json") -> dict[str, Any]:
        """Empty if the file cannot be read. The library that then loads the model says why."""
        with contextlib.suppress(Exception):
            if Path(self.source).is_dir():
                return dict(json.loads(Path(self.source, file).read_bytes()))
            from huggingface_hub import hf_hub_download

            return dict(json.loads(Path(hf_hub_download(self.source, file, **self.options())).read_bytes()))
        return {}


def located(name: str) -> tuple[Location, dict[str, Any]]:
    """Also gives its configuration."""
    location = _parsed(name)
    if not (config := location.settings()):
        _refuse_pipeline(name, location.settings("model_index.json"))
        if Path(location.source).is_dir() and not Path(location.source, "config.json").is_file():
            raise UsageError(f"hf:{name}: the folder has no config.json")
    return location, config


def _parsed(name: str) -> Location:
    path = Path(name).expanduser()  # a shell leaves the ~ of hf:~/model alone
    if path.is_dir() and name:
        return Location(str(path))
    repository, at, revision = name.partition("@")
    if not repository or path.is_file() or (at and not revision):
        raise UsageError(f"hf:{name}: expected NAME or NAME@REVISION on the Hugging Face Hub, or a model's folder")
    if Path(repository).expanduser().is_dir():  # transformers would load it and pass over the revision
        raise UsageError(f"hf:{name}: {repository} is a folder, which has no revisions")
    if name.startswith((".", "/", "~")) or (path.parent.name and (path.parent / "model_index.json").is_file()):
        raise UsageError(f"hf:{name}: no such folder")
    parts = repository.split("/")
    return Location("/".join(parts[:2]), "/".join(parts[2:]), revision or "main")


def _refuse_pipeline(name: str, index: dict[str, Any]) -> None:
    entries = {key: entry for key, entry in index.items() if isinstance(entry, list) and entry}
    others = ("scheduler", "tokenizer", "processor", "feature_extractor")
    models = [key for key, entry in entries.items() if entry[0] in _MODEL_LIBRARIES and not any(map(key.count, others))]
    if models:
        repository, at, revision = name.partition("@")
        example = f"hf:{repository.rstrip('/')}/{models[0]}{at}{revision}"
        raise UsageError(f"hf:{name} is a pipeline of {', '.join(models)}; name one of them, as in {example}")
