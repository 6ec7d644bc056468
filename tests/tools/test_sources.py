"""`file.py:function` and `.pt2` files, good and bad."""

import io
import zipfile

import pytest
import torch
import torch.utils.serialization
from torch.export import Dim


class Pairs(torch.nn.Module):
    def forward(self, x, *, y):
        return x.reshape(-1, 2).sum(1) + y


@pytest.fixture(scope="module")
def pt2():
    n = Dim("n", max=50)
    shapes = {"x": {0: 2 * n}, "y": {0: n}}
    program = torch.export.export(Pairs(), (torch.randn(6),), {"y": torch.randn(3)}, dynamic_shapes=shapes)
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def test_a_file_runs_like_a_script(fxhlo_command, tmp_path):
    folder = tmp_path / 'modèle "v2"'
    folder.mkdir()
    (folder / "sibling_of_random.py").write_text("WIDTH = 7\n")
    (folder / "random.py").write_text(
        """\ufefffrom __future__ import annotations
import argparse, dataclasses, random
import torch
import torch.utils.serialization
import sibling_of_random

argparse.ArgumentParser().parse_args()
assert random.randint(1, 1) == 1

@dataclasses.dataclass
class Config:
    width: int = sibling_of_random.WIDTH

def build():
    return torch.nn.Linear(Config().width, 2), torch.randn(3, Config().width)

if __name__ == "__main__":
    raise SystemExit("ran as a script")
""",
        encoding="utf-8",
        newline="\r\n",
    )
    result = fxhlo_command("dump", f"{folder}/random.py:build", "--locations")
    assert (result.status, result.err) == (0, "")
    assert "tensor<3x7xf32>" in result.out


@pytest.mark.parametrize(
    "returned",
    [
        "Net(), [x, scale]",
        "Net(), (x,), {'scale': scale}",
        "Net(), {'scale': scale, 'x': x}",
        "export(Net(), (x, scale))",
    ],
)
def test_the_forms_that_a_function_may_return(fxhlo_command, source, returned):
    model = source(f"""
        from torch.export import export
        def build():
            x, scale = torch.randn(2, 4), torch.randn(3)
            return {returned}
    """)
    assert fxhlo_command("check", model).status == 0


@pytest.mark.parametrize(
    ("code", "name", "cause"),
    [
        ("", "net.py", "name the function"),
        ("", "net.py:make", "defines no make; its functions are build"),
        ("", "other.py:build", "other.py: no such file"),
        ("net = 3", "net.py:net", "must be a function"),
        ("def build(size): ...", "net.py:build", "no arguments"),
        ("def build(): return Net()", "net.py:build", "but it returned (Net)"),
        ("def build(): return Net(), (torch.ones(4),)", "net.py:build", "missing a required argument: 'scale'"),
    ],
)
def test_a_function_that_gives_no_model(fxhlo_command, source, code, name, cause):
    source(code)
    fxhlo_command("dump", name).assert_one_line(2, cause)


@pytest.mark.parametrize(
    ("code", "line", "words"),
    [
        ("import no_such_package", "import no_such_package", "ModuleNotFoundError"),
        ("def build(:", "def build(:", "SyntaxError"),
        ("def build():\n    return {}['net']", "{}['net']", "KeyError: 'net'"),
        ("def build():\n    return Net(), (torch.ones(2, 5), 1)", "self.linear(x)", "5"),
        (
            "def forward(self, x, scale):\n    return x * __import__('math').ulp(x.sum())\nNet.forward = forward",
            "ulp(x.sum())",
            "data",
        ),
    ],
)
def test_an_error_in_the_users_file_gets_its_line(fxhlo_command, source, tmp_path, code, line, words):
    result = fxhlo_command("dump", source(code))
    number = next(n for n, text in enumerate((tmp_path / "net.py").read_text().splitlines(), 1) if line in text)
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("fxhlo: error: ") and "Traceback" not in result.err
    assert f"net.py:{number}" in result.err and words in result.err


def test_debug_shows_the_traceback(fxhlo_command, source):
    assert "Traceback" in fxhlo_command("dump", source("1 / 0"), "--debug").err


def test_a_suffix_may_be_in_capitals(fxhlo_command, source, tmp_path):
    source("import fxhlo; plain = fxhlo.Target()")
    (tmp_path / "net.py").rename(tmp_path / "NET.PY")
    assert "stablehlo.tanh" in fxhlo_command("dump", "NET.PY:build", "--target", "NET.PY:plain").out


def test_a_pt2_file_brings_its_inputs_and_dynamic_axes(fxhlo_command, tmp_path, pt2):
    (tmp_path / "pairs.bin").write_bytes(pt2)
    assert "tensor<?xf32>" in fxhlo_command("dump", "pairs.bin").out
    assert fxhlo_command("check", "pairs.bin", "--at", "x:0=10", "--at", "y:0=7").status == 0
    fxhlo_command("check", "pairs.bin", "--at", "x:0=7").assert_one_line(2, "cannot be 7")
    fxhlo_command("check", "pairs.bin", "--at", "batch=7").assert_one_line(2, "(x:0 y:0)")
    fxhlo_command("dump", "pairs.bin", "--dynamic", "batch").assert_one_line(2, "already exported")


def test_a_pt2_file_without_example_inputs_dumps_but_cannot_be_checked(fxhlo_command, tmp_path):
    program = torch.export.export(torch.nn.Tanh(), (torch.ones(2),))
    program.example_inputs = None
    torch.export.save(program, tmp_path / "bare.pt2")
    assert "stablehlo.tanh" in fxhlo_command("dump", "bare.pt2").out
    fxhlo_command("check", "bare.pt2").assert_one_line(2, "no example inputs")


def test_a_pt2_file_saved_without_checksums_loads(fxhlo_command, tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), tmp_path / "quick.pt2")
    assert fxhlo_command("dump", "quick.pt2").status == 0


def test_a_pt2_file_with_an_undefined_op_names_it(fxhlo_command, tmp_path, pt2):
    archive = zipfile.ZipFile(io.BytesIO(pt2))
    members = {name: archive.read(name).replace(b"ops.aten.sum", b"ops.mine.sum") for name in archive.namelist()}
    write_zip(tmp_path / "custom.pt2", members)
    fxhlo_command("dump", "custom.pt2").assert_one_line(1, "torch.ops.mine.sum", "file.py:function")


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def cut_member(path, good, suffix):
    archive = zipfile.ZipFile(io.BytesIO(good))
    assert any(name.endswith(suffix) for name in archive.namelist())
    write_zip(path, {name: archive.read(name)[: 9 if name.endswith(suffix) else None] for name in archive.namelist()})


BAD_FILES = {
    "no such file": lambda path, good: None,
    "is empty": lambda path, good: path.touch(),
    "is a folder": lambda path, good: path.mkdir(),
    "is truncated": lambda path, good: path.write_bytes(good[: len(good) // 2]),
    "was not written by torch.export.save": lambda path, good: path.write_text("version https://git-lfs\n"),
    "was written by torch.save": lambda path, good: torch.save({"weight": torch.ones(2)}, path),
    "is a zip file, but not": lambda path, good: write_zip(path, {"notes.txt": "hello"}),
    "does not match its checksum": lambda path, good: path.write_bytes(good.replace(b"aten.sum", b"aten.sin")),
    "cannot load it": lambda path, good: cut_member(path, good, "model.json"),
}


@pytest.mark.parametrize("command", ["dump", "check"])
@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line(fxhlo_command, tmp_path, pt2, command, cause):
    BAD_FILES[cause](tmp_path / "model.pt2", pt2)
    fxhlo_command(command, "model.pt2").assert_one_line(2, "model.pt2", cause)
