"""The command as a citizen of the shell: help, status, streams, colour and files."""

import io
import os
import re
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from fxhlo_tools import cli
from fxhlo_tools.terminal import MLIR, Terminal

COMMAND = [sys.executable, "-m", "fxhlo_tools"]
ESCAPE = re.compile(r"\x1b\[[0-9;]*m")


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal()
    terminal.out, terminal.err = Screen(), Screen()
    return terminal


@pytest.mark.parametrize("command", [[], *([name] for name in cli.COMMANDS)], ids=" ".join)
def test_help_has_examples_and_loads_nothing_heavy(command):
    call = [sys.executable, "-X", "importtime", "-m", "fxhlo_tools", *command, "--help"]
    result = subprocess.run(call, capture_output=True, text=True, check=True)
    assert "examples:\n  fxhlo " in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "jax", "numpy", "fxhlo", "transformers"}


def test_version(fxhlo_command):
    assert fxhlo_command("--version") == (0, f"fxhlo {metadata.version('fxhlo')}\n", "")


@pytest.mark.parametrize(
    "argv",
    [
        [],
        ["convert"],
        ["dump"],
        ["dump", "a.pt2", "--dialect", "tosa"],
        ["dump", "a.pt2", "--dynamic", "x:first=batch"],
        ["check", "a.pt2", "--at", "batch=-1"],
        ["check", "a.pt2", "--at", "batch"],
    ],
    ids=" ".join,
)
def test_a_wrong_call_prints_usage(fxhlo_command, argv):
    result = fxhlo_command(*argv)
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("usage: fxhlo")


def test_a_pipe_gets_the_module_and_nothing_else(fxhlo_command, source, tmp_path):
    model = source("""
        import logging, warnings
        print("chatter")
        warnings.warn("a deprecation")
        logging.getLogger("library").warning("a log line")
    """)
    expected = fxhlo_command("dump", model).out
    result = subprocess.run([*COMMAND, "dump", model], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout == expected and result.stdout.startswith("module") and "\x1b" not in result.stdout
    assert result.stderr == "chatter\n"


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    code = "from fxhlo_tools.terminal import Terminal; Terminal().print('text')"
    result = subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_ctrl_c_leaves_no_traceback(fxhlo_command, source):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        result = fxhlo_command("dump", source("import signal; signal.raise_signal(signal.SIGINT)"))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert result == (130, "", "fxhlo: interrupted\n")


def test_colour_only_adds_colour(fxhlo_command, source, screen):
    text = fxhlo_command("dump", source(), "--locations").out
    screen.print(text, MLIR)
    assert "\x1b[34mstablehlo.tanh\x1b[0m" in screen.out.getvalue()
    assert ESCAPE.sub("", screen.out.getvalue()) == text


def test_no_color_is_respected(screen, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    screen.print("%0 = stablehlo.tanh %x", MLIR)
    assert screen.out.getvalue() == "%0 = stablehlo.tanh %x\n"


def test_progress_goes_to_a_terminals_stderr(screen):
    with screen.progress("Loading [net].py"):
        pass
    assert "Loading [net].py" in screen.err.getvalue()
    assert screen.out.getvalue() == ""


def test_output_file_keeps_its_link_and_mode(fxhlo_command, source, tmp_path):
    real = tmp_path / "real.mlir"
    real.write_text("old")
    real.chmod(0o600)
    (tmp_path / "link.mlir").symlink_to(real)
    assert fxhlo_command("dump", source(), "-o", "link.mlir") == (0, "", "")
    assert real.read_text() == fxhlo_command("dump", source(), "-o", "-").out
    assert real.stat().st_mode & 0o777 == 0o600


def test_a_failure_leaves_the_output_file_whole(fxhlo_command, source, tmp_path, monkeypatch):
    output = tmp_path / "net.mlir"
    output.write_text("old")
    assert fxhlo_command("dump", source("1 / 0"), "-o", output).status == 1
    assert output.read_text() == "old"

    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    fxhlo_command("dump", source(), "-o", output).assert_one_line(1, "No space left")
    assert output.read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"net.py", "net.mlir"}


@pytest.mark.parametrize(
    ("output", "cause"), [(".", "it is a folder"), ("none/net.mlir", "no folder none"), ("net.py", "model's own file")]
)
def test_a_hopeless_output_is_refused_before_the_model_loads(fxhlo_command, source, output, cause):
    fxhlo_command("dump", source("1 / 0"), "-o", output).assert_one_line(2, cause)


@pytest.mark.parametrize(
    ("module", "argv", "command"),
    [
        ("transformers", ["check", "hf:any/model"], "pip install transformers"),
        ("torch_mlir", ["dump", "any.pt2", "--dialect", "torch"], "pip install torch-mlir"),
        ("torch_mlir", ["dump", "any.pt2", "--dialect", "linalg"], "pip install torch-mlir"),
    ],
)
def test_a_missing_extra_gets_its_install_command(fxhlo_command, monkeypatch, module, argv, command):
    monkeypatch.setitem(sys.modules, module, None)
    fxhlo_command(*argv).assert_one_line(1, command)
