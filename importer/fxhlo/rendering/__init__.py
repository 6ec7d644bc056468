"""Fills in the files under `templates`. Text is escaped in those that are HTML."""

import functools
from typing import Any


@functools.cache
def _environment() -> Any:
    import jinja2  # here, because most programs never render anything

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["repr"] = repr
    return environment


def render(template: str, /, **values: Any) -> str:
    # File names that are not UTF-8 reach Python as lone surrogates, which no file could take.
    return _environment().get_template(template).render(values).encode(errors="backslashreplace").decode()
