"""`fxhlo suite`, and `fxhlo run` on one."""

import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import fxhlo
from fxhlo_tools import options

WAVES = """
class Waves(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.LeakyReLU(slope) for slope in (0.1, 0.1, 0.2)))

    def forward(self, x):
        return self.layers(x.sin().cos().tanh() - x)

def build():
    return Waves(), (torch.randn(2, 3),)
"""
BACKENDS = """
import ctypes, time
from fxhlo import backends
from fxhlo.transforms import serializing

def coarse(module, arrays):
    return backends.run(module, [x.astype("bfloat16").astype(x.dtype) for x in arrays], "interpreter")

def young(module, arrays):
    text = str(serializing.from_portable(module))
    if "stablehlo.tanh" in text:
        raise NotImplementedError("no <tanh> \\x1b yet")
    if "stablehlo.cosine" in text:
        ctypes.string_at(0)
    if "stablehlo.subtract" in text:
        time.sleep(600)
    return backends.run(text.replace("stablehlo.sine", "stablehlo.tanh"), arrays, "interpreter")
"""


def cases_of(result):
    return json.loads(result.out)["cases"]


def test_one_case_for_each_distinct_op_with_real_inputs(fxhlo_command, source, tmp_path):
    assert fxhlo_command("suite", source(WAVES), "-o", "cases") == (0, "Wrote 6 cases to cases\n", "")
    result = fxhlo_command("run", "cases", "--json")
    assert result.status == 0
    assert [case["op"].split(".")[1] for case in cases_of(result)] == "sin cos tanh sub leaky_relu leaky_relu".split()

    torch.manual_seed(0)
    x, folder = torch.randn(2, 3), tmp_path / "cases/0002-aten.cos.default"
    (given,) = fxhlo.archive.read(folder).sample.inputs.values()
    assert given.equal(x.sin()) and fxhlo_command("run", folder).status == 0
    expected = re.search(r"check.expect_almost_eq_const %result0, dense<(.*?)>", (folder / "check.mlir").read_text())
    np.testing.assert_allclose(json.loads(expected[1]), x.sin().cos(), rtol=1e-6)

    shutil.rmtree(folder)
    result = fxhlo_command("run", "cases", "-k", "sin", "-k", "*.cos.*")
    assert result.status == 1 and "DAMAGED" in result.out and "1 of 2 cases pass, 1 damaged" in result.out


def test_every_kind_of_fault_is_survived_and_reported(fxhlo_command, source, tmp_path):
    (tmp_path / "mine.py").write_text(BACKENDS)
    fxhlo_command("suite", source(WAVES), "-o", "cases")
    flags = "--backend mine.py:young --timeout 3 -k 000[1-4]* --json --junit r.xml"
    result = fxhlo_command("run", "cases", *flags.split())
    kinds = ["wrong", "crash", "refused", "hang"]
    assert result.status == 1 and [case["kind"] for case in cases_of(result)] == kinds
    assert {*json.loads(result.out)["suspects"]} == {f"stablehlo.{op}" for op in ("sine", "cosine", "tanh", "subtract")}
    report = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (report.get("tests"), report.get("failures")) == ("4", "4")
    assert [each.get("type") for each in report.iter("failure")] == kinds
    assert "no <tanh> ? yet" in report[2][0].get("message")


def test_by_module_keeps_layers_that_differ_and_the_whole_model(fxhlo_command, source):
    assert fxhlo_command("suite", source(WAVES), "--by", "module", "-o", "cases").status == 0
    result = fxhlo_command("run", "cases", "--json")
    assert result.status == 0
    assert [case["module"] for case in cases_of(result)] == ["layers.0", "layers.2", "layers", ""]


@pytest.mark.parametrize(
    "flags", [[], *(pytest.param(x, marks=pytest.mark.slow) for x in (["--by", "module"], ["--dynamic", "batch"]))]
)
def test_state_draws_and_sizes_from_data(fxhlo_command, source, flags):
    code = """
    class Busy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.drop = torch.nn.BatchNorm1d(3), torch.nn.Dropout()

        def forward(self, x):
            return self.drop(self.norm(x)), x[x > 0].sum()

    def build():
        return Busy(), (torch.randn(4, 3),)
    """
    written = fxhlo_command("suite", source(code), *flags, "-o", "cases")
    assert (written.status, written.err) == (0, "")
    result = fxhlo_command("run", "cases", "--backend", "cpu")
    assert result.status == 0, result.out


def test_a_precision_allows_for_rounded_products_and_nothing_else(fxhlo_command, source, tmp_path, monkeypatch):
    monkeypatch.setattr(options, "timeout", lambda call: None)  # a child process takes seconds to start
    (tmp_path / "mine.py").write_text(BACKENDS)
    for flags, passes in (([], False), (["--precision", "bfloat16"], True)):
        fxhlo_command("suite", source(), *flags, "-o", "cases")
        result = fxhlo_command("run", "cases", "--backend", "mine.py:coarse", "--json")
        assert [case["ok"] for case in cases_of(result)] == [passes, False, False]


def test_an_op_that_the_op_set_cannot_express_costs_only_its_case(fxhlo_command, source, tmp_path):
    (tmp_path / "ours.txt").write_text("subtract tanh")
    result = fxhlo_command("suite", source(WAVES), "--ops", "ours.txt", "-o", "cases")
    assert result.status == 0 and "Wrote 2 cases to cases, and left out 4" in result.out
    assert "stablehlo.sine" in result.err


def test_all_ops(fxhlo_command, tmp_path):
    pytest.importorskip("expecttest")
    chosen = [word for name in ("bitwise_xo[r]", "cumsu[m]", "new_empt[y]") for word in ("-k", name)]
    assert fxhlo_command("suite", "--all-ops", *chosen, "--samples", "2", "-o", "cases").status == 0
    result = fxhlo_command("run", "cases", "--json")
    found = sorted((case["op"], case["types"].partition("[")[0]) for case in cases_of(result))
    assert result.status == 0 and found == [("bitwise_xor", "int64")] * 2 + [("cumsum", "float32")] * 2
    (left_out,) = json.loads((tmp_path / "cases/suite.json").read_text())["left_out"]
    assert left_out["op"] == "new_empty" and "uninitialised" in left_out["reason"]


def test_a_suite_replaces_only_a_suite(fxhlo_command, source, tmp_path):
    fxhlo_command("suite", source(WAVES), "-o", ".").assert_one_line(2, "not an earlier suite")
    fxhlo_command("suite", source(WAVES), "-k", "sin", "-o", "cases")
    (tmp_path / "cases/notes.txt").write_text("mine")
    assert fxhlo_command("suite", source("1 / 0"), "-o", "cases").status == 1
    assert fxhlo_command("run", "cases").status == 0
    fxhlo_command("suite", source(WAVES), "-k", "tanh", "-o", "cases")
    names = sorted(path.name for path in (tmp_path / "cases").iterdir())
    assert names == ["0001-aten.tanh.default", "notes.txt", "suite.json"]
    (tmp_path / "cases" / names[0] / "notes.txt").write_text("mine")
    fxhlo_command("suite", source(WAVES), "-o", "cases").assert_one_line(2, "notes.txt", "would be lost")
    fxhlo_command("run", "cases", "--junit", "cases/notes.txt").assert_one_line(2, "not an earlier output")


@pytest.mark.parametrize(
    "call, words",
    [
        ("suite -o out", "either a model or --all-ops"),
        ("suite net.py:build --samples 2 -o out", "--all-ops only"),
        ("suite --all-ops --by module -o out", "a model only"),
        ("suite --all-ops --dtypes float33 -o out", "no dtype float33"),
        ("suite net.py:build -k nothing -o out", "nothing matches"),
        ("suite net.py:build --bound -o out", "--bound does not apply"),
        ("run net.py:build --json", "apply to a suite"),
        ("run escaping --weights constants", "does not apply"),
        ("run escaping", "malformed"),
    ],
)
def test_wrong_calls(fxhlo_command, source, tmp_path, call, words):
    source()
    case = dict.fromkeys(["op", "module", "source", "types", "stablehlo"], "") | {"name": "../elsewhere"}
    (tmp_path / "escaping").mkdir()
    index = {"format": "fxhlo-suite", "format_version": 1, "cases": [case]}
    (tmp_path / "escaping/suite.json").write_text(json.dumps(index))
    fxhlo_command(*call.split()).assert_one_line(2, words)
    assert not (tmp_path / "out").exists()
