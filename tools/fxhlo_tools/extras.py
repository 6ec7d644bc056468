"""Optional packages."""

from importlib.util import find_spec

from fxhlo_tools.errors import CommandError


def require(module: str, *, extra: str, needed_by: str) -> None:
    """Fail at once, with the install command, if `module` is absent. `extra` is also the package's name."""
    if find_spec(module) is None:
        raise CommandError(f"{needed_by} needs {extra}, which is not installed. Run: pip install {extra}")
