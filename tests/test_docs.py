"""The manual's Python examples run, its commands parse and its links lead somewhere."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from fxhlo_tools.cli import build_parser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """The page's fenced blocks in that language, each with the number of lines before it."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    return [(text.count("\n", 0, match.start(1)), match[1]) for match in found]


def for_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@for_pages([page for page in PAGES if blocks(page, "python")])
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"page_{page.stem}".replace("-", "_"))
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look their module up
    for lines_before, code in blocks(page, "python"):
        try:
            # The blank lines make tracebacks and source locations point at the page's own lines.
            exec(compile("\n" * lines_before + code, str(page), "exec"), vars(module))
        except ModuleNotFoundError as error:
            if error.name in ("transformers", "torch_mlir", "iree", "torchao"):
                pytest.skip(f"{error.name} is not installed")
            raise


def test_commands_parse():
    parsed = 0
    for page in PAGES:
        for _, code in blocks(page, "(?:sh|bash|console)"):
            for call in re.findall(
                r"^(?:\$ )?(?:\.venv/bin/)?fxhlo ([^|>#\n]*)", code.replace("\\\n", ""), re.MULTILINE
            ):
                try:
                    build_parser().parse_args(shlex.split(call))
                except SystemExit as stop:
                    assert stop.code == 0, f"{page.name}: fxhlo {call}"
                parsed += 1
    assert parsed


@for_pages(PAGES)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
