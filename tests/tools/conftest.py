import sys
import textwrap
from typing import NamedTuple

import pytest

from fxhlo_tools.cli import main

NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)

    def forward(self, x, scale):
        return torch.tanh(self.linear(x)) * scale

def build():
    return Net(), (torch.randn(2, 5, 4), torch.randn(2, 1, 3))
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def assert_one_line(self, status, *words):
        assert (self.status, self.out) == (status, "")
        assert self.err.startswith("fxhlo: error: ") and self.err.count("\n") == 1, self.err
        for word in words:
            assert word in self.err


@pytest.fixture
def fxhlo_command(capsys, tmp_path, monkeypatch):
    """Run the command in this process, in a scratch folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*argv):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def source(tmp_path):
    """Write net.py, holding `Net`, `build` and the given code, and return the command's name for `build`."""

    def write(code=""):
        (tmp_path / "net.py").write_text(NET + textwrap.dedent(code), encoding="utf-8")
        return "net.py:build"

    return write
